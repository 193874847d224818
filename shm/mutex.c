/* An unlock hands the mutex to nobody. It leaves SHM_MUTEX_CONTENDED set, which keeps newcomers
 * out, and the waiter with the lowest ticket takes the mutex. So a waiter that gives up or dies has
 * never been given anything. */
#include "tally.h"

#include <shm/mutex.h>
#include <shm/waits.h>

/* How long a free mutex is kept for the first in line, which may be a stopped process. */
#define PATIENCE (250 * SHM_MS)

static uint64_t next_turn(uint64_t state, uint32_t client)
{
    return (state / SHM_MUTEX_TURN + 1) * SHM_MUTEX_TURN + client;
}

/* Finds the waiter with the lowest ticket, other than this claim. Waiters that have been passed
 * over count only with `any`. */
static bool first_in_line(struct shm_root *root, const struct shm_handle *mutex,
                          const struct shm_claim *claim, bool any, struct shm_waiter *first)
{
    bool found = false;
    struct shm_waiter waiter;
    for (uint32_t cursor = 0; shm_waits_next(root, &cursor, &waiter);) {
        if (waiter.reason != SHM_WAIT_MUTEX || waiter.object != mutex->id ||
            waiter.wait == claim->wait || (!any && atomic_load(&waiter.wait->passed_over)))
            continue;
        if (!found || waiter.key < first->key)
            *first = waiter;
        found = true;
    }
    return found;
}

/* Whether the claim has to let an earlier one go first. */
static bool must_yield(struct shm_op *op, const struct shm_handle *mutex, struct shm_claim *claim,
                       uint64_t state, int64_t now)
{
    struct shm_waiter first;
    while (first_in_line(op->space->root, mutex, claim, false, &first) &&
           first.key < claim->ticket) {
        if (state != claim->watched_state || first.key != claim->watched_ticket) {
            claim->watched_state = state;
            claim->watched_ticket = first.key;
            claim->patience_ends = now + PATIENCE;
        }
        if (now < claim->patience_ends) {
            op->retry_at = claim->patience_ends;
            return true;
        }
        atomic_store(&first.wait->passed_over, 1);
    }
    return false;
}

enum shm_status shm_mutex_acquire(struct shm_op *op, const struct shm_handle *mutex,
                                  struct shm_claim *claim)
{
    struct shm_object *shared = mutex->shared;
    shm_word *word = shm_mutex_state(mutex);
    int64_t now = shm_now();
    if (shm_load(&op->space->root->damaged))
        return shm_damaged(op);
    if (!claim->wait) {
        claim->ticket = shm_fetch_add(&shared->in.mutex.tickets, 1);
        claim->wait = shm_wait_begin(op->space, SHM_WAIT_MUTEX, mutex->id, claim->ticket, now);
        if (!claim->wait)
            return shm_crowded(op, SHM_WAITS, "sleeping calls");
    }
    atomic_store(&claim->wait->passed_over, 0);

    uint64_t state;
    do {
        enum shm_status wait = shm_wait_for(op, &shared->readable.event, SHM_WAIT_MUTEX);
        if (shm_is_destroyed(mutex))
            return SHM_DESTROYED;
        state = atomic_fetch_or(&word->bits, SHM_MUTEX_CONTENDED) | SHM_MUTEX_CONTENDED;
        SHM_CRASH_POINT("mutex.contended");
        if (state & SHM_CLIENT_MASK)
            return wait;
        int64_t expiry = (int64_t)shm_load(&shared->in.mutex.token_expiry);
        if (state & SHM_MUTEX_IN_TRANSFER && now < expiry) {
            op->retry_at = expiry;
            return wait;
        }
        if (must_yield(op, mutex, claim, state, now))
            return wait;
    } while (!shm_swap_if(word, state, next_turn(state, op->space->client)));
    SHM_CRASH_POINT("mutex.acquired");

