/* A feed stores a tuple once, and puts its reference in the ring of each reader that is to get it.
 * The head's `readers_left` counts the readers that have yet to take it.
 *
 * Producers lock `in` and readers lock `out`, so a put and a get never wait for each other. The
 * rings' new indices are a put's deferred stores (txn.h), so a tuple reaches every reader or none.
 * Whatever adds or removes a ring, or drops a tuple on a reader's behalf, holds both locks. */
#include "tally.h"

#include <shm/holders.h>
#include <shm/tables.h>

#include <inttypes.h>
#include <string.h>

#define DEFAULT_CAPACITY 4
#define MAX_CAPACITY 65535
#define MISCOUNTED "a tuple's readers are miscounted"

struct shm_feed {
    struct shm_object object;
    struct shm_slot_set producers;
    struct shm_reader readers[SHM_FEED_READERS];
};

/* A put stages a tuple, changes five counters, and enters it in every ring or disposes of it. */
SHM_TXN_FITS(TSTAGE_MAX_COMPONENTS + 5 + SHM_FEED_READERS, TSTAGE_MAX_COMPONENTS);

static struct shm_feed *body_of(const struct shm_handle *feed)
{
    return (struct shm_feed *)feed->shared;
}

static uint32_t reader_limit(const struct shm_handle *feed)
{
    return (uint32_t)shm_min(shm_load(&feed->shared->in.feed.reader_limit), SHM_FEED_READERS);
}

/* A side's head and tail, which are equal between updates, as one word for the journal. */
static shm_word *indices_of(struct rte_ring_headtail *side)
{
    return (shm_word *)side;
}

static uint64_t indices_after(struct rte_ring_headtail *side)
{
    uint64_t next = (uint32_t)(shm_load(indices_of(side)) + 1);
    return next << 32 | next;
}

/* How many tuples a reader has yet to take. Under one side's lock it is a safe bound: readers can
 * only lower it, and producers can only raise it. */
static uint32_t backlog(const struct shm_ring *ring)
{
    /* [feed-ring] acquire: shows a reader the tuple, and a producer that the slot has been read. */
    uint64_t put = shm_load_acquire(indices_of(&ring->rte->prod));
    uint64_t taken = shm_load_acquire(indices_of(&ring->rte->cons));
    return (uint32_t)shm_min((uint32_t)(put - taken), ring->slots - 1);
}

/* An update under the producers' lock, which takes the readers' too if it comes to need it. */
struct producing {
    struct shm_op *op;
    const struct shm_handle *feed;
    bool excludes_readers;
};

static enum shm_status exclude_readers(struct producing *update)
{
    struct shm_lock *lock = &update->feed->shared->out.lock;
    if (!update->excludes_readers && !shm_lock_try(lock, update->op->space->client))
        return shm_busy(update->op, lock);
    update->excludes_readers = true;
    return SHM_OK;
}

static enum shm_status end_producing(const struct producing *update, enum shm_status status)
{
    struct shm_object *shared = update->feed->shared;
    status = shm_txn_end(update->op, status);
    if (update->excludes_readers)
        shm_unlock(&shared->out.lock);
    return shm_update_end(update->op, &shared->in, status);
}

static void retire_tuple(struct shm_op *op, const struct shm_handle *feed,
                         const struct shm_tuple *tuple)
{
    shm_tuple_dispose(op, tuple);
    shm_side_count(op, feed, &feed->shared->out, 1, tuple->bytes);
}

/* Removes a reader's oldest tuple, which has been loaded, as the last steps of a transaction. */
static void pass_oldest(struct shm_op *op, const struct shm_handle *feed,
                        const struct shm_ring *ring, const struct shm_tuple *tuple)
{
    struct shm_block *head = shm_tuple_head(tuple);
    shm_txn_add(op, &head->self, &head->readers_left, (uint64_t)-1);
    if (shm_load(&head->readers_left) == 0)
        retire_tuple(op, feed, tuple);
    /* [feed-ring] release. */
    shm_txn_publish(op, &ring->block->self, indices_of(&ring->rte->cons),
                    indices_after(&ring->rte->cons));
}

