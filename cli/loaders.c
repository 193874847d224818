#include "loaders.h"
#include "text.h"

#include <string.h>

/* A trainer that spends less of its time waiting for data is not held up by its loader. */
#define NOTABLE_WAIT_SHARE 0.1

/* Fewer batches between two readings say little about a rate. */
#define FEWEST_BATCHES 2

bool is_part_of_loader(const json_t *object)
{
    static const char *const prefixes[] = {"tstage.loader.", "tstage.parts.", "tstage.figures."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(text_at(object, "name"), prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

static void add_loader(struct grid *grid, const json_t *loader, const json_t *earlier,
                       double elapsed_s)
{
    double rate = number_at(loader, "batches_per_s"), share = number_at(loader, "wait_share");
    double batches = number_at(loader, "batches") - number_at(earlier, "batches");
    if (earlier && (batches >= FEWEST_BATCHES || number_at(loader, "waiting_s") >= elapsed_s)) {
        rate = batches / elapsed_s;
        share = (number_at(loader, "wait_s") - number_at(earlier, "wait_s")) / elapsed_s;
        share = share < 0 ? 0 : share < 1 ? share : 1;
    }

    grid_add(grid, "%s", text_at(loader, "name"));
    grid_add(grid, "%.0f", number_at(loader, "pid"));
    grid_add(grid, "%.0f", number_at(loader, "epoch"));
    grid_add(grid, "%s", rate_word(rate).text);
    grid_add(grid, "%.0f%%", 100 * share);
    grid_add(grid, "%.0f", number_at(loader, "restarts"));
    grid_add(grid, "%s", share > NOTABLE_WAIT_SHARE ? "loader" : "trainer");
    const json_t *awaited = json_object_get(loader, "waiting_for");
    if (json_is_object(awaited))
        grid_add(grid, "worker %.0f[%.0f] %s", number_at(awaited, "worker"),
                 number_at(awaited, "pid"), duration_word(number_at(loader, "waiting_s")).text);
    else
        grid_add(grid, "-");
}

void loaders_print(FILE *out, int columns, const json_t *container, const json_t *earlier,
                   double elapsed_s)
{
    struct grid grid = grid_new("lrrrrrll", "LOADER", "PID", "EPOCH", "BATCHES/S", "WAITS",
                                "RESTARTS", "SLOW SIDE", "WAITING FOR");
    const char *name;
    json_t *loader;
    json_object_foreach (json_object_get(container, "loaders"), name, loader)
        add_loader(&grid, loader, json_object_get(json_object_get(earlier, "loaders"), name),
                   elapsed_s);
    grid_finish(&grid, out, columns);
}
