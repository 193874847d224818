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

/* Returns the holder. If that is 0, whoever takes the lock next sees our earlier stores. */
static inline uint32_t shm_lock_publish(struct shm_lock *lock)
{
    /* [lock] a read-modify-write, so the next shm_lock_try() acquires what this releases. */
    return atomic_fetch_or(&lock->word, 0) & ~SHM_LOCK_SLEEPERS;
}

/* Returns the holder, or 0 if it unlocks within about the time that an update takes. */
uint32_t shm_lock_lasting_holder(const struct shm_lock *lock);

bool shm_lock_spin(struct shm_lock *lock, uint32_t client);

static HOT_INLINE bool shm_lock_try_once(struct shm_lock *lock, uint32_t client)
{
    uint32_t unheld = 0;
    /* [lock] acquire: pairs with shm_unlock(). */
    return atomic_compare_exchange_strong_explicit(&lock->word, &unheld, client,
                                                   memory_order_acquire, memory_order_relaxed);
}

/* Spins for about as long as an update takes, and then gives up. */
static HOT_INLINE bool shm_lock_try(struct shm_lock *lock, uint32_t client)
{
    return USUALLY(shm_lock_try_once(lock, client)) || shm_lock_spin(lock, client);
}

/* Unlocks with a plain store, which costs a fraction of an exchange. The store can erase a
 * sleeper's flag that was set just after the load. That sleeper then either finds the word changed,
 * or wakes by itself at the end of its slice. */
static HOT_INLINE void shm_unlock(struct shm_lock *lock)
{
    uint32_t was = atomic_load_explicit(&lock->word, memory_order_relaxed);
    /* [lock] release: publishes the update to the next shm_lock_try(). */
    atomic_store_explicit(&lock->word, 0, memory_order_release);
    SHM_CRASH_POINT("lock.released");
    if (RARELY(was & SHM_LOCK_SLEEPERS))
        shm_futex_wake(&lock->word);
}

/* Sleeps until the lock may be free, or `until`, or for one slice. An unlock can miss a sleeper,
 * and a process can die or stop between an unlock and its wake. So a slice is a millisecond longer
 * than the caller has waited `since`, up to 50 ms. Returns false if a signal ended the sleep. */
bool shm_lock_sleep(struct shm_lock *lock, int64_t since, int64_t until);

/* An event count. A waiter observes it, finds its condition false, and then waits for it to move.
 * Value:  the number of notifications times SHM_EVENT_STEP, plus a flag for each sort of sleeper
 *         that there may be.
 * Death:  the broker repeats a notification that a dead client did not finish, or was woken by and
 *         did not use. A dead sleeper costs one needless wake. */
struct shm_event {
    _Atomic uint32_t word;
};

/* Which notifications of a single tuple or place (shm_notify_one()) wake a sleeper. Any other
 * notification wakes them all. */
enum shm_sleeper {
    SHM_SLEEPS_FOR_ANY = 1,
    /* Such a notification wakes only one sleeper of this sort, which then has the turn. It must use
     * the tuple or place, find it gone, or wake the others. */
    SHM_SLEEPS_IN_TURN = 2,
    SHM_SLEEPS_FOR_KEY = 4, /* woken for its own key, and for a few other keys */
};
#define SHM_EVENT_SLEEPERS UINT32_C(7)
#define SHM_EVENT_STEP UINT32_C(8)

static inline uint32_t shm_event_observe(const struct shm_event *event)
{
    /* [event] acquire: pairs with shm_event_count(); test the condition only after this. */
    return atomic_load_explicit(&event->word, memory_order_acquire) & ~SHM_EVENT_SLEEPERS;
}

static inline uint32_t shm_event_sleepers(const struct shm_event *event)
{
    return atomic_load_explicit(&event->word, memory_order_relaxed) & SHM_EVENT_SLEEPERS;
}

/* Moves the count, and returns the sorts of sleeper that the caller may have to wake. */
static HOT_INLINE uint32_t shm_event_count(struct shm_event *event)
{
    /* [event] release: whoever observes the new count sees the change that it announces. It is
     * sequentially consistent for the sake of [watch] and [wait]. */
    uint32_t was = atomic_fetch_add(&event->word, SHM_EVENT_STEP);
    SHM_CRASH_POINT("event.counted");
    return was & SHM_EVENT_SLEEPERS;
}

/* Wakes every sleeper, and clears the flags. The next two functions leave the flags set. */
void shm_event_wake(struct shm_event *event);
/* Wakes one that sleeps in turn. False if there was none. */
bool shm_event_wake_next(struct shm_event *event);
void shm_event_wake_key(struct shm_event *event, uint64_t key);

static HOT_INLINE void shm_event_notify(struct shm_event *event)
{
    if (RARELY(shm_event_count(event)))
        shm_event_wake(event);
}

/* Notifies without trusting the flags, which a faulty client may have overwritten. */
void shm_event_force(struct shm_event *event);

/* Sleeps until it is woken, or `until`, unless the count is no longer `seen`. False if a signal
 * ended the sleep, in which case no wake was spent on it. */
bool shm_event_sleep_as(struct shm_event *event, enum shm_sleeper sort, uint64_t key, uint32_t seen,
                        int64_t until);

static inline bool shm_event_sleep(struct shm_event *event, uint32_t seen, int64_t until)
{
    return shm_event_sleep_as(event, SHM_SLEEPS_FOR_ANY, 0, seen, until);
}
