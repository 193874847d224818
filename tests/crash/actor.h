/* What the files of the actor share. Each runs the commands for some kinds of object. */
#ifndef TESTS_ACTOR_H
#define TESTS_ACTOR_H

#include "../support/must.h"

#include <shm/cache.h>

#include <string.h>

#define WAIT_NS INT64_C(30000000000)
#define BRIEF_WAIT_NS 1000000

/* The command at hand. The tensors are those that were last put or got. */
struct step {
    const char *word;
    int64_t number;
    int32_t indices[2];
    size_t count;
    tstage_tensor *tensors[2];
};

extern struct step step;
extern const struct tstage_spec components[2];
extern tstage_client *client;
extern tstage_object *queue;
extern size_t width; /* the components of the queue and the map */

static inline bool is(const char *word)
{
    return strcmp(step.word, word) == 0;
}

/* New tensors that are filled with the step's number. */
tstage_tensor **values(void);
/* The number that fills the step's tensors. It ends the actor unless there is only one. */
int64_t stamp(void);
void release_tensors(void);

int cache_command(void);
int snapshot_command(void);
int lease_command(void);
int watch_command(void);

#endif
