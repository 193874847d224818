/* The status document in Prometheus's text format. No label holds a pid or a client id, so the
 * number of series does not grow with the workers that come and go. */
#include "survey.h"
#include "text.h"

#include <stdlib.h>
#include <string.h>

enum scope {
    BROKER,
    CONTAINER,
    REGIONS,
    GPUS,
    OBJECT,
    LOADER,
};

/* An entry that lacks `key` has no sample. */
struct metric {
    enum scope scope;
    const char *name; /* a counter's ends in _total */
    const char *key;
    const char *help;
    double (*value)(const json_t *entry); /* default: the key's own number, truth or length */
};

static double one(const json_t *entry)
{
    (void)entry;
    return 1;
}

static double plain_value(const json_t *value)
{
    return json_number_value(value) + json_is_true(value) +
           (double)(json_array_size(value) + json_object_size(value));
}

static double sum_over_clients(const json_t *container, const char *key)
{
    double sum = 0;
    const char *id;
    json_t *client;
    json_object_foreach (json_object_get(container, "clients"), id, client)
        sum += plain_value(json_object_get(client, key));
    return sum;
}

static double bytes_held(const json_t *container)
{
    return sum_over_clients(container, "bytes_held");
}

static double memory_waiters(const json_t *container)
{
    return sum_over_clients(container, "waiting_for_memory");
}

static double longest_in(const json_t *list)
{
    double longest = 0;
    size_t i;
    json_t *item;
    json_array_foreach (list, i, item)
        if (number_at(item, "seconds") > longest)
            longest = number_at(item, "seconds");
    return longest;
}

static double longest_wait_s(const json_t *object)
{
    return longest_in(json_object_get(object, "waiters"));
}

static double longest_lease_s(const json_t *queue)
{
    return longest_in(json_object_get(queue, "leases"));
}

static double is_held(const json_t *mutex)
{
    return json_is_integer(json_object_get(mutex, "holder")) || flag_at(mutex, "in_transfer");
}

static double awaited_worker(const json_t *loader)
{
    return number_at(json_object_get(loader, "waiting_for"), "worker");
}

static double trainer_count(const json_t *loader)
{
    return (double)json_array_size(json_object_get(loader, "trainers"));
}

/* The wait counters of tables leave out sleeps in progress: with them, a waiter's death would look
 * like a reset. */
static const struct metric metrics[] = {
    {BROKER, "broker_info", "version", "The broker's release and page setting", one},
    {BROKER, "broker_uptime_seconds", "uptime_s", "Time since the broker started", NULL},
    {BROKER, "broker_max_memory_bytes", "max_memory", "The limit on all regions", NULL},
    {BROKER, "broker_mapped_bytes", "bytes_mapped", "Size of all regions", NULL},
    {CONTAINER, "container_used_bytes", "bytes_in_use", "Payload held by objects and clients",
     NULL},
    {CONTAINER, "container_cached_bytes", "bytes_cached", "The part of that which is in caches",
     NULL},
    {CONTAINER, "container_quota_bytes", "quota", "The limit on the container's regions", NULL},
    {CONTAINER, "container_objects", "objects", "Named objects", NULL},
    {CONTAINER, "container_clients", "clients", "Attached clients", NULL},
    {CONTAINER, "container_client_held_bytes", "clients", "Payload held by clients", bytes_held},
    {CONTAINER, "container_memory_waiters", "clients", "Clients that wait for memory",
     memory_waiters},
    {CONTAINER, "container_client_deaths_total", "clients_died",
     "Clients that ended without closing", NULL},
    {CONTAINER, "container_lost_tuples_total", "tuples_lost", "Tuples that went with dead clients",
     NULL},
    {CONTAINER, "container_damaged", "damaged", "1 once its memory was found corrupt", NULL},
    {REGIONS, "region_bytes", "bytes", "Size of the regions, by kind of page and NUMA node", NULL},
    {GPUS, "region_gpu_bytes", "gpu_bytes", "Size of the regions in a GPU's memory", NULL},
    {OBJECT, "object_bytes", "bytes", "Payload held by the object", NULL},
    {OBJECT, "object_waiters", "waiters", "Calls that sleep on the object", NULL},
    {OBJECT, "object_longest_wait_seconds", "waiters", "Age of the oldest sleep", longest_wait_s},
    {OBJECT, "object_colocation_violations_total", "colocation_violations",
     "Uses from another device", NULL},
    {OBJECT, "table_tuples", "size", "Ready tuples", NULL},
    {OBJECT, "table_incomplete_tuples", "incomplete_size", "Tuples that lack a component", NULL},
    {OBJECT, "table_capacity_tuples", "capacity", "The limit on tuples, or 0", NULL},
    {OBJECT, "table_memory_limit_bytes", "memory_limit", "The limit on payload, or 0", NULL},
    {OBJECT, "table_finished", "finished", "1 once the stream has ended", NULL},
    {OBJECT, "table_puts_total", "puts", "Tuples that have become ready", NULL},
    {OBJECT, "table_gets_total", "gets", "Tuples that have left", NULL},
    {OBJECT, "table_producer_wait_seconds_total", "producer_wait_s",
     "Length of the finished sleeps for room", NULL},
    {OBJECT, "table_consumer_wait_seconds_total", "consumer_wait_s",
     "Length of the finished sleeps for tuples", NULL},
    {OBJECT, "feed_producers", "producers", "Clients that put into the feed", NULL},
    {OBJECT, "feed_readers", "readers", "Iterators on the feed", NULL},
    {OBJECT, "feed_skipped_tuples_total", "skipped", "Tuples dropped, summed over readers", NULL},
    {OBJECT, "queue_leases", "leased", "Tuples that are leased", NULL},
    {OBJECT, "queue_longest_lease_seconds", "leases", "Age of the oldest lease", longest_lease_s},
    {OBJECT, "cache_hits_total", "hits", "Reads that found their entry", NULL},
    {OBJECT, "cache_misses_total", "misses", "Reads that did not", NULL},
    {OBJECT, "cache_evicted_total", "evicted", "Entries dropped for other allocations", NULL},
    {OBJECT, "cache_full", "full", "1 while it lacks room", NULL},
    {OBJECT, "snapshot_version", "version", "The newest version, or 0", NULL},
    {OBJECT, "mutex_held", "in_transfer", "1 while a client or a token holds it", is_held},
    {LOADER, "loader_workers", "workers", "Worker processes", NULL},
    {LOADER, "loader_epoch", "epoch", "The present epoch, counted from 0", NULL},
    {LOADER, "loader_batches_total", "batches", "Batches delivered to the trainer", NULL},
    {LOADER, "loader_batches_per_second", "batches_per_s", "The same, over the last seconds", NULL},
    {LOADER, "loader_wait_seconds_total", "wait_s", "Time that the trainer has waited for data",
     NULL},
    {LOADER, "loader_wait_ratio", "wait_share", "Its share of the last seconds", NULL},
    {LOADER, "loader_waiting_seconds", "waiting_s", "Age of the present wait, or 0", NULL},
    {LOADER, "loader_awaited_worker", "waiting_for", "The worker that the trainer waits for now",
     awaited_worker},
    {LOADER, "loader_restarts_total", "restarts", "Workers that have been replaced", NULL},
    {LOADER, "loader_trainers", "trainers", "Trainers of a shared loader", trainer_count},
    {LOADER, "loader_made_batches_total", "made", "Batches that a shared loader has made", NULL},
    {LOADER, "loader_remade_batches_total", "made_again", "Those that it had made before", NULL},
};

