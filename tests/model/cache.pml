/* A cache's pins and epochs (shm/cache/garbage.c). A writer replaces one entry three times and frees
 * what it can, while one client reads it twice and another once. The first may be killed before any
 * step, or else the broker may destroy the cache. It tidies at the end.
 *
 * Checked: no block is freed while a reader can use it; in the end all garbage is freed.
 *
 * Left out: weak memory, the index, and the journal, which queue.pml has. An update that has passed
 * its trigger is one step. */

hidden byte MAY_DESTROY;

/* Flaws, each of which the checks have to catch. */
hidden byte NO_SECOND_LOOK_AT_EPOCH, DESTROYED_READ_BEFORE_PIN, PINS_READ_BEFORE_EPOCH_ENDS,
    EPOCH_ENDS_OVER_OLDER_GARBAGE, EPOCH_UNDONE, PINS_OF_THE_DEAD_KEPT;

#define CLIENTS 2
#define FUTEXES 1
#include "sync.pml"

#define READS (me == 1 -> 2 : 1)
#define LAST_BLOCK 8
#define pins_of(client, half) pins[2 * (client - 1) + half]

bit epoch;
bool pins[2 * CLIENTS];
bool destroyed, locked, killed;

/* Sets of blocks, each of which is one bit. */
byte entry = 1, garbage, older_garbage, freed;

inline scan_pins(halves) {
    pinned = (halves & 1 && pins_of(1, 0) || halves & 2 && pins_of(1, 1));
    pinned = (pinned || halves & 1 && pins_of(2, 0) || halves & 2 && pins_of(2, 1))
}

inline end_epoch() {
    d_step { older_garbage = older_garbage | garbage; garbage = 0; epoch = !epoch };
    if
    :: d_step { EPOCH_UNDONE -> garbage = older_garbage; older_garbage = 0; epoch = !epoch };
       pinned = true
    :: true
    fi
}

inline free_garbage() {
    do
    :: d_step { pinned || !(garbage | older_garbage) -> pinned = false }; break
    :: else ->
       if
       :: PINS_READ_BEFORE_EPOCH_ENDS && !older_garbage -> scan_pins(1 << epoch); end_epoch()
       :: else ->
          if
          :: !older_garbage || (EPOCH_ENDS_OVER_OLDER_GARBAGE && garbage) -> end_epoch()
          :: else
          fi;
          scan_pins(1 << !epoch)
       fi;
       d_step {
           freed = freed | (pinned -> 0 : older_garbage);
           older_garbage = (pinned -> older_garbage : 0)
       }
    od
}

proctype writer() {
    bool pinned;
    do
    :: atomic { entry != LAST_BLOCK && !destroyed -> locked = true };
       d_step { garbage = garbage | entry; entry = entry << 1 };
       free_garbage();
       locked = false
    :: else -> break
    od
}

proctype reader(byte me) {
    byte reads, block;
    bit half;
    bool ended;
    {
        do
        :: reads == READS || ended -> break
        :: else ->
           ended = (DESTROYED_READ_BEFORE_PIN && destroyed);
           half = epoch;
           pins_of(me, half) = true;
           ended = (DESTROYED_READ_BEFORE_PIN -> ended : destroyed);
           if
           :: !ended && (half == epoch || NO_SECOND_LOOK_AT_EPOCH) ->
              block = entry;
              d_step { assert(!(freed & block)); block = 0; reads++ }
           :: else
           fi;
           d_step { pins_of(me, half) = false; half = 0 }
        od
    } unless { me == 1 && killed }
}

proctype reaper() {
    if
    :: d_step { !MAY_DESTROY -> killed = true };
       d_step {
           pins_of(1, 0) = pins_of(1, 0) && PINS_OF_THE_DEAD_KEPT;
           pins_of(1, 1) = pins_of(1, 1) && PINS_OF_THE_DEAD_KEPT
       }
    :: true
    fi
}

/* If it finds a pin it leaves the contents to a later try, which is like this one. */
proctype destroyer() {
    bool pinned;
    if
    :: d_step { MAY_DESTROY -> destroyed = true };
       !locked;
       scan_pins(3);
       d_step { freed = (pinned -> freed : 255); pinned = false }
    :: true
    fi
}

init {
    bool pinned;
    atomic {
        read_option(MAY_DESTROY);
        read_option(NO_SECOND_LOOK_AT_EPOCH); read_option(DESTROYED_READ_BEFORE_PIN);
        read_option(PINS_READ_BEFORE_EPOCH_ENDS); read_option(EPOCH_ENDS_OVER_OLDER_GARBAGE);
        read_option(EPOCH_UNDONE); read_option(PINS_OF_THE_DEAD_KEPT);
        run writer(); run reader(1); run reader(2); run reaper(); run destroyer()
    };
    timeout;
    free_garbage();
    assert(EPOCH_UNDONE || !(garbage | older_garbage))
}