static enum shm_status drop_oldest(struct shm_op *op, const struct shm_handle *feed,
                                   const struct shm_ring *ring)
{
    struct shm_tuple tuple;
    enum shm_status status = shm_tuple_load(op, feed, shm_ring_peek(ring, 0), &tuple);
    if (status == SHM_OK)
        pass_oldest(op, feed, ring, &tuple);
    return status;
}

/* Drops what readers that have left had not taken, and counts those that remain. */
static enum shm_status prune(struct producing *update, int64_t *budget, uint32_t *remaining)
{
    struct shm_op *op = update->op;
    const struct shm_handle *feed = update->feed;
    *remaining = 0;
    for (uint32_t i = 0; i < reader_limit(feed); i++) {
        struct shm_reader *reader = &body_of(feed)->readers[i];
        if (!shm_load(&reader->ring))
            continue;
        if (shm_load(&reader->client)) {
            ++*remaining;
            continue;
        }
        struct shm_ring ring;
        enum shm_status status = exclude_readers(update);
        if (status == SHM_OK)
            status = shm_ring_at(op, shm_load(&reader->ring), &ring);
        for (uint32_t left = status == SHM_OK ? backlog(&ring) : 0; left && status == SHM_OK;
             left--) {
            status =
                *budget > 0 ? shm_txn_end(op, drop_oldest(op, feed, &ring)) : shm_unfinished(op, 0);
            *budget -= feed->definition.component_count;
        }
        if (status != SHM_OK)
            return status;
        shm_object_set(op, feed, &reader->ring, 0);
        shm_txn_dispose(op, ring.block);
        shm_txn_end(op, SHM_OK);
    }
    return SHM_OK;
}

/* The start of a put, or of a wait for readers. Readers leave without a lock, so we observe the
 * event before we count them. */
static enum shm_status enrol_and_count_readers(struct producing *update, uint32_t *readers)
{
    struct shm_op *op = update->op;
    const struct shm_handle *feed = update->feed;
    struct shm_object *shared = feed->shared;
    if (shm_load(&shared->finished))
        return SHM_FINISHED;
    uint32_t slot = shm_client_slot(op->space->client);
    if (!shm_set_has(&body_of(feed)->producers, slot)) {
        shm_set_add(&body_of(feed)->producers, slot);
        SHM_CRASH_POINT("feed.producer-added");
        shm_store_release(&shared->in.feed.had_producer, 1);
        shm_notify(feed, &shared->readable);
    }
    shm_wait_for(op, &shared->writable.event, SHM_WAIT_READERS);
    return prune(update, &(int64_t){INT64_MAX}, readers);
}

struct audience {
    uint32_t count;
    struct shm_reader *readers[SHM_FEED_READERS];
    struct shm_ring rings[SHM_FEED_READERS];
};

static enum shm_status find_audience(struct shm_op *op, const struct shm_handle *feed,
                                     struct audience *audience)
{
    uint64_t number = shm_load(&feed->shared->in.tuples);
    audience->count = 0;
    for (uint32_t i = 0; i < reader_limit(feed); i++) {
        struct shm_reader *reader = &body_of(feed)->readers[i];
        uint64_t shard = shm_load(&reader->shard);
        if (!shm_load(&reader->client) || number % shm_max(shard >> 32, 1) != (uint32_t)shard)
            continue;
        struct shm_ring *ring = &audience->rings[audience->count];
        enum shm_status status = shm_ring_at(op, shm_load(&reader->ring), ring);
        if (status != SHM_OK)
            return status;
        if (backlog(ring) >= feed->definition.capacity &&
            !(feed->definition.flags & TSTAGE_SKIP_SLOW)) {
            op->reason = SHM_WAIT_ROOM;
            return SHM_WAIT;
        }
        audience->readers[audience->count++] = reader;
    }
    return SHM_OK;
}

