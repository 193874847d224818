/* A queue's put and get (shm/queue.c) on the journal (txn.h), and the broker's recovery
 * (recovery.c). A client may be killed before any step, and so may the broker while it recovers.
 *
 * Checked: a tuple is whole or invisible, and is never delivered twice; one whose put has returned
 * is lost only with a consumer that took it; the counters agree with the rings; nothing stays with
 * the dead; nobody sleeps while they could go on; a stopped client that holds no lock keeps no
 * other client's tuple from a consumer.
 *
 * Left out:
 * - Weak memory. Every access is sequentially consistent.
 * - Lanes and the allocator. Each client has one thread and a journal of its own, a producer begins
 *   with its tensors, and any ring that nobody owns can be taken in one step.
 * - The inside of rte_ring. A ring holds one tuple, and only its tails move. A side has no credit,
 *   so it looks at the other's tail each time.
 * - The byte counters, which move as the tuple counters do; peek, clear and cells.
 * - Spinning and timeouts. A sleep on a lock ends by its slice only when nothing else can happen.
 * - The freeing of a destroyed queue, counters that wrap, and damaged memory.
 * - Starvation. Only safety is checked, so a loop that retries for ever would go unseen.
 *
 * An `atomic` joins steps that only the lock's holder should see. `may_die` can cut it at each of
 * them, and the others then run on beside the half-made update, as beside a stopped process. */

/* The scenario. Clients are numbered from 1, producers first; those in the range may be killed. */
hidden byte PRODUCERS = 1, CONSUMERS = 1, PUTS = 2, CAPACITY, FIRST_MORTAL = 1, LAST_MORTAL = 3;
hidden byte DEATHS = 1, BROKER_DEATHS, PREFILLED, MAY_FINISH, MAY_DESTROY;

/* Flaws, each of which the checks have to catch. */
hidden byte STORE_BEFORE_NOTE, NO_TRIGGER, NO_DEFERRED_STORE, UNLOCK_BEFORE_SETTLING;
hidden byte NO_WAKE_AFTER_DEATH, NO_LOCK_SLICES, NO_SECOND_LOOK_AT_ROOM, NO_LOOK_AT_DESTROYED;
hidden byte FINISHED_READ_LAST;

#define CLIENTS 3
#define TUPLES 2 /* of two tensors each */
#define RINGS 3  /* numbered from 1 */

#define IN 1
#define OUT 2
#define READABLE 3
#define WRITABLE 4
#define FUTEXES 4
#include "sync.pml"

/* The words that a journal can name. Owners come first. */
#define PART_OWNER(tuple, part) (2 * (tuple) + (part))
#define RING_OWNER(ring) (2 * TUPLES - 1 + (ring))
#define BLOCKS (2 * TUPLES + RINGS)
#define LINK(ring) (RING_OWNER(ring) + RINGS)
#define PROD_TAIL(ring) (LINK(ring) + RINGS)
#define CONS_TAIL(ring) (PROD_TAIL(ring) + RINGS)
#define IN_RING (CONS_TAIL(RINGS) + 1)
#define OUT_RING (IN_RING + 1)
#define RINGS_PUBLISHED (IN_RING + 2)
#define RINGS_LEFT (IN_RING + 3)
#define IN_TUPLES (IN_RING + 4)
#define OUT_TUPLES (IN_RING + 5)
#define WORDS (IN_RING + 6)

#define NOBODY 0
#define QUEUE 9 /* any other owner is a client */

#define ring_count(ring) (word[PROD_TAIL(ring)] - word[CONS_TAIL(ring)])
#define has_room (CAPACITY == 0 || word[IN_TUPLES] - word[OUT_TUPLES] < CAPACITY)

byte word[WORDS];
byte ring_slot[RINGS + 1];
bool finished, destroyed;

mtype = { UNDO, TRIGGER, DEFERRED, RUNNING, DONE, KILLED, REAPED };

typedef Step { mtype kind; byte location; byte value };
typedef Journal { byte count; Step steps[4] };
Journal journal[CLIENTS + 1];

/* What the checks know and the code does not. */
mtype life[CLIENTS + 1] = RUNNING;
bool acknowledged[TUPLES], delivered[TUPLES];
byte taken_by[TUPLES];
byte deaths, broker_deaths;
bool broker_busy, broker_killed;
hidden byte i, j, at, queued, rings_reached;

inline kill(c) {
    life[c] == RUNNING && deaths < DEATHS && c >= FIRST_MORTAL && c <= LAST_MORTAL ->
    life[c] = KILLED; asleep_on[c] = 0; watching[c] = 0; deaths++
}

#define may_die if :: d_step { kill(me) } :: skip fi;

