#include "stores.h"

struct grid caches_grid(void)
{
    return grid_new("lrrrrrl", "CACHE", "ENTRIES", "BYTES", "READS/S", "HITS NOW", "IN ALL",
                    "STATE");
}

static void add_hit_rate(struct grid *grid, double hits, double misses)
{
    if (hits >= 0 && misses >= 0 && hits + misses > 0)
        grid_add(grid, "%.1f%%", 100 * hits / (hits + misses));
    else
        grid_add(grid, "-");
}

void caches_add(struct grid *grid, const json_t *cache, const json_t *earlier, double elapsed_s)
{
    grid_add(grid, "%s", text_at(cache, "name"));
    grid_add(grid, "%.0f", number_at(cache, "size"));
    grid_add_bytes(grid, number_at(cache, "entry_bytes"), number_at(cache, "memory_limit"));

    /* A clear between the readings makes these negative. */
    double hits = earlier ? number_at(cache, "hits") - number_at(earlier, "hits") : -1;
    double misses = number_at(cache, "misses") - number_at(earlier, "misses");
    grid_add(grid, "%s",
             hits >= 0 && misses >= 0 ? rate_word((hits + misses) / elapsed_s).text : "-");
    add_hit_rate(grid, hits, misses);
    add_hit_rate(grid, number_at(cache, "hits"), number_at(cache, "misses"));

    const char *state = flag_at(cache, "full") ? "full" : "open";
    if (number_at(cache, "evicted") > 0)
        grid_add(grid, "%s, %.0f evicted", state, number_at(cache, "evicted"));
    else
        grid_add(grid, "%s", state);
}

struct grid snapshots_grid(void)
{
    return grid_new("lrrr", "SNAPSHOT", "VERSION", "KEPT", "BYTES");
}

void snapshots_add(struct grid *grid, const json_t *snapshot)
{
    grid_add(grid, "%s", text_at(snapshot, "name"));
    json_int_t version = json_integer_value(json_object_get(snapshot, "version"));
    if (version > 0)
        grid_add(grid, "%" JSON_INTEGER_FORMAT, version);
    else
        grid_add(grid, "-");
    grid_add(grid, "%.0f/%.0f", number_at(snapshot, "size"), number_at(snapshot, "capacity"));
    grid_add_bytes(grid, number_at(snapshot, "bytes"), 0);
}