/* Each drop is a transaction of its own, which keeps the put's journal short. */
static enum shm_status skip_for_the_slow(struct producing *update, const struct audience *audience)
{
    struct shm_op *op = update->op;
    const struct shm_handle *feed = update->feed;
    enum shm_status status = SHM_OK;
    for (uint32_t i = 0; i < audience->count && status == SHM_OK; i++) {
        const struct shm_ring *ring = &audience->rings[i];
        if (backlog(ring) >= feed->definition.capacity)
            status = exclude_readers(update);
        /* The reader may have taken a tuple before we got the readers' lock. */
        if (status != SHM_OK || backlog(ring) < feed->definition.capacity)
            continue;
        shm_object_add(op, feed, &audience->readers[i]->skipped, 1);
        shm_object_add(op, feed, &feed->shared->in.feed.skipped, 1);
        status = shm_txn_end(op, drop_oldest(op, feed, ring));
    }
    return status;
}

/* Ends the put's transaction. Its trigger is the count of tuples, which no reader changes. */
static void deliver(struct shm_op *op, const struct shm_handle *feed,
                    const struct audience *audience, shm_ref head)
{
    shm_word *tuples = &feed->shared->in.tuples;
    for (const struct shm_ring *ring = audience->rings; ring < audience->rings + audience->count;
         ring++) {
        struct rte_ring_headtail *prod = &ring->rte->prod;
        *(volatile shm_ref *)shm_ring_slot(ring, (uint32_t)shm_load(indices_of(prod))) = head;
        shm_txn_defer(op, &ring->block->self, indices_of(prod), indices_after(prod));
    }
    shm_txn_publish(op, &feed->block->self, tuples, shm_load(tuples) + 1);
    for (uint32_t i = 0; i < audience->count; i++) {
        struct rte_ring_headtail *prod = &audience->rings[i].rte->prod;
        /* [feed-ring] release. */
        shm_store_release(indices_of(prod), indices_after(prod));
        SHM_CRASH_POINT("feed.enqueued");
    }
}

static enum shm_status put(struct producing *update, const struct shm_tuple *tuple)
{
    struct shm_op *op = update->op;
    const struct shm_handle *feed = update->feed;
    struct shm_side *in = &feed->shared->in;
    struct audience audience;
    uint32_t readers;
    enum shm_status status = enrol_and_count_readers(update, &readers);
    if (status != SHM_OK)
        return status;
    if (readers == 0 && !(feed->definition.flags & TSTAGE_SKIP_SLOW))
        return SHM_WAIT;
    status = find_audience(op, feed, &audience);

    /* Reserve a cell for each reader. A get then needs no memory, so readers can always drain the
     * feed. */
    SHM_EACH_COMPONENT (i, tuple->present)
        if (status == SHM_OK)
            status = shm_holders_reserve(op, tuple->parts[i], audience.count);
    if (status == SHM_OK)
        status = audience.count ? skip_for_the_slow(update, &audience) : exclude_readers(update);
    if (status != SHM_OK)
        return status;

    shm_tuple_stage(op, feed, tuple, audience.count);
    shm_object_add(op, feed, &in->bytes, tuple->bytes);
    if (audience.count == 0)
        retire_tuple(op, feed, tuple);
    shm_object_add(op, feed, &in->feed.skipped, readers == 0);
    deliver(op, feed, &audience, shm_block_ref(shm_tuple_head(tuple)));
    return SHM_OK;
}

enum shm_status shm_feed_put(struct shm_op *op, const struct shm_handle *feed,
                             const struct shm_tuple *tuple)
{
    struct producing update = {op, feed, false};
    shm_ref head = shm_block_ref(shm_tuple_head(tuple));
    enum shm_status status = shm_update_begin(op, feed, &feed->shared->in);
    if (status == SHM_OK)
        status = end_producing(&update, put(&update, tuple));
    if (status == SHM_OK)
        shm_notify_tuple(feed, head, 0);
    return status;
}