struct label {
    const char *name, *key;
};

static const struct label *labels_of(const struct metric *metric)
{
    static const struct label labels[][5] = {
        [BROKER] = {{"version", "version"}, {"pages", "pages"}},
        [CONTAINER] = {{"container", "name"}},
        [REGIONS] = {{"container", "container"},
                     {"pages", "pages"},
                     {"page_size", "page_size"},
                     {"numa_node", "node"}},
        [GPUS] = {{"container", "container"}, {"device", "device"}},
        [OBJECT] = {{"container", "container"}, {"object", "name"}, {"kind", "kind"}},
        [LOADER] = {{"container", "container"}, {"loader", "name"}},
    };
    return metric->scope == BROKER && metric->value != one ? NULL : labels[metric->scope];
}

static void print_label_value(const json_t *value)
{
    if (!json_is_string(value)) {
        printf("%.0f", json_number_value(value));
        return;
    }
    for (const char *c = json_string_value(value); *c; c++) {
        if (*c == '\\' || *c == '"' || *c == '\n')
            putchar('\\');
        putchar(*c == '\n' ? 'n' : *c);
    }
}

static void print_sample(const struct metric *metric, const json_t *entry, bool *described)
{
    const json_t *field = json_object_get(entry, metric->key);
    if (!field || json_is_null(field))
        return;
    if (!*described) {
        printf("# HELP tstage_%s %s.\n", metric->name, metric->help);
        printf("# TYPE tstage_%s %s\n", metric->name,
               strstr(metric->name, "_total") ? "counter" : "gauge");
        *described = true;
    }

    printf("tstage_%s", metric->name);
    const struct label *labels = labels_of(metric);
    for (const struct label *label = labels; label && label->name; label++) {
        printf("%c%s=\"", label == labels ? '{' : ',', label->name);
        print_label_value(json_object_get(entry, label->key));
        fputs(label[1].name ? "\"" : "\"}", stdout);
    }
    printf(" %.15g\n", metric->value ? metric->value(entry) : plain_value(field));
}

static void print_samples(const struct metric *metric, const struct reading *reading,
                          bool *described)
{
    static const char *const shelves[] = {
        [REGIONS] = "regions", [GPUS] = "gpus", [OBJECT] = "objects", [LOADER] = "loaders"};
    if (metric->scope == BROKER) {
        print_sample(metric, json_object_get(reading->document, "broker"), described);
        return;
    }
    const char *name, *key;
    json_t *container, *entry;
    json_object_foreach (reading->containers, name, container) {
        if (metric->scope == CONTAINER) {
            print_sample(metric, container, described);
            continue;
        }
        json_object_foreach (json_object_get(container, shelves[metric->scope]), key, entry)
            print_sample(metric, entry, described);
    }
}

/* Of private brokers only the loaders count. No label would tell their other series apart. */
static void print_metric(const struct metric *metric, const struct survey *survey)
{
    bool described = false;
    size_t brokers = metric->scope == LOADER ? survey->count : survey->first_private;
    for (size_t i = 0; i < brokers; i++)
        print_samples(metric, &survey->readings[i], &described);
}

static int metrics_main(const struct arguments *args)
{
    struct tstage_connect_opts opts = connect_options(args);
    struct survey survey;
    int status = survey_take(&opts, &survey);
    for (size_t i = 0; status == TSTAGE_OK && i < COUNT_OF(metrics); i++)
        print_metric(&metrics[i], &survey);
    survey_free(&survey);
    return conclude(status);
}

const struct verb metrics_verb = {
    .name = "metrics",
    .synopsis = "",
    .summary = "Print the status as Prometheus text",
    .options = (const struct option_use[]){USE_ONE_CONTAINER, USE_SOCKET, USE_PATIENCE, {0}},
    .main = metrics_main,
};
