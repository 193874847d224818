/* A check's pause (shm/pause.c). Two clients each try one update, in either of two lanes, and two others each check
 * one slice. A pause may run out at any moment, which stands for a checker that is stopped or dead.
 *
 * Checked: a checker whose pause held has seen no update under way and none made; nobody deadlocks.
 *
 * Left out: weak memory, sleeping, renewal, and deaths inside an update. */

/* Flaws, each of which the checks have to catch. */
hidden byte PAUSE_READ_BEFORE_LANE, NO_WAIT_FOR_LANES, NO_LOOK_AT_PAUSE_AFTERWARDS;

#define CLIENTS 4
#define FUTEXES 1
#include "sync.pml"

#define LANES 2

bool lane_held[LANES];
byte pause; /* 0, or the checker whose time is in the root */
byte stores; /* odd while an update is half made, for each lane in its own four bits */

inline obey(admitted) {
    seen = pause;
    if
    :: !seen -> admitted = true
    :: seen -> admitted = false
    :: seen -> d_step { admitted = (pause == seen); pause = (admitted -> 0 : pause) }
    fi;
    seen = 0
}

proctype updater() {
    byte lane, seen;
    bool admitted;
    select(lane : 0 .. 1);
    if
    :: PAUSE_READ_BEFORE_LANE -> obey(admitted)
    :: else
    fi;
    atomic { !lane_held[lane] -> lane_held[lane] = true };
    if
    :: !PAUSE_READ_BEFORE_LANE -> obey(admitted)
    :: else
    fi;
    if
    :: admitted -> stores = stores + (1 << 4 * lane); stores = stores + (1 << 4 * lane)
    :: else
    fi;
    d_step { lane_held[lane] = false; lane = 0; admitted = false }
}

proctype checker(byte me) {
    byte lane, first, last;
    bool held;
    atomic { !pause -> pause = me };
    for (lane : 0 .. LANES - 1) {
        (NO_WAIT_FOR_LANES || !lane_held[lane])
    };
    first = stores;
    last = stores;
    d_step { held = (pause == me); pause = (held -> 0 : pause) };
    assert(!(held || NO_LOOK_AT_PAUSE_AFTERWARDS) || (first == last && !(first & 17)))
}

init {
    atomic {
        read_option(PAUSE_READ_BEFORE_LANE); read_option(NO_WAIT_FOR_LANES);
        read_option(NO_LOOK_AT_PAUSE_AFTERWARDS);
        run updater(); run updater(); run checker(1); run checker(2)
    }
}