/* ---- The journal ---- */

/* One step: what a note has written does not count until its last store. */
inline note(step_kind, step_location, step_value) {
    d_step {
        journal[me].steps[journal[me].count].kind = step_kind;
        journal[me].steps[journal[me].count].location = step_location;
        journal[me].steps[journal[me].count].value = step_value;
        journal[me].count++
    };
    may_die
}

inline set(where, what) {
    before = word[where];
    if
    :: STORE_BEFORE_NOTE -> word[where] = what; may_die note(UNDO, where, before)
    :: else -> note(UNDO, where, before); word[where] = what; may_die
    fi;
    before = 0
}

inline trigger(where) {
    if
    :: NO_TRIGGER
    :: else -> note(TRIGGER, where, word[where])
    fi
}

/* Wiping the steps only makes equal states look equal. */
inline commit(client) {
    d_step {
        for (i : 0 .. 3) {
            journal[client].steps[i].kind = 0;
            journal[client].steps[i].location = 0;
            journal[client].steps[i].value = 0
        }
        journal[client].count = 0
    }
}

/* ---- Clients ---- */

inline wake_all() {
    force(READABLE);
    force(WRITABLE)
}

/* await_event(). The broker destroys without a lock, so that is looked at after the event. */
inline await_event(event) {
    if
    :: d_step { destroyed && !NO_LOOK_AT_DESTROYED -> watching[me] = 0 }
    :: !destroyed || NO_LOOK_AT_DESTROYED -> flag_and_sleep(event)
    fi
}

inline begin_ring() {
    atomic {
        d_step {
            ring = 1;
            do
            :: word[RING_OWNER(ring)] == NOBODY -> break
            :: else -> ring++
            od;
            word[RING_OWNER(ring)] = me;
            word[LINK(ring)] = 0;
            word[PROD_TAIL(ring)] = 0;
            word[CONS_TAIL(ring)] = 0
        };
        set(RING_OWNER(ring), QUEUE);
        if
        :: word[IN_RING] -> set(LINK(word[IN_RING]), ring)
        :: else -> set(OUT_RING, ring)
        fi;
        set(IN_RING, ring);
        trigger(RINGS_PUBLISHED);
        word[RINGS_PUBLISHED]++
    };
    commit(me)
}

inline enqueue() {
    if
    :: d_step { word[IN_RING] && ring_count(word[IN_RING]) == 0 -> ring = word[IN_RING] }
    :: !word[IN_RING] || ring_count(word[IN_RING]) != 0 -> begin_ring()
    fi;
    atomic {
        set(PART_OWNER(tuple, 0), QUEUE);
        set(PART_OWNER(tuple, 1), QUEUE);
        set(IN_TUPLES, word[IN_TUPLES] + 1);
        trigger(PROD_TAIL(ring));
        ring_slot[ring] = tuple;
        may_die
        word[PROD_TAIL(ring)]++;
        ring = 0
    };
    commit(me)
}

#define is_dead(c) (life[c] == KILLED || life[c] == REAPED)

proctype producer(byte me) {
    byte tuple, ring, before;
    {
        tuple = me - 1;
put:    lock(IN);
        if
        :: destroyed -> unlock(IN); goto done
        :: !destroyed && has_room
        :: !destroyed && !has_room ->
           observe(WRITABLE);
           if
           :: d_step { has_room && !NO_SECOND_LOOK_AT_ROOM -> watching[me] = 0 }
           :: !has_room || NO_SECOND_LOOK_AT_ROOM -> unlock(IN); await_event(WRITABLE); goto put
           fi
        fi;
        enqueue();
        unlock(IN);
        notify(READABLE);
        atomic {
            acknowledged[tuple] = true;
            tuple = tuple + PRODUCERS;
            if
            :: tuple < PUTS -> goto put
            :: tuple >= PUTS -> goto done
            :: tuple >= PUTS && MAY_FINISH
            fi
        };
        lock(IN);
        finished = true;
        unlock(IN);
        wake_all();
done:   life[me] = DONE;
end:    false
    } unless { d_step { is_dead(me) -> tuple = 0; ring = 0; before = 0 } }
}

/* Leaves `ring` at the one with the oldest tuple, or 0. */
inline locate() {
    ahead = word[RINGS_PUBLISHED] - word[RINGS_LEFT];
    atomic {
        do
        :: ahead == 0 -> ring = 0; break
        :: ahead > 0 ->
           ring = word[OUT_RING];
           assert(word[RING_OWNER(ring)] == QUEUE);
           if
           :: ring_count(ring) > 0 -> ahead = 0; break
           :: ring_count(ring) == 0 && ahead == 1 -> ahead = 0
           :: else ->
              ahead--;
              set(OUT_RING, word[LINK(ring)]);
              set(RINGS_LEFT, word[RINGS_LEFT] + 1);
              set(RING_OWNER(ring), me);
              commit(me);
              may_die
              word[RING_OWNER(ring)] = NOBODY
           fi
        od;
        skip
    }
}