enum shm_status shm_feed_await_readers(struct shm_op *op, const struct shm_handle *feed,
                                       uint32_t count)
{
    struct producing update = {op, feed, false};
    uint32_t readers;
    enum shm_status status = shm_update_begin(op, feed, &feed->shared->in);
    if (status != SHM_OK)
        return status;
    status = enrol_and_count_readers(&update, &readers);
    if (status == SHM_OK && readers < count)
        status = shm_refuse(op, SHM_WAIT, readers);
    return end_producing(&update, status);
}

static enum shm_status add_reader(struct producing *update, uint64_t shard, struct shm_reader **out)
{
    struct shm_op *op = update->op;
    const struct shm_handle *feed = update->feed;
    uint32_t readers;
    enum shm_status status = exclude_readers(update);
    if (status == SHM_OK)
        status = prune(update, &(int64_t){INT64_MAX}, &readers);
    if (status != SHM_OK)
        return status;
    uint32_t index = 0;
    while (index < SHM_FEED_READERS && shm_load(&body_of(feed)->readers[index].ring))
        index++;
    if (index == SHM_FEED_READERS)
        return shm_crowded(op, SHM_FEED_READERS, "readers of a feed");

    struct shm_ring ring;
    uint32_t slots = UINT32_C(2) << (63 - __builtin_clzll(feed->definition.capacity));
    status = shm_ring_create(op, feed, slots, &ring);
    if (status != SHM_OK)
        return status;
    struct shm_reader *reader = &body_of(feed)->readers[index];
    shm_object_set(op, feed, &reader->shard, shard);
    shm_object_set(op, feed, &reader->skipped, 0);
    shm_object_set(op, feed, &reader->ring, shm_block_ref(ring.block));
    shm_object_set(op, feed, &reader->client, op->space->client);
    if (index >= reader_limit(feed))
        shm_object_set(op, feed, &feed->shared->in.feed.reader_limit, index + 1);
    *out = reader;
    return SHM_OK;
}

static enum shm_status join(struct shm_op *op, const struct shm_handle *feed, uint32_t shard,
                            uint32_t shard_count, struct shm_reader **out)
{
    struct shm_object *shared = feed->shared;
    struct producing update = {op, feed, false};
    enum shm_status status = shm_update_begin(op, feed, &shared->in);
    if (status == SHM_OK)
        status =
            end_producing(&update, add_reader(&update, (uint64_t)shard_count << 32 | shard, out));
    if (status == SHM_OK)
        shm_notify(feed, &shared->writable);
    return status;
}

/* Finds the reader's ring, once that has a tuple. */
static enum shm_status await_tuple(struct shm_op *op, const struct shm_handle *feed,
                                   const struct shm_reader *reader, struct shm_ring *ring)
{
    struct shm_object *shared = feed->shared;
    /* The reader was made to leave because its client is closing, which the caller will see. */
    if (shm_load(&reader->client) != op->space->client)
        return shm_wait_for(op, &shared->readable.event, SHM_WAIT_TUPLE);
    enum shm_status status = shm_ring_at(op, shm_load(&reader->ring), ring);
    if (status != SHM_OK || backlog(ring) > 0)
        return status;
    status = shm_wait_for(op, &shared->readable.event, SHM_WAIT_TUPLE);
    /* [finished] acquire. A put may have come just before the finish, or before the last producer
     * left, so we test the ring once more. */
    if (shm_load_acquire(&shared->finished))
        status = SHM_END;
    else if (shm_load_acquire(&shared->in.feed.had_producer) &&
             shm_set_is_empty(&body_of(feed)->producers))
        status = SHM_ABANDONED;
    return backlog(ring) > 0 ? SHM_OK : status;
}

static enum shm_status poll_feed(struct shm_op *op, const struct shm_handle *feed,
                                 const struct shm_reader *reader, const int64_t *key)
{
    (void)key;
    struct shm_ring ring;
    enum shm_status status = shm_update_begin(op, feed, &feed->shared->out);
    if (status == SHM_OK)
        status = shm_update_end(op, &feed->shared->out, await_tuple(op, feed, reader, &ring));
    return status;
}

