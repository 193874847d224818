#include <shm/sync.h>

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LOCK_SPINS 100
#define LONGEST_LOCK_SLICE (50 * SHM_MS)

/* The kernel wakes a sleeper only if its bits and the waker's have one in common. */
#define KEY_BITS 31
#define IN_TURN_BIT (UINT32_C(1) << KEY_BITS)

int64_t shm_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SHM_SECOND + now.tv_nsec;
}

/* Everyone is woken: a single chosen sleeper could be stopped or killed before it passed the wake
 * on. */
SLOW_PATH void shm_futex_wake(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Sets `flag` in the word and sleeps. Returns at once if the word, apart from its `flags`, is no
 * longer `value`. */
static bool flag_and_sleep(_Atomic uint32_t *word, uint32_t value, uint32_t flags, uint32_t flag,
                           uint32_t bits, int64_t until)
{
    uint32_t found = value;
    while (!atomic_compare_exchange_strong(word, &found, found | flag))
        if ((found & ~flags) != value)
            return true;
    SHM_CRASH_POINT("sleep.flagged");
    struct timespec deadline = {.tv_sec = until / SHM_SECOND, .tv_nsec = until % SHM_SECOND};
    long result = syscall(SYS_futex, word, FUTEX_WAIT_BITSET, found | flag,
                          until == SHM_NEVER ? NULL : &deadline, NULL, bits);
    SHM_CRASH_POINT("sleep.ended");
    return result == 0 || errno != EINTR;
}

SLOW_PATH bool shm_lock_spin(struct shm_lock *lock, uint32_t client)
{
    for (int i = 0; i < LOCK_SPINS; i++) {
        shm_pause();
        uint32_t unheld = 0;
        /* [lock] acquire: pairs with shm_unlock(). The relaxed load only avoids writing to the
         * cache line while the lock is held. */
        if (atomic_load_explicit(&lock->word, memory_order_relaxed) == 0 &&
            atomic_compare_exchange_strong_explicit(&lock->word, &unheld, client,
                                                    memory_order_acquire, memory_order_relaxed))
            return true;
    }
    return false;
}

uint32_t shm_lock_lasting_holder(const struct shm_lock *lock)
{
    uint32_t holder = shm_lock_holder(lock);
    for (int i = 0; i < LOCK_SPINS && holder; i++) {
        shm_pause();
        holder = shm_lock_holder(lock) == holder ? holder : 0;
    }
    return holder;
}

bool shm_lock_sleep(struct shm_lock *lock, int64_t since, int64_t until)
{
    int64_t now = shm_now();
    until = shm_earlier(until, now + shm_earlier(SHM_MS + now - since, LONGEST_LOCK_SLICE));
    uint32_t holder = shm_lock_holder(lock);
    return holder == 0 || flag_and_sleep(&lock->word, holder, SHM_LOCK_SLEEPERS, SHM_LOCK_SLEEPERS,
                                         FUTEX_BITSET_MATCH_ANY, until);
}

/* The kernel clears the flags and wakes in one step. Were we stopped between the two, every later
 * notifier would think that nobody sleeps. A waiter that has flagged the word but is not asleep yet
 * finds it changed, and flags it again.
 *
 * The call takes two words, and wakes the second's sleepers if it was not 0, as a flagged word
 * never is. The first is a private dummy, because gVisor loses sleepers if both are shared. */
SLOW_PATH void shm_event_wake(struct shm_event *event)
{
    uint32_t clear_flag = FUTEX_OP((uint32_t)FUTEX_OP_ANDN, SHM_EVENT_SLEEPERS, FUTEX_OP_CMP_NE, 0);
    syscall(SYS_futex, &(uint32_t){0}, FUTEX_WAKE_OP, 0, (long)INT_MAX, &event->word, clear_flag);
}

static uint32_t bit_of(uint64_t key)
{
    return UINT32_C(1) << key % KEY_BITS;
}

bool shm_event_wake_next(struct shm_event *event)
{
    return syscall(SYS_futex, &event->word, FUTEX_WAKE_BITSET, 1, NULL, NULL, IN_TURN_BIT) > 0;
}

void shm_event_wake_key(struct shm_event *event, uint64_t key)
{
    syscall(SYS_futex, &event->word, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, bit_of(key));
}

void shm_event_force(struct shm_event *event)
{
    atomic_fetch_add(&event->word, SHM_EVENT_STEP);
    atomic_fetch_or(&event->word, SHM_SLEEPS_FOR_ANY); /* A word of 0 would wake nobody. */
    shm_event_wake(event);
}

/* shm_event_wake_next() must not choose a sleeper of another sort, so even SHM_SLEEPS_FOR_ANY
 * sleeps with a key's bit. */
bool shm_event_sleep_as(struct shm_event *event, enum shm_sleeper sort, uint64_t key, uint32_t seen,
                        int64_t until)
{
    return flag_and_sleep(&event->word, seen, SHM_EVENT_SLEEPERS, sort,
                          sort == SHM_SLEEPS_IN_TURN ? IN_TURN_BIT : bit_of(key), until);
}