inline dequeue() {
    atomic {
        tuple = ring_slot[ring];
        assert(word[PART_OWNER(tuple, 0)] == QUEUE && word[PART_OWNER(tuple, 1)] == QUEUE);
        set(PART_OWNER(tuple, 0), me);
        set(PART_OWNER(tuple, 1), me);
        if
        :: NO_DEFERRED_STORE
        :: else -> note(DEFERRED, OUT_TUPLES, word[OUT_TUPLES] + 1)
        fi;
        trigger(CONS_TAIL(ring));
        word[CONS_TAIL(ring)]++;
        taken_by[tuple] = me;
        ring = 0
    };
    word[OUT_TUPLES]++;
    commit(me)
}

proctype consumer(byte me) {
    byte tuple, ring, ahead, before;
    bool was_finished;
    {
        !PREFILLED || life[1] == DONE;
get:    lock(OUT);
        if
        :: destroyed -> unlock(OUT); goto done
        :: !destroyed -> locate()
        fi;
        if
        :: ring
        :: d_step { !ring -> observe(READABLE) };
           was_finished = finished;
           locate();
           if
           :: d_step { ring -> watching[me] = 0; was_finished = false }
           :: d_step {
                  !ring && (was_finished || FINISHED_READ_LAST && finished) ->
                  assert(word[IN_TUPLES] == word[OUT_TUPLES])
              };
              unlock(OUT);
              goto done
           :: !ring && !was_finished -> unlock(OUT); await_event(READABLE); goto get
           fi
        fi;
        dequeue();
        unlock(OUT);
        if
        :: CAPACITY -> notify(WRITABLE)
        :: else
        fi;
        atomic {
            assert(!delivered[tuple]);
            assert(word[PART_OWNER(tuple, 0)] == me && word[PART_OWNER(tuple, 1)] == me);
            delivered[tuple] = true;
            word[PART_OWNER(tuple, 0)] = NOBODY;
            word[PART_OWNER(tuple, 1)] = NOBODY;
            tuple = 0
        };
        goto get;
done:   life[me] = DONE;
end:    false
    } unless {
        d_step { is_dead(me) -> tuple = 0; ring = 0; ahead = 0; before = 0; was_finished = false }
    }
}

/* ---- The broker ---- */

#define this_step journal[client].steps[left - 1]

#define broker_may_die \
    if :: broker_deaths < BROKER_DEATHS -> broker_deaths++; broker_killed = true :: skip fi

inline settle() {
    atomic {
        left = journal[client].count;
        to_apply = (left > 0 && this_step.kind == TRIGGER &&
                    word[this_step.location] != this_step.value -> DEFERRED : UNDO);
        do
        :: left > 0 ->
           if
           :: this_step.kind == to_apply -> word[this_step.location] = this_step.value
           :: else
           fi;
           left--;
           broker_may_die
        :: else -> break
        od;
        to_apply = 0;
        commit(client)
    }
}

inline free_if_held(side) {
    if
    :: holder(side) == client -> unlock(side)
    :: else
    fi
}

inline recover() {
    if
    :: UNLOCK_BEFORE_SETTLING -> free_if_held(IN); free_if_held(OUT); settle()
    :: else -> settle(); free_if_held(IN); free_if_held(OUT)
    fi;
    if
    :: NO_WAKE_AFTER_DEATH
    :: else -> wake_all()
    fi;
    /* Nobody else can change a dead client's blocks, so collecting them is one step. */
    d_step {
        for (i : 0 .. BLOCKS - 1) { word[i] = (word[i] == client -> NOBODY : word[i]) }
        life[client] = REAPED;
        client = 0
    }
}

proctype broker() {
    byte client, left;
    mtype to_apply;
serve:
    {
end:    do
        :: atomic { life[1] == KILLED -> client = 1; broker_busy = true }; goto reap
        :: atomic { life[2] == KILLED -> client = 2; broker_busy = true }; goto reap
        :: atomic { life[3] == KILLED -> client = 3; broker_busy = true };
reap:      recover();
           broker_busy = false
        :: d_step { MAY_DESTROY && !destroyed -> destroyed = true; broker_busy = true };
           wake_all();
           broker_busy = false
        od
    } unless {
        d_step { broker_killed -> broker_killed = false; client = 0; left = 0; to_apply = 0 };
        wake_all(); /* take_over() */
        atomic { broker_busy = false; goto serve }
    }
}

