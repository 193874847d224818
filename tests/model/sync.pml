/* shm/sync.h and sync.c, for the models to include. Each step is one access to shared memory or
 * one system call. The including model defines CLIENTS and FUTEXES, both numbered from 1, and gives
 * each client the local `me`.
 *
 * Nobody asks more of an event's count, or of a lock's holder, than whether it is still the one
 * that they saw. So an event keeps only its flag, and `watching` stands for the comparison. */

/* Scenarios and flaws come from the environment, so that one compiled verifier serves them all. */
#define read_option(name) c_code { name = getenv(#name) ? atoi(getenv(#name)) : name; }

hidden byte UNFLAG_BEFORE_WAKE; /* a flaw */

#define SLEEPERS 16
#define holder(lock) (futex[lock] & ~SLEEPERS)

byte futex[FUTEXES + 1];
byte watching[CLIENTS + 1];  /* the word that the client has read, until that moves on; or 0 */
byte asleep_on[CLIENTS + 1]; /* the kernel's wait queues; 0 for a client that is awake */
bool erased_a_flag;
hidden byte each;

#define remove_from(list, which) \
    for (each : 1 .. CLIENTS) { list[each] = (list[each] == which -> 0 : list[each]) }; skip

inline flag_and_sleep(which) {
    if
    :: d_step { watching[me] -> futex[which] = futex[which] | SLEEPERS };
       d_step { asleep_on[me] = (futex[which] & SLEEPERS -> watching[me] : 0); watching[me] = 0 };
       !asleep_on[me]
    :: !watching[me]
    fi
}

/* shm_lock_try() until it succeeds, with await_lock()'s sleep in between. */
inline lock(which) {
    do
    :: atomic { !futex[which] -> futex[which] = me; break }
    :: d_step { futex[which] -> watching[me] = which };
       flag_and_sleep(which)
    od
}

/* A load and then a store, which may erase a flag that was set between them. */
inline unlock(which) {
    if
    :: d_step { futex[which] & SLEEPERS -> futex[which] = 0; remove_from(watching, which) };
       d_step { remove_from(asleep_on, which) }
    :: !(futex[which] & SLEEPERS);
       d_step {
           erased_a_flag = erased_a_flag || futex[which] & SLEEPERS;
           futex[which] = 0;
           remove_from(watching, which)
       }
    fi
}

inline observe(event) {
    watching[me] = event
}

inline event_wake(event) {
    if
    :: d_step { !UNFLAG_BEFORE_WAKE -> futex[event] = 0; remove_from(asleep_on, event) }
    :: d_step { UNFLAG_BEFORE_WAKE -> futex[event] = 0 };
       d_step { remove_from(asleep_on, event) }
    fi
}

inline notify(event) {
    if
    :: d_step { futex[event] -> remove_from(watching, event) };
       event_wake(event)
    :: d_step { !futex[event] -> remove_from(watching, event) }
    fi
}

inline force(event) {
    d_step { remove_from(watching, event) };
    event_wake(event)
}
