/* A snapshot is a circle of versions, each a staged tuple. The publisher has written the tensors
 * before it takes the `in` lock, and one transaction adds them and drops the oldest version. So a
 * death leaves the old versions or the new. Readers hold tensors by cells, which outlast a drop. */
#include "tally.h"

#include <shm/snapshot.h>

#include <inttypes.h>

struct version {
    shm_word number;
    shm_word tuple;
};

/* Invariant: numbers increase from `oldest` on, and none is above `reached`. */
struct shm_snapshot {
    struct shm_object object;
    shm_word oldest;
    shm_word reached; /* the newest number, or the one that it was rewound to */
    struct version versions[TSTAGE_MAX_VERSIONS];
    shm_word publisher, largest_bytes; /* hints: of the newest version */
};

/* A publish stages one tuple, disposes of another, and changes eight words. */
SHM_TXN_FITS(2 * TSTAGE_MAX_COMPONENTS + 8, TSTAGE_MAX_COMPONENTS);

static struct shm_snapshot *body_of(const struct shm_handle *snapshot)
{
    return (struct shm_snapshot *)snapshot->shared;
}

static uint64_t count_of(const struct shm_handle *snapshot)
{
    return shm_min(shm_tuples_held(snapshot->shared), snapshot->definition.capacity);
}

/* Position 0 is the oldest. */
static struct version *version_at(const struct shm_handle *snapshot, uint64_t position)
{
    struct shm_snapshot *body = body_of(snapshot);
    return &body->versions[(shm_load(&body->oldest) + position) % TSTAGE_MAX_VERSIONS];
}

static int64_t number_at(const struct shm_handle *snapshot, uint64_t position)
{
    return (int64_t)(shm_load(&version_at(snapshot, position)->number) & INT64_MAX);
}

static int64_t newest(const struct shm_handle *snapshot)
{
    uint64_t count = count_of(snapshot);
    return count ? number_at(snapshot, count - 1) : 0;
}

static enum shm_status drop(struct shm_op *op, const struct shm_handle *snapshot, uint64_t position)
{
    struct shm_tuple tuple;
    enum shm_status status =
        shm_tuple_load(op, snapshot, shm_load(&version_at(snapshot, position)->tuple), &tuple);
    if (status == SHM_OK) {
        shm_tuple_dispose(op, &tuple);
        shm_side_count(op, snapshot, &snapshot->shared->out, 1, tuple.bytes);
    }
    return status;
}

static enum shm_status publish(struct shm_op *op, const struct shm_handle *snapshot,
                               int64_t *version, const struct shm_tuple *tuple)
{
    struct shm_snapshot *body = body_of(snapshot);
    uint64_t reached = shm_load(&body->reached);
    uint64_t number = *version ? (uint64_t)*version : reached + 1;
    if (shm_load(&body->object.finished))
        return SHM_FINISHED;
    if (number <= reached || number > INT64_MAX)
        return shm_refuse(op, SHM_NOT_NEWER, reached);

    if (count_of(snapshot) == snapshot->definition.capacity) {
        enum shm_status status = drop(op, snapshot, 0);
        if (status != SHM_OK)
            return status;
        shm_object_add(op, snapshot, &body->oldest, 1);
        SHM_CRASH_POINT("snapshot.dropped");
    }
    struct version *added = version_at(snapshot, count_of(snapshot));
    shm_tuple_stage(op, snapshot, tuple, 0);
    shm_object_set(op, snapshot, &added->number, number);
    shm_object_set(op, snapshot, &added->tuple, shm_block_ref(shm_tuple_head(tuple)));
    shm_object_set(op, snapshot, &body->reached, number);
    shm_side_count(op, snapshot, &body->object.in, 1, tuple->bytes);
    uint64_t largest = 0;
    SHM_EACH_COMPONENT (i, tuple->present)
        largest = shm_max(largest, shm_load(&tuple->parts[i]->nbytes));
    shm_store(&body->largest_bytes, largest);
    shm_store(&body->publisher, op->space->client);
    *version = (int64_t)number;
    return SHM_OK;
}

enum shm_status shm_snapshot_publish(struct shm_op *op, const struct shm_handle *snapshot,
                                     int64_t *version, const struct shm_tuple *tuple)
{
    struct shm_side *in = &snapshot->shared->in;
    enum shm_status status = shm_update_begin(op, snapshot, in);
    if (status == SHM_OK)
        status = shm_update_end(op, in, publish(op, snapshot, version, tuple));
    if (status == SHM_OK)
        shm_notify(snapshot, &snapshot->shared->readable);
    return status;
}

static enum shm_status share(struct shm_op *op, const struct shm_handle *snapshot,
                             uint64_t position, struct shm_read *read)
{
    enum shm_status status =
        shm_read_prepare(op, snapshot, shm_load(&version_at(snapshot, position)->tuple), read);
    return status == SHM_OK ? shm_read_share(op, read) : status;
}

static enum shm_status await_newer(struct shm_op *op, const struct shm_handle *snapshot,
                                   int64_t version)
{
    if (count_of(snapshot) > 0 && newest(snapshot) > version)
        return SHM_OK;
    if (shm_load(&snapshot->shared->finished))
        return SHM_END;
    op->detail = (uint64_t)newest(snapshot);
    return shm_wait_for(op, &snapshot->shared->readable.event, SHM_WAIT_VERSION);
}