/* ---- Deaths, and what must hold when nothing moves ---- */

#define each_client(test) (test(1) && test(2) && test(3))
#define is_still(c) (life[c] != RUNNING || asleep_on[c])
#define is_not_killed(c) (life[c] != KILLED)
#define missed_unlock(c) ((asleep_on[c] == IN || asleep_on[c] == OUT) && !futex[asleep_on[c]])
#define missed_no_unlock(c) (!missed_unlock(c))
#define nothing_moves (!broker_busy && each_client(is_still))

/* Until the broker acts, a killed client is a stopped one. */
inline check_beside_the_stopped() {
    for (i : PRODUCERS + 1 .. CLIENTS) {
        for (j : 0 .. TUPLES - 1) {
            assert(asleep_on[i] != READABLE || !acknowledged[j] || taken_by[j])
        }
    }
}

inline check_at_rest() {
    assert(futex[IN] == 0 && futex[OUT] == 0);
    queued = 0;
    rings_reached = 0;
    at = word[OUT_RING];
    do
    :: at ->
       assert(word[RING_OWNER(at)] == QUEUE && (word[LINK(at)] || at == word[IN_RING]));
       assert(!ring_count(at) || word[PART_OWNER(ring_slot[at], 0)] == QUEUE);
       queued = queued + ring_count(at);
       rings_reached++;
       at = word[LINK(at)]
    :: else -> break
    od;
    assert(queued == word[IN_TUPLES] - word[OUT_TUPLES]);
    assert(rings_reached == word[RINGS_PUBLISHED] - word[RINGS_LEFT]);

    j = 0;
    for (i : 0 .. BLOCKS - 1) {
        assert(word[i] == NOBODY || word[i] == QUEUE || life[word[i]] != REAPED);
        j = j + (word[i] == QUEUE)
    }
    assert(j == 2 * queued + rings_reached);
    for (i : 0 .. TUPLES - 1) {
        assert(word[PART_OWNER(i, 0)] == word[PART_OWNER(i, 1)]);
        assert(!acknowledged[i] || delivered[i] || word[PART_OWNER(i, 0)] == QUEUE ||
               life[taken_by[i]] == REAPED)
    }
    for (i : 1 .. CLIENTS) {
        assert(journal[i].count == 0);
        assert(!asleep_on[i] || !destroyed && !finished &&
               (asleep_on[i] == READABLE && queued == 0 || asleep_on[i] == WRITABLE && !has_room))
    }
}

init {
    atomic {
        read_option(PRODUCERS); read_option(CONSUMERS); read_option(PUTS); read_option(CAPACITY);
        read_option(FIRST_MORTAL); read_option(LAST_MORTAL); read_option(DEATHS);
        read_option(BROKER_DEATHS); read_option(PREFILLED);
        read_option(MAY_FINISH); read_option(MAY_DESTROY);

        read_option(STORE_BEFORE_NOTE); read_option(NO_TRIGGER); read_option(NO_DEFERRED_STORE);
        read_option(UNLOCK_BEFORE_SETTLING); read_option(NO_WAKE_AFTER_DEATH);
        read_option(NO_LOCK_SLICES); read_option(NO_SECOND_LOOK_AT_ROOM);
        read_option(NO_LOOK_AT_DESTROYED); read_option(FINISHED_READ_LAST);
        read_option(UNFLAG_BEFORE_WAKE);

        for (i : 0 .. 2 * PUTS - 1) { word[i] = i / 2 % PRODUCERS + 1 }
        run broker();
        run producer(1);
        if
        :: PRODUCERS == 2 -> run producer(2); run consumer(3)
        :: CONSUMERS == 2 -> run consumer(2); run consumer(3)
        :: else -> run consumer(2); life[3] = DONE
        fi
    }
end:
    do
    :: d_step { kill(1) }
    :: d_step { kill(2) }
    :: d_step { kill(3) }
    :: d_step {
           broker_busy && broker_deaths < BROKER_DEATHS -> broker_killed = true; broker_deaths++
       }
    :: d_step {
           nothing_moves && !each_client(is_not_killed) && !futex[IN] && !futex[OUT] ->
           check_beside_the_stopped(); skip
       }
    :: d_step {
           nothing_moves && each_client(is_not_killed) ->
           if
           /* A slice ends. Only a death or an erased flag may have made that necessary. */
           :: !each_client(missed_no_unlock) && !NO_LOCK_SLICES ->
              assert(deaths > 0 || erased_a_flag);
              remove_from(asleep_on, IN); remove_from(asleep_on, OUT)
           :: else -> check_at_rest()
           fi;
           skip
       }
    od
}