static enum shm_status get(struct shm_op *op, const struct shm_handle *feed,
                           const struct shm_reader *reader, struct shm_read *read)
{
    struct shm_ring ring;
    enum shm_status status = await_tuple(op, feed, reader, &ring);
    if (status == SHM_OK)
        status = shm_read_prepare(op, feed, shm_ring_peek(&ring, 0), read);
    if (status == SHM_OK)
        status = shm_read_share(op, read);
    if (status == SHM_OK)
        pass_oldest(op, feed, &ring, &read->tuple);
    return status;
}

static enum shm_status next(struct shm_op *op, const struct shm_handle *feed,
                            struct shm_reader *reader, int64_t *key, struct shm_read *read)
{
    (void)key;
    enum shm_status status = shm_update_begin(op, feed, &feed->shared->out);
    if (status == SHM_OK)
        status = shm_update_end(op, &feed->shared->out, get(op, feed, reader, read));
    if (status == SHM_OK)
        shm_notify_room(feed);
    return status;
}

/* A producer that has come and gone again ends the wait too, if it left the reader anything. */
static enum shm_status await_producer(struct shm_op *op, const struct shm_handle *feed,
                                      const struct shm_reader *reader)
{
    struct shm_object *shared = feed->shared;
    enum shm_status status = shm_update_begin(op, feed, &shared->out);
    if (status != SHM_OK)
        return status;
    status = shm_wait_for(op, &shared->readable.event, SHM_WAIT_PRODUCER);
    struct shm_ring ring;
    if (shm_load_acquire(&shared->finished) || !shm_set_is_empty(&body_of(feed)->producers)) {
        status = SHM_OK;
    } else if (shm_load(&reader->client) == op->space->client) {
        enum shm_status loaded = shm_ring_at(op, shm_load(&reader->ring), &ring);
        if (loaded != SHM_OK || backlog(&ring) > 0)
            status = loaded;
    }
    return shm_update_end(op, &shared->out, status);
}

static bool leave(const struct shm_handle *feed, struct shm_reader *reader, uint32_t client)
{
    if (shm_load(&reader->client) != client || !shm_swap_if(&reader->client, client, 0))
        return false;
    SHM_CRASH_POINT("feed.left");
    shm_notify_room(feed);
    return true;
}

static void withdraw(const struct shm_handle *feed, uint32_t client)
{
    for (uint32_t i = 0; i < reader_limit(feed); i++)
        leave(feed, &body_of(feed)->readers[i], client);
    if (shm_set_has(&body_of(feed)->producers, shm_client_slot(client))) {
        shm_set_remove(&body_of(feed)->producers, shm_client_slot(client));
        shm_notify(feed, &feed->shared->readable);
    }
}

static enum shm_status tidy(struct shm_op *op, const struct shm_handle *feed, int64_t *budget)
{
    bool needed = false;
    for (uint32_t i = 0; i < reader_limit(feed); i++) {
        const struct shm_reader *reader = &body_of(feed)->readers[i];
        needed |= shm_load(&reader->ring) && !shm_load(&reader->client);
    }
    if (!needed)
        return SHM_OK;
    struct producing update = {op, feed, false};
    uint32_t readers;
    enum shm_status status = shm_update_begin(op, feed, &feed->shared->in);
    return status == SHM_OK ? end_producing(&update, prune(&update, budget, &readers)) : status;
}

static bool check_reader(struct shm_tally *tally, shm_ref ref)
{
    struct shm_ring ring;
    if (!shm_expect_ring(tally, ref, &ring) ||
        !shm_expect(tally, backlog(&ring) <= tally->object->definition.capacity,
                    "a reader's ring is overfull", ref))
        return false;
    for (; tally->position < backlog(&ring); tally->position++) {
        shm_ref head = shm_ring_peek(&ring, (uint32_t)tally->position);
        const struct shm_block *block = shm_block_at(tally->op, head);
        uint64_t others = block ? shm_load(&block->readers_left) - 1 : 0;
        if (tally->steps <= 0 || !shm_expect(tally, others < SHM_TALLY_SCRATCH, MISCOUNTED, head) ||
            !shm_tally_tuple(tally, head, &tally->scratch[others]))
            return false;
    }
    tally->sums.blocks++;
    return true;
}

