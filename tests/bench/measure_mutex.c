/* Locking and unlocking a mutex that nobody else wants. */
#include <pthread.h>
#include <string.h>

#include "trial.h"

#define LOCKS_PER_STEP 256 /* one is shorter than reading the clock */

static tstage_object *mutex;
static pthread_mutex_t *robust_mutex;

static void tstage_step(void)
{
    for (int i = 0; i < LOCKS_PER_STEP; i++) {
        tstage_lock *lock;
        check(tstage_mutex_lock(mutex, TSTAGE_FOREVER, &lock));
        check(tstage_lock_consume(&lock));
    }
}

static void pthread_step(void)
{
    for (int i = 0; i < LOCKS_PER_STEP; i++) {
        if (pthread_mutex_lock(robust_mutex) != 0 || pthread_mutex_unlock(robust_mutex) != 0)
            die("the pthread mutex failed");
    }
}

static void lock_repeatedly(const struct trial *trial, int worker)
{
    (void)worker;
    if (strcmp(trial->contender, "pthread") == 0) {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        robust_mutex = shared_memory(sizeof(pthread_mutex_t));
        pthread_mutex_init(robust_mutex, &attributes);
        time_steps(trial, pthread_step);
        return;
    }
    tstage_client *client = connect_client();
    check(tstage_mutex_open(client, "m", &TSTAGE_OBJECT_OPTS(.flags = TSTAGE_EPHEMERAL), &mutex));
    time_steps(trial, tstage_step);
    tstage_object_close(mutex);
    tstage_close(client);
}

void measure_mutex(const struct trial *trial)
{
    run_workers(trial, 1, lock_repeatedly);
    report_latency(LOCKS_PER_STEP, 1);
}
