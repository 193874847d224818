/* The one lock and the one way to wait. Both are futex words that work across namespaces. */
#pragma once

#include <shm/word.h>

#define SHM_NEVER INT64_MAX
#define SHM_US INT64_C(1000)
#define SHM_MS INT64_C(1000000)
#define SHM_SECOND INT64_C(1000000000)

/* CLOCK_MONOTONIC in nanoseconds, the clock of every deadline. */
int64_t shm_now(void);

static inline int64_t shm_deadline(int64_t now, int64_t timeout_ns)
{
    return timeout_ns < 0 || timeout_ns > SHM_NEVER - now ? SHM_NEVER : now + timeout_ns;
}

static inline int64_t shm_earlier(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

void shm_futex_wake(_Atomic uint32_t *word);

/* Value:  0, or the holder's client id, with SHM_LOCK_SLEEPERS if its unlock must wake others.
 * Death:  the lock stays held until the broker has settled the holder's journal (recovery.h).
 *         Nobody else ever takes a lock from its holder.
 * Rule:   no update sleeps, or asks the broker for anything, while it holds a lock. */
struct shm_lock {
    _Atomic uint32_t word;
};
#define SHM_LOCK_SLEEPERS (UINT32_C(1) << 31)

static inline uint32_t shm_lock_holder(const struct shm_lock *lock)
{
    return atomic_load_explicit(&lock->word, memory_order_acquire) & ~SHM_LOCK_SLEEPERS;
}

/* Returns the holder, and makes whoever takes the lock after that one see our earlier stores. */
static inline uint32_t shm_lock_publish(struct shm_lock *lock)
{
    /* [lock] a read-modify-write, so the next shm_lock_try() acquires what this releases. */
    return atomic_fetch_or(&lock->word, 0) & ~SHM_LOCK_SLEEPERS;
}

/* The holder, unless it lets go within about the time that an update takes; then 0. */
uint32_t shm_lock_lasting_holder(const struct shm_lock *lock);

bool shm_lock_spin(struct shm_lock *lock, uint32_t client);

static HOT_INLINE bool shm_lock_try_once(struct shm_lock *lock, uint32_t client)
{
    uint32_t unheld = 0;
    /* [lock] acquire: pairs with shm_unlock(). */
    return atomic_compare_exchange_strong_explicit(&lock->word, &unheld, client,
                                                   memory_order_acquire, memory_order_relaxed);
}

/* Gives up after about as long as another's update takes. */
static HOT_INLINE bool shm_lock_try(struct shm_lock *lock, uint32_t client)
{
    return USUALLY(shm_lock_try_once(lock, client)) || shm_lock_spin(lock, client);
}

static HOT_INLINE void shm_unlock(struct shm_lock *lock)
{
    /* [lock] release: publishes the update to the next shm_lock_try(). */
    uint32_t was = atomic_exchange_explicit(&lock->word, 0, memory_order_release);
    SHM_CRASH_POINT("lock.released");
    if (RARELY(was & SHM_LOCK_SLEEPERS))
        shm_futex_wake(&lock->word);
}

/* Sleeps until the lock may be free, or `until`. A process can die or stop between an unlock and
 * its wake, so callers sleep in short slices. Returns false if a signal ended the sleep. */
bool shm_lock_sleep(struct shm_lock *lock, int64_t until);

/* An event count. A waiter observes it, finds its condition false, and then waits for it to move.
 * Value:  twice the number of notifications, plus 1 while someone may be asleep.
 * Death:  a notification that the dead did not finish is repeated by the broker. A dead sleeper
 *         costs one needless wake. */
struct shm_event {
    _Atomic uint32_t word;
};
#define SHM_EVENT_SLEEPERS UINT32_C(1)

static inline uint32_t shm_event_observe(const struct shm_event *event)
{
    /* [event] acquire: pairs with shm_event_notify(); test the condition only after this. */
    return atomic_load_explicit(&event->word, memory_order_acquire) & ~SHM_EVENT_SLEEPERS;
}

static inline bool shm_event_has_sleepers(const struct shm_event *event)
{
    return atomic_load_explicit(&event->word, memory_order_relaxed) & SHM_EVENT_SLEEPERS;
}

void shm_event_wake(struct shm_event *event);

static HOT_INLINE void shm_event_notify(struct shm_event *event)
{
    /* [event] release: whoever observes the new count sees the change that it announces. It is
     * sequentially consistent for the sake of [watch]. */
    uint32_t was = atomic_fetch_add(&event->word, 2);
    SHM_CRASH_POINT("event.counted");
    if (RARELY(was & SHM_EVENT_SLEEPERS))
        shm_event_wake(event);
}

/* Notifies without trusting the sleepers flag, which a faulty client may have overwritten. */
void shm_event_force(struct shm_event *event);

/* Sleeps until the count is no longer `seen`, or `until`. False if a signal ended the sleep. */
bool shm_event_sleep(struct shm_event *event, uint32_t seen, int64_t until);