    /* The swap cleared the flag. A waiter that this search misses will set the flag again
     * itself. */
    struct shm_waiter other;
    if (first_in_line(op->space->root, mutex, claim, true, &other))
        atomic_fetch_or(&word->bits, SHM_MUTEX_CONTENDED);
    shm_wait_end(claim->wait);
    claim->wait = NULL;
    claim->owner_died = state & (SHM_MUTEX_DIED | SHM_MUTEX_IN_TRANSFER);
    return SHM_OK;
}

void shm_mutex_withdraw(const struct shm_handle *mutex, struct shm_claim *claim)
{
    if (!claim->wait)
        return;
    shm_wait_end(claim->wait);
    claim->wait = NULL;
    shm_event_notify(&mutex->shared->readable.event);
}

uint32_t shm_mutex_transfer(const struct shm_handle *mutex, uint32_t client, int64_t expiry)
{
    shm_store(&mutex->shared->in.mutex.token_expiry, (uint64_t)expiry);
    uint64_t was = shm_fetch_add(shm_mutex_state(mutex), SHM_MUTEX_IN_TRANSFER - client);
    SHM_CRASH_POINT("mutex.transferred");
    /* Waiters have to learn when the token expires. */
    shm_event_notify(&mutex->shared->readable.event);
    return (uint32_t)(was / SHM_MUTEX_TURN);
}

bool shm_mutex_adopt(const struct shm_handle *mutex, uint32_t client, uint32_t turn)
{
    shm_word *word = shm_mutex_state(mutex);
    for (;;) {
        uint64_t state = shm_load_acquire(word);
        if (state / SHM_MUTEX_TURN != turn || !(state & SHM_MUTEX_IN_TRANSFER) ||
            shm_now() >= (int64_t)shm_load(&mutex->shared->in.mutex.token_expiry))
            return false;
        if (shm_swap_if(word, state, next_turn(state, client) | (state & SHM_MUTEX_CONTENDED)))
            return true;
    }
}

static void recover(struct shm_op *op, const struct shm_handle *mutex, uint32_t client)
{
    (void)op;
    /* Nobody else changes the holder, so this needs no retry loop, which a faulty client could keep
     * spinning. */
    if ((shm_load(shm_mutex_state(mutex)) & SHM_CLIENT_MASK) != client)
        return;
    atomic_fetch_or(&shm_mutex_state(mutex)->bits, SHM_MUTEX_DIED | SHM_MUTEX_CONTENDED);
    SHM_CRASH_POINT("mutex.marked-dead");
    atomic_fetch_and(&shm_mutex_state(mutex)->bits, ~(uint64_t)SHM_CLIENT_MASK);
}

static bool check(struct shm_tally *tally)
{
    const shm_word *word = shm_mutex_state(tally->object);
    uint64_t state = shm_load_acquire(word);
    uint64_t holder = state & SHM_CLIENT_MASK;
    shm_expect(tally,
               !holder || shm_client_is_known(tally->op->space->root, holder) ||
                   shm_load(word) != state,
               "its holder is gone", tally->object->ref);
    return true;
}

static const char *definition_problem(const struct shm_definition *definition)
{
    return definition->component_count ? "a mutex has no components"
                                       : shm_no_limits_problem(definition);
}

static void report(struct shm_op *op, const struct shm_handle *mutex, struct shm_report *to)
{
    (void)op;
    uint64_t state = shm_load(shm_mutex_state(mutex)), holder = state & SHM_CLIENT_MASK;
    to->add(to, holder ? "{sI}" : "{sn}", "holder", shm_report_count(holder));
    to->add(to, "{sb}", "in_transfer", (state & SHM_MUTEX_IN_TRANSFER) != 0);
}

const struct shm_kind shm_mutex_kind = {
    .name = "mutex",
    .body_bytes = sizeof(struct shm_object),
    .definition_problem = definition_problem,
    .report = report,
    .recover = recover,
    .check = check,
};
