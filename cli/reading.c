#include "reading.h"
#include "text.h"

#include <stdlib.h>
#include <string.h>

const char *text_at(const json_t *entry, const char *key)
{
    const char *text = json_string_value(json_object_get(entry, key));
    return text ? text : "";
}

double number_at(const json_t *entry, const char *key)
{
    return json_number_value(json_object_get(entry, key));
}

bool flag_at(const json_t *entry, const char *key)
{
    return json_is_true(json_object_get(entry, key));
}

bool text_is(const json_t *entry, const char *key, const char *value)
{
    return strcmp(text_at(entry, key), value) == 0;
}

static struct word id_word(const json_t *id)
{
    struct word word;
    snprintf(word.text, sizeof(word.text), "%" JSON_INTEGER_FORMAT, json_integer_value(id));
    return word;
}

/* The part of the entry's container where its kind is filed. */
static json_t *shelf(json_t *containers, const json_t *entry, const char *kind)
{
    return json_object_get(json_object_get(containers, text_at(entry, "container")), kind);
}

/* Of regions that are alike, `sums` keeps one, with the total of their `field`. */
static void add_to_sum(json_t *sums, const char *likeness, json_t *region, const char *field)
{
    double bytes = number_at(region, field) + number_at(json_object_get(sums, likeness), field);
    json_t *sum = allocated(json_copy(region));
    json_object_set_new(sum, field, json_integer((json_int_t)bytes));
    json_object_set_new(sums, likeness, sum);
}

static void add_region(json_t *containers, json_t *region)
{
    char *pages = text_format("%s %.0f %.0f", text_at(region, "pages"),
                              number_at(region, "page_size"), number_at(region, "node"));
    add_to_sum(shelf(containers, region, "regions"), pages, region, "bytes");
    free(pages);
    if (json_object_get(region, "gpu_bytes"))
        add_to_sum(shelf(containers, region, "gpus"), text_at(region, "device"), region,
                   "gpu_bytes");
}

static json_t *arrange(const json_t *document)
{
    json_t *containers = allocated(json_object());
    size_t i;
    json_t *entry;
    json_array_foreach (json_object_get(document, "containers"), i, entry) {
        json_t *container = allocated(json_copy(entry));
        json_object_update_new(container, json_pack("{s{}s{}s{}s{}s{}}", "objects", "loaders",
                                                    "clients", "regions", "gpus"));
        json_object_set_new(containers, text_at(entry, "name"), container);
    }
    json_array_foreach (json_object_get(document, "objects"), i, entry)
        json_object_set(shelf(containers, entry, "objects"), text_at(entry, "name"), entry);
    json_array_foreach (json_object_get(document, "loaders"), i, entry)
        json_object_set(shelf(containers, entry, "loaders"), text_at(entry, "name"), entry);
    json_array_foreach (json_object_get(document, "clients"), i, entry)
        json_object_set(shelf(containers, entry, "clients"),
                        id_word(json_object_get(entry, "id")).text, entry);
    json_array_foreach (json_object_get(document, "regions"), i, entry)
        add_region(containers, entry);
    return containers;
}

int reading_take(const struct tstage_connect_opts *opts, struct reading *out)
{
    char *text;
    int status = tstage_broker_status(opts, &text);
    if (status != TSTAGE_OK)
        return status;

    json_error_t error;
    out->taken_ns = now_ns();
    out->document = json_loads(text, 0, &error);
    free(text);
    if (!out->document) {
        complain("cannot read the broker's status: %s", error.text);
        exit(EXIT_FAILURE);
    }
    out->containers = arrange(out->document);
    return TSTAGE_OK;
}

void reading_free(struct reading *reading)
{
    json_decref(reading->containers);
    json_decref(reading->document);
    *reading = (struct reading){0};
}

json_t *reading_object(const struct reading *reading, const char *container, const char *name)
{
    json_t *objects = json_object_get(json_object_get(reading->containers, container), "objects");
    return json_object_get(objects, name);
}

json_t *container_client(const json_t *container, const json_t *id)
{
    return json_object_get(json_object_get(container, "clients"), id_word(id).text);
}

bool is_table(const json_t *object)
{
    return json_object_get(object, "puts") != NULL;
}

enum side waiter_side(const json_t *waiter)
{
    if (text_is(waiter, "for", "room") || text_is(waiter, "for", "readers"))
        return PRODUCERS;
    if (text_is(waiter, "for", "tuple") || text_is(waiter, "for", "key") ||
        text_is(waiter, "for", "version") || text_is(waiter, "for", "producer"))
        return CONSUMERS;
    return NO_SIDE;
}

double table_wait_s(const json_t *table, enum side side)
{
    double seconds = number_at(table, side == PRODUCERS ? "producer_wait_s" : "consumer_wait_s");
    size_t i;
    json_t *waiter;
    json_array_foreach (json_object_get(table, "waiters"), i, waiter)
        if (waiter_side(waiter) == side)
            seconds += number_at(waiter, "seconds");
    return seconds;
}
