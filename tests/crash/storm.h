/* A storm: workers of every kind hand off under a supervisor that kills and stops them. They write
 * what they did to a ledger, which is the model that the outcome is held against. */
#ifndef TESTS_STORM_H
#define TESTS_STORM_H

#include "../support/must.h"

#include <stdatomic.h>

#define MAX_TUPLES (1 << 26)

enum role {
    PRODUCER,
    CONSUMER,
    READER,
    LOCKER
};
enum channel {
    QUEUE,
    MAP,
    FEED,
    CHANNELS
};

struct worker {
    enum role role;
    enum channel channel;
    unsigned short random[3];
    tstage_client *client; /* NULL: it connects by itself */
};

enum {
    ACKNOWLEDGED = 1,
    DELIVERED = 2
};

/* In memory that all the workers share. */
struct ledger {
    _Atomic bool ending;
    _Atomic uint64_t next_id;
    _Atomic uint64_t progress[LOCKER + 1][CHANNELS];
    _Atomic uint8_t fate[MAX_TUPLES];

    /* Under the mutex, and not atomic: equal unless the holder died between the two increments. */
    volatile uint64_t counted, recounted;
    volatile bool inside;
};

extern struct ledger *ledger;

void storm_fail(const char *what) __attribute__((noreturn));
tstage_object *open_channel(tstage_client *client, enum channel channel);
/* Takes one tuple from a queue or map and enters it in the ledger. False if none came. */
bool consume(tstage_object *table, enum channel channel, int64_t timeout_ns);
/* Takes a struct worker. */
void *work(void *argument);

#endif