/* tally->part is a reader, and tally->position a place in its ring. A tuple that N readers have yet
 * to take is met N times. So there is a separate sum for each N, which is then divided by N. */
static bool check(struct shm_tally *tally)
{
    if (tally->part == 0 && tally->position == 0)
        memset(tally->scratch, 0, SHM_TALLY_SCRATCH * sizeof(*tally->scratch));
    for (; tally->part < SHM_FEED_READERS; tally->part++, tally->position = 0) {
        shm_ref ref = shm_load(&body_of(tally->object)->readers[tally->part].ring);
        if (ref && !check_reader(tally, ref))
            return false;
    }
    tally->steps -= SHM_FEED_READERS / 8;
    for (uint64_t readers = 1; readers <= SHM_TALLY_SCRATCH; readers++) {
        const struct shm_sums *met = &tally->scratch[readers - 1];
        if (!met->tuples)
            continue;
        shm_expect(tally, tally->disturbed || met->tuples % readers == 0, MISCOUNTED,
                   tally->object->ref);
        tally->sums.blocks += met->blocks / readers;
        tally->sums.tuples += met->tuples / readers;
        tally->sums.bytes += met->bytes / readers;
    }
    return true;
}

static const char *definition_problem(const struct shm_definition *definition)
{
    if (definition->capacity < 1 || definition->capacity > MAX_CAPACITY)
        return "a feed's capacity is from 1 to 65535";
    return definition->memory_limit ? "a feed takes no memory_limit"
                                    : shm_table_problem(definition);
}

static const char *slow_policy(const struct shm_definition *definition)
{
    return definition->flags & TSTAGE_SKIP_SLOW ? "skip" : "block";
}

static void describe(const struct shm_definition *definition, struct shm_text *text)
{
    shm_text_add(text, ", capacity=%" PRIu64 ", slow=%s", definition->capacity,
                 slow_policy(definition));
}

static void report(struct shm_op *op, const struct shm_handle *feed, struct shm_report *to)
{
    to->add(to, "{ss sI s[]}", "slow", slow_policy(&feed->definition), "skipped",
            shm_report_count(shm_load(&feed->shared->in.feed.skipped)), "readers");
    to->add_clients(to, "producers", &body_of(feed)->producers);
    for (uint32_t i = 0; i < reader_limit(feed); i++) {
        const struct shm_reader *reader = &body_of(feed)->readers[i];
        uint64_t shard = shm_load(&reader->shard), client = shm_load(&reader->client);
        if (!client)
            continue;
        struct shm_ring ring;
        uint32_t untaken =
            shm_ring_at(op, shm_load(&reader->ring), &ring) == SHM_OK ? backlog(&ring) : 0;
        to->append(to, "readers", "{sI s[II] sI sI}", "client", shm_report_count(client), "shard",
                   shm_report_count((uint32_t)shard), shm_report_count(shard >> 32), "backlog",
                   shm_report_count(untaken), "skipped",
                   shm_report_count(shm_load(&reader->skipped)));
    }
}

const struct shm_kind shm_feed_kind = {
    .name = "feed",
    .body_bytes = sizeof(struct shm_feed),
    .flags = TSTAGE_SKIP_SLOW,
    .default_capacity = DEFAULT_CAPACITY,
    .has_components = true,
    .holds_tuples = true,
    .definition_problem = definition_problem,
    .describe = describe,
    .report = report,
    .withdraw = withdraw,
    .tidy = tidy,
    .check = check,
    .poll = poll_feed,
    .join = join,
    .next = next,
    .await_producer = await_producer,
    .leave = leave,
};
