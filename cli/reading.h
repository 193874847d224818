/* One reading of the status document (docs/status.md), arranged for look-up. */
#ifndef TSTAGE_CLI_READING_H
#define TSTAGE_CLI_READING_H

#include "cli.h"

#include <jansson.h>

struct reading {
    json_t *document; /* as the broker sent it */
    /* Each container by name, with its own "objects" and "loaders" by name and "clients" by id. Its
     * "regions" has one entry for each kind of page and node, with their "bytes" summed, and its
     * "gpus" one for each device, with their "gpu_bytes" summed. */
    json_t *containers;
    int64_t taken_ns;
};

/* Returns a library status. A zeroed reading is an empty one, and may be freed. */
int reading_take(const struct tstage_connect_opts *opts, struct reading *out);
void reading_free(struct reading *reading);

json_t *reading_object(const struct reading *reading, const char *container, const char *name);
/* NULL if it has gone. */
json_t *container_client(const json_t *container, const json_t *id);

/* Fields of any entry. What is absent reads as "", 0 or false. */
const char *text_at(const json_t *entry, const char *key);
double number_at(const json_t *entry, const char *key);
bool flag_at(const json_t *entry, const char *key);
bool text_is(const json_t *entry, const char *key, const char *value);

/* Anything that holds tuples. */
bool is_table(const json_t *object);

enum side {
    NO_SIDE,
    PRODUCERS,
    CONSUMERS,
};
enum side waiter_side(const json_t *waiter);
/* All the time that one side has slept on a table, the sleeps still going on included. */
double table_wait_s(const json_t *table, enum side side);

#endif
