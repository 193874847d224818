/* Leases (shm/lease.c, and await() in queue.c). Two workers lease the jobs of a queue until it ends, and
 * it is finished at some moment. Each may give one lease back, which takes no lock. The first may be
 * killed before any step.
 *
 * Checked: no job is out twice at once, or after its acknowledgement; the queue ends only when every
 * job has been acknowledged; nobody is left asleep.
 *
 * Left out: weak memory, producers, sleeping on the lock, the list of free records, and the broker's
 * own death. Each job has a record of its own, and the journal is a note of the one update. */

/* Flaws, each of which the checks have to catch. */
hidden byte COUNTED_BEFORE_RETURNED, RETURNS_READ_AFTER_SEARCH, NO_COUNT_WITHOUT_A_RECORD,
    RETURNED_BEFORE_SETTLING, END_IGNORES_LEASES, SILENT_ACKNOWLEDGEMENT;

#define CLIENTS 2
#define READABLE 1
#define FUTEXES 1
#include "sync.pml"

#define JOBS 2
#define FREE 0
#define RETURNED 9
#define VICTIM 1

byte state[3]; /* of each job's record, from 1: one of the two above, or its holder */
byte dequeued, counted_out;
byte returns, returns_seen;
byte lock_holder;
bool finished;

mtype = { NOTHING, FIRST_LEASE, LATER_LEASE, ACKNOWLEDGEMENT };
mtype noted = NOTHING;
byte noted_job, noted_count;

/* What the checks know and the code does not. */
byte in_hands_of[3];
bool done[3], ended[CLIENTS + 1], killed;

inline note(what, which) {
    d_step { noted = what; noted_job = which; noted_count = counted_out + 1 }
}

inline forget_note() {
    noted = NOTHING; noted_job = 0; noted_count = 0
}

inline find_returned() {
    seen = returns;
    job = (state[1] == RETURNED -> 1 : 0);
    job = (!job && state[2] == RETURNED -> 2 : job);
    d_step {
        returns_seen = (job -> returns_seen : (RETURNS_READ_AFTER_SEARCH -> returns : seen));
        seen = 0
    }
}

inline lease() {
    atomic { !lock_holder -> lock_holder = me };
    observe(READABLE);
    over = finished;
    if
    :: returns != returns_seen -> find_returned()
    :: else
    fi;
    if
    :: job -> note(LATER_LEASE, job); state[job] = me
    :: d_step { !job && dequeued < JOBS -> job = dequeued + 1 };
       note(FIRST_LEASE, job); state[job] = me; dequeued++
    :: else
    fi;
    d_step {
        forget_note();
        over = !job && over && (counted_out == JOBS || END_IGNORES_LEASES);
        assert(!over || (done[1] && done[JOBS]));
        assert(!job || (!in_hands_of[job] && !done[job]));
        in_hands_of[job] = (job -> me : 0);
        watching[me] = (job || over -> 0 : watching[me])
    };
    lock_holder = 0
}

inline acknowledge() {
    atomic { !lock_holder -> lock_holder = me };
    note(ACKNOWLEDGEMENT, job);
    d_step { state[job] = FREE; done[job] = true; in_hands_of[job] = 0; job = 0 };
    counted_out = noted_count;
    d_step { forget_note() };
    lock_holder = 0;
    if
    :: finished && !SILENT_ACKNOWLEDGEMENT -> notify(READABLE)
    :: else
    fi
}

inline release() {
    returns = returns + COUNTED_BEFORE_RETURNED;
    d_step { state[job] = RETURNED; in_hands_of[job] = 0; job = 0 };
    returns = returns + !COUNTED_BEFORE_RETURNED;
    notify(READABLE)
}

proctype worker(byte me) {
    byte job, seen;
    bool over, has_released;
    {
        do
        :: lease();
           if
           :: job -> acknowledge()
           :: d_step { job && !has_released -> has_released = true }; release()
           :: d_step { over -> ended[me] = true; has_released = false }; break
           :: !job && !over -> flag_and_sleep(READABLE)
           fi
        od
    } unless { me == VICTIM && killed }
}

inline settle() {
    d_step {
        if
        :: lock_holder != VICTIM
        :: else ->
           if
           :: noted == LATER_LEASE -> state[noted_job] = RETURNED
           :: noted == FIRST_LEASE && dequeued < noted_job -> state[noted_job] = FREE
           :: noted == ACKNOWLEDGEMENT && state[noted_job] != VICTIM -> counted_out = noted_count
           :: else
           fi;
           forget_note();
           lock_holder = 0
        fi
    }
}

inline give_back(which) {
    d_step {
        found = found || state[which] == VICTIM;
        state[which] = (state[which] == VICTIM -> RETURNED : state[which])
    }
}

proctype broker() {
    bool found;
    if
    :: d_step {
           killed = true;
           watching[VICTIM] = 0;
           asleep_on[VICTIM] = 0;
           in_hands_of[1] = (in_hands_of[1] == VICTIM -> 0 : in_hands_of[1]);
           in_hands_of[2] = (in_hands_of[2] == VICTIM -> 0 : in_hands_of[2])
       };
       if
       :: RETURNED_BEFORE_SETTLING -> give_back(1); give_back(2); settle()
       :: else -> settle(); give_back(1); give_back(2)
       fi;
       d_step { returns = returns + (found || !NO_COUNT_WITHOUT_A_RECORD); found = false };
       force(READABLE)
    :: true
    fi
}

proctype finisher() {
    finished = true;
    force(READABLE)
}

init {
    atomic {
        read_option(COUNTED_BEFORE_RETURNED); read_option(RETURNS_READ_AFTER_SEARCH);
        read_option(NO_COUNT_WITHOUT_A_RECORD); read_option(RETURNED_BEFORE_SETTLING);
        read_option(END_IGNORES_LEASES); read_option(SILENT_ACKNOWLEDGEMENT);
        run worker(1); run worker(2); run broker(); run finisher()
    };
    timeout;
    assert((ended[1] || killed) && ended[2])
}
