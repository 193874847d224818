/* usage: storm processes KILLS SEED | storm threads ROUNDS SEED
 * Runs against $TSTAGE_SOCKET and prints its figures as JSON. With threads nothing is killed: that
 * is for ThreadSanitizer, which cannot see across processes. */
#include "storm.h"

#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define STUCK_NS INT64_C(60000000000)
#define MAX_KILLS 100000

static struct worker workers[] = {
    {.role = PRODUCER, .channel = QUEUE},
    {.role = PRODUCER, .channel = QUEUE},
    {.role = CONSUMER, .channel = QUEUE},
    {.role = CONSUMER, .channel = QUEUE},
    {.role = PRODUCER, .channel = MAP},
    {.role = PRODUCER, .channel = MAP},
    {.role = CONSUMER, .channel = MAP},
    {.role = CONSUMER, .channel = MAP},
    {.role = PRODUCER, .channel = FEED},
    {.role = READER, .channel = FEED},
    {.role = READER, .channel = FEED},
    {.role = LOCKER},
    {.role = LOCKER},
    {.role = LOCKER},
};
enum {
    WORKERS = sizeof(workers) / sizeof(workers[0])
};

struct ledger *ledger;
static tstage_client *client;
static tstage_object *tables[CHANNELS], *mutex;
static unsigned short randomness[3];

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static struct worker *reseeded(size_t i)
{
    for (int word = 0; word < 3; word++)
        workers[i].random[word] = (unsigned short)nrand48(randomness);
    return &workers[i];
}

/* Returns once workers of this one's kind have got something more done. */
static void await_progress(const struct worker *worker)
{
    _Atomic uint64_t *progress = &ledger->progress[worker->role][worker->channel];
    int64_t began = now();
    for (uint64_t before = atomic_load(progress); atomic_load(progress) == before; usleep(100)) {
        siginfo_t ended = {0};
        if (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid)
            storm_fail("a worker failed");
        if (now() - began > STUCK_NS)
            storm_fail("the workers are stuck");
    }
}

static pid_t spawn(size_t i)
{
    struct worker *worker = reseeded(i);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        work(worker);
        _exit(EXIT_SUCCESS);
    }
    return child;
}

static void expect_end(pid_t child, int expected)
{
    int status = -1;
    if (waitpid(child, &status, 0) != child || status != expected)
        storm_fail("a worker failed");
}

/* Returns when no lock of the victim's object can still be the victim's. */
static void pass_through(const struct worker *victim)
{
    uint64_t size;
    tstage_lock *lock;
    if (victim->role != LOCKER) {
        must(tstage_object_size(tables[victim->channel], STUCK_NS, &size));
        return;
    }
    must(tstage_mutex_lock(mutex, STUCK_NS, &lock));
    ledger->recounted = tstage_lock_owner_died(lock) ? ledger->counted : ledger->recounted;
    ledger->inside &= !tstage_lock_owner_died(lock);
    tstage_lock_release(lock);
}

/* Returns how many of the victims could have taken a tuple with them. */
static uint64_t run_processes(long kills, int64_t *resume_ns)
{
    pid_t pids[WORKERS];
    uint64_t consumers_killed = 0;
    for (size_t i = 0; i < WORKERS; i++)
        pids[i] = spawn(i);
    for (long round = 0; round < kills; round++) {
        size_t victim = (size_t)nrand48(randomness) % WORKERS;
        size_t sleeper = (size_t)nrand48(randomness) % ((size_t)4 * WORKERS);
        await_progress(&workers[victim]);
        if (sleeper < WORKERS)
            kill(pids[sleeper], SIGSTOP);
        int64_t killed_at = now();
        kill(pids[victim], SIGKILL);
        expect_end(pids[victim], SIGKILL);
        if (sleeper < WORKERS && sleeper != victim)
            kill(pids[sleeper], SIGCONT);
        pass_through(&workers[victim]);
        resume_ns[round] = now() - killed_at;
        consumers_killed += workers[victim].role == CONSUMER;
        pids[victim] = spawn(victim);
        if (round % 64 == 0)
            must(tstage_check(client, STUCK_NS));
    }
    atomic_store(&ledger->ending, true);
    for (size_t i = 0; i < WORKERS; i++)
        expect_end(pids[i], 0);
    return consumers_killed;
}

static void run_threads(long rounds)
{
    pthread_t threads[WORKERS];
    for (size_t i = 0; i < WORKERS; i++) {
        workers[i].client = client;
        pthread_create(&threads[i], NULL, work, reseeded(i));
    }
    for (long round = 0; round < rounds; round++) {
        await_progress(&workers[(size_t)round % WORKERS]);
        if (round % 64 == 0)
            must(tstage_check(client, STUCK_NS));
    }
    atomic_store(&ledger->ending, true);
    for (size_t i = 0; i < WORKERS; i++)
        pthread_join(threads[i], NULL);
}

static int compare_times(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

int main(int argc, char **argv)
{
    static int64_t resume_ns[MAX_KILLS];
    long rounds = argc == 4 ? strtol(argv[2], NULL, 10) : 0;
    if (rounds < 1 || rounds > MAX_KILLS)
        storm_fail("usage: storm processes KILLS SEED | storm threads ROUNDS SEED");
    randomness[1] = (unsigned short)strtol(argv[3], NULL, 10);
    ledger = mmap(NULL, sizeof(*ledger), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    must(tstage_connect(NULL, &client));
    must(tstage_mutex_open(client, "mutex", NULL, &mutex));
    for (enum channel channel = QUEUE; channel < CHANNELS; channel++)
        tables[channel] = open_channel(client, channel);

    uint64_t consumers_killed = 0;
    if (strcmp(argv[1], "threads") == 0)
        run_threads(rounds);
    else
        consumers_killed = run_processes(rounds, resume_ns);
    while (consume(tables[QUEUE], QUEUE, 0) || consume(tables[MAP], MAP, 0))
        ;
    must(tstage_object_clear(tables[MAP], STUCK_NS));
    must(tstage_check(client, STUCK_NS));

    uint64_t acknowledged = 0, undelivered = 0;
    for (uint64_t id = 0; id < atomic_load(&ledger->next_id); id++) {
        acknowledged += ledger->fate[id] & ACKNOWLEDGED;
        undelivered += ledger->fate[id] == ACKNOWLEDGED;
    }
    qsort(resume_ns, (size_t)rounds, sizeof(resume_ns[0]), compare_times);
    printf("{\"acknowledged\": %" PRIu64 ", \"undelivered\": %" PRIu64
           ", \"consumers_killed\": %" PRIu64 ", \"locks\": %" PRIu64
           ", \"resume_median_us\": %" PRId64 ", \"resume_p99_us\": %" PRId64
           ", \"resume_max_us\": %" PRId64 "}\n",
           acknowledged, undelivered, consumers_killed, ledger->counted,
           resume_ns[rounds / 2] / 1000, resume_ns[rounds * 99 / 100] / 1000,
           resume_ns[rounds - 1] / 1000);
    for (enum channel channel = QUEUE; channel < CHANNELS; channel++)
        tstage_object_close(tables[channel]);
    tstage_object_close(mutex);
    tstage_close(client);
    return EXIT_SUCCESS;
}