enum shm_status shm_snapshot_latest(struct shm_op *op, const struct shm_handle *snapshot,
                                    int64_t *version, struct shm_read *read)
{
    enum shm_status status = shm_update_begin(op, snapshot, &snapshot->shared->in);
    if (status != SHM_OK)
        return status;
    status = await_newer(op, snapshot, *version);
    if (status == SHM_OK)
        status = share(op, snapshot, count_of(snapshot) - 1, read);
    if (status == SHM_OK)
        *version = newest(snapshot);
    return shm_update_end(op, &snapshot->shared->in, status);
}

static enum shm_status poll_snapshot(struct shm_op *op, const struct shm_handle *snapshot,
                                     const struct shm_reader *reader, const int64_t *key)
{
    (void)reader;
    struct shm_side *in = &snapshot->shared->in;
    enum shm_status status = shm_update_begin(op, snapshot, in);
    if (status == SHM_OK)
        status = shm_update_end(op, in, await_newer(op, snapshot, key ? *key : 0));
    return status;
}

enum shm_status shm_snapshot_get(struct shm_op *op, const struct shm_handle *snapshot,
                                 int64_t version, struct shm_read *read)
{
    enum shm_status status = shm_update_begin(op, snapshot, &snapshot->shared->in);
    if (status != SHM_OK)
        return status;
    uint64_t position = 0;
    while (position < count_of(snapshot) && number_at(snapshot, position) != version)
        position++;
    status = position < count_of(snapshot)
                 ? share(op, snapshot, position, read)
                 : shm_refuse(op, SHM_NOT_KEPT, (uint64_t)newest(snapshot));
    return shm_update_end(op, &snapshot->shared->in, status);
}

enum shm_status shm_snapshot_versions(struct shm_op *op, const struct shm_handle *snapshot,
                                      int64_t versions[TSTAGE_MAX_VERSIONS], size_t *count)
{
    enum shm_status status = shm_update_begin(op, snapshot, &snapshot->shared->in);
    if (status != SHM_OK)
        return status;
    *count = count_of(snapshot);
    for (size_t position = 0; position < *count; position++)
        versions[position] = number_at(snapshot, position);
    return shm_update_end(op, &snapshot->shared->in, SHM_OK);
}

/* Each drop is a transaction, which leaves the snapshot rewound to the version before. */
static enum shm_status rewind_to(struct shm_op *op, const struct shm_handle *snapshot,
                                 int64_t version)
{
    shm_word *reached = &body_of(snapshot)->reached;
    while (newest(snapshot) > version) {
        enum shm_status status = drop(op, snapshot, count_of(snapshot) - 1);
        if (status != SHM_OK)
            return status;
        shm_object_set(op, snapshot, reached, shm_max(newest(snapshot), version));
        shm_txn_end(op, SHM_OK);
    }
    shm_object_set(op, snapshot, reached, shm_min(shm_load(reached), version));
    return SHM_OK;
}

enum shm_status shm_snapshot_rewind(struct shm_op *op, const struct shm_handle *snapshot,
                                    int64_t version)
{
    struct shm_side *in = &snapshot->shared->in;
    enum shm_status status = shm_update_begin(op, snapshot, in);
    return status == SHM_OK ? shm_update_end(op, in, rewind_to(op, snapshot, version)) : status;
}

/* Checkpoints may be minutes apart, so a trim would retire their memory in between. A copy into new
 * memory takes ten times as long. */
static uint64_t expected_bytes(const struct shm_handle *snapshot)
{
    uint64_t publisher = shm_load(&body_of(snapshot)->publisher);
    bool will_publish = shm_client_is_known(snapshot->root, publisher) &&
                        shm_set_has(&snapshot->shared->open_by, shm_client_slot(publisher)) &&
                        !shm_load(&snapshot->shared->finished);
    return will_publish ? shm_load(&body_of(snapshot)->largest_bytes) : 0;
}

static bool check(struct shm_tally *tally)
{
    const struct shm_handle *snapshot = tally->object;
    for (; tally->position < count_of(snapshot); tally->position++) {
        int64_t number = number_at(snapshot, tally->position);
        int64_t before = tally->position ? number_at(snapshot, tally->position - 1) : 0;
        if (tally->steps <= 0 ||
            !shm_expect(
                tally, before < number && (uint64_t)number <= shm_load(&body_of(snapshot)->reached),
                "its versions are out of order", snapshot->ref) ||
            !shm_tally_tuple(tally, shm_load(&version_at(snapshot, tally->position)->tuple),
                             &tally->sums))
            return false;
    }
    return true;
}

static const char *definition_problem(const struct shm_definition *definition)
{
    if (definition->capacity < 1 || definition->capacity > TSTAGE_MAX_VERSIONS)
        return "a snapshot keeps from 1 to 256 versions";
    return definition->memory_limit ? "a snapshot takes no memory_limit"
                                    : shm_table_problem(definition);
}

static void describe(const struct shm_definition *definition, struct shm_text *text)
{
    shm_text_add(text, ", keep=%" PRIu64, definition->capacity);
}

static void report(struct shm_op *op, const struct shm_handle *snapshot, struct shm_report *to)
{
    (void)op;
    to->add(to, "{sI s[]}", "version", (long long)newest(snapshot), "versions");
    for (uint64_t position = 0, count = count_of(snapshot); position < count; position++)
        to->append(to, "versions", "I", (long long)number_at(snapshot, position));
}

const struct shm_kind shm_snapshot_kind = {
    .name = "snapshot",
    .body_bytes = sizeof(struct shm_snapshot),
    .default_capacity = 1,
    .has_components = true,
    .holds_tuples = true,
    .definition_problem = definition_problem,
    .describe = describe,
    .report = report,
    .expected_bytes = expected_bytes,
    .check = check,
    .poll = poll_snapshot,
    .waits_for_key = SHM_WAIT_VERSION,
};
