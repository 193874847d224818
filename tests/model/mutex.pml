/* The users' mutex (shm/mutex.c) with its list of waits (waits.c). Three clients each lock it once.
 * The first, who stands for any, may be killed before any step, give up a wait or be passed over.
 *
 * Checked: there is one holder at a time; owner_died is set exactly after a holder's death; nobody
 * overtakes a waiter that has not been passed over; nobody is left asleep, even until a timer.
 *
 * Left out: weak memory, transfer and adoption, destruction, the broker's own death, and the clock.
 * Patience may run out at any moment. An entry of the list is read in one step, and the count of
 * turns is replaced by whether the state has changed since it was read. */

/* Flaws, each of which the checks have to catch. */
hidden byte NO_YIELDING, NO_FLAG_FOR_THE_REST, SILENT_WITHDRAWAL, NO_WAKE_AFTER_DEATH;

#define CLIENTS 3
#define READABLE 1
#define FUTEXES 1
#include "sync.pml"

#define mask(client) (1 << (client))

/* The state word. */
byte owner;
bool contended, died;
byte unchanged_for; /* the clients whose compare-and-swap would succeed */

byte tickets;
byte ticket_of[CLIENTS + 1]; /* the list of waits; 0 for none */
bool passed_over[CLIENTS + 1];

/* What the checks know and the code does not. */
mtype = { RUNNING, DONE, KILLED };
mtype life[CLIENTS + 1] = RUNNING;
byte in_line, ahead_of[CLIENTS + 1];
bool holder_was_killed, upset; /* `upset`: the one death, timeout or passing over has happened */

inline leave_line(client) {
    ticket_of[client] = 0;
    passed_over[client] = false;
    in_line = in_line & ~mask(client);
    ahead_of[client] = 0;
    unchanged_for = unchanged_for & ~mask(client)
}

inline take() {
    assert(!owner && died == holder_was_killed && !(ahead_of[me] & in_line));
    owner = me;
    contended = false;
    died = false;
    holder_was_killed = false;
    unchanged_for = 0;
    in_line = in_line & ~mask(me)
}

/* first_in_line(): `first` becomes the other waiter with the lowest ticket, or 0. */
#define other(n) ((me - 1 + n) % CLIENTS + 1)
inline look_at(n, any) {
    d_step {
        if
        :: ticket_of[other(n)] && (any || !passed_over[other(n)]) &&
           (!first || ticket_of[other(n)] < first_ticket) ->
           first = other(n); first_ticket = ticket_of[first]
        :: else
        fi
    }
}

#define forget_first first = 0; first_ticket = 0

proctype client(byte me) {
    byte ticket, first, first_ticket;
    {
        if
        :: atomic { !owner && !contended && !died -> ahead_of[me] = in_line; take(); goto held }
        :: d_step {
               owner || contended || died -> ahead_of[me] = in_line; tickets++; ticket = tickets
           }
        fi;
        d_step { ticket_of[me] = ticket; ticket = 0 };
attempt:
        passed_over[me] = false;
look:
        observe(READABLE);
        atomic {
            unchanged_for = (contended -> unchanged_for : 0);
            contended = true;
            in_line = in_line | mask(me);
            if
            :: owner -> goto wait
            :: else -> unchanged_for = unchanged_for | mask(me)
            fi
        };
        do
        :: look_at(1, false);
           look_at(2, false);
           if
           :: atomic { first && first_ticket < ticket_of[me] -> forget_first; goto wait }
           :: d_step {
                  first == 1 && first_ticket < ticket_of[me] && !upset ->
                  upset = true;
                  passed_over[first] = true;
                  for (each : 1 .. CLIENTS) { ahead_of[each] = ahead_of[each] & ~mask(first) };
                  forget_first
              }
           :: atomic {
                  !first || first_ticket > ticket_of[me] || NO_YIELDING -> forget_first; break
              }
           fi
        od;
        if
        :: d_step { unchanged_for & mask(me) -> take(); watching[me] = 0 }
        :: atomic { !(unchanged_for & mask(me)) -> goto look }
        fi;
        look_at(1, true);
        look_at(2, true);
        d_step { contended = contended || first && !NO_FLAG_FOR_THE_REST; forget_first };
        d_step { leave_line(me) };
held:
        if
        :: d_step { contended -> assert(owner == me); owner = 0 }; notify(READABLE)
        :: d_step { !contended -> assert(owner == me); owner = 0 }
        fi;
        goto done;
wait:
        if
        :: d_step { unchanged_for = unchanged_for & ~mask(me) };
           flag_and_sleep(READABLE);
           goto attempt
        :: d_step { me == 1 && !upset -> upset = true; watching[me] = 0; leave_line(me) };
           if
           :: SILENT_WITHDRAWAL
           :: else -> notify(READABLE)
           fi
        fi;
done:
        life[me] = DONE;
end:    false
    } unless { d_step { life[me] == KILLED -> ticket = 0; forget_first } }
}

#define is_still(c) (life[c] != RUNNING || asleep_on[c])

/* After a death it acts as the broker: shm_waits_forget(), then shm_recover_object(). */
init {
    atomic {
        read_option(NO_YIELDING); read_option(NO_FLAG_FOR_THE_REST);
        read_option(SILENT_WITHDRAWAL); read_option(NO_WAKE_AFTER_DEATH);
        run client(1); run client(2); run client(3)
    }
end:
    do
    :: d_step {
           life[1] == RUNNING && !upset ->
           upset = true;
           life[1] = KILLED;
           asleep_on[1] = 0;
           watching[1] = 0;
           holder_was_killed = (owner == 1)
       };
       d_step { leave_line(1) };
       if
       :: owner == 1 ->
          d_step { died = true; contended = true };
          owner = 0
       :: else
       fi;
       if
       :: NO_WAKE_AFTER_DEATH
       :: else -> force(READABLE)
       fi
    :: d_step {
           is_still(1) && is_still(2) && is_still(3) ->
           assert(!owner && !asleep_on[1] && !asleep_on[2] && !asleep_on[3])
       }
    od
}
