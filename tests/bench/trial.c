#include "trial.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_STEPS (1 << 24)

struct results {
    pthread_barrier_t barrier;
    _Atomic uint64_t cpu_ns;
    size_t step_count;
    uint64_t steps[MAX_STEPS];
};

static struct results *shared;
static char container[32];
static uint64_t cpu_at_start;
static bool reported;

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("trial: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(EXIT_FAILURE);
}

void *shared_memory(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        die("mmap: %s", strerror(errno));
    return memory;
}

/* Confines the caller to `count` of the CPUs that it may use, starting with the `first`. */
static void pin(int first, int count)
{
    cpu_set_t allowed, chosen;
    CPU_ZERO(&chosen);
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        die("sched_getaffinity: %s", strerror(errno));
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE && CPU_COUNT(&chosen) < count; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && seen++ >= first)
            CPU_SET(cpu, &chosen);
    }
    if (CPU_COUNT(&chosen) < count)
        die("this benchmark needs two CPUs");
    if (sched_setaffinity(0, sizeof(chosen), &chosen) != 0)
        die("sched_setaffinity: %s", strerror(errno));
}

static void *stay_idle(void *unused)
{
    for (;;)
        pause();
    return unused;
}

static void fork_workers(const struct trial *trial, int count, bool pinned,
                         void (*work)(const struct trial *, int))
{
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, (unsigned)count);

    pid_t parent = getpid();
    for (int worker = 0; worker < count; worker++) {
        pid_t child = fork();
        if (child < 0)
            die("fork: %s", strerror(errno));
        if (child > 0)
            continue;
        /* A worker whose peer has failed would otherwise poll for ever. */
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
            _exit(EXIT_FAILURE);
        if (pinned)
            pin(count <= 2 ? worker : 0, count <= 2 ? 1 : 2);
        /* Page faults in record() would otherwise fall into the measurement. */
        if (worker == 0)
            madvise(shared, 16 << 20, MADV_POPULATE_WRITE);
        /* Trainers have threads, and the C library takes short cuts in a process that has one. */
        if (pthread_create(&(pthread_t){0}, NULL, stay_idle, NULL) != 0)
            die("cannot start a thread");
        work(trial, worker);
        exit(EXIT_SUCCESS);
    }
    for (int status; wait(&status) > 0;) {
        if (status != 0)
            die("a worker for %s failed with wait status %#x", trial->contender, status);
    }
}

void run_workers(const struct trial *trial, int count, void (*work)(const struct trial *, int))
{
    fork_workers(trial, count, true, work);
}

void run_workers_unpinned(const struct trial *trial, int count,
                          void (*work)(const struct trial *, int))
{
    fork_workers(trial, count, false, work);
}

void rendezvous(void)
{
    pthread_barrier_wait(&shared->barrier);
}

tstage_client *connect_client(void)
{
    tstage_client *client;
    check(tstage_connect(&TSTAGE_CONNECT_OPTS(.container = container), &client));
    return client;
}

uint64_t read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

uint64_t now_ns(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

void cpu_meter_start(void)
{
    cpu_at_start = read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

void cpu_meter_stop(void)
{
    shared->cpu_ns += read_clock(CLOCK_PROCESS_CPUTIME_ID) - cpu_at_start;
}

double cpu_ns(void)
{
    return (double)shared->cpu_ns;
}

void record(uint64_t ns)
{
    if (shared->step_count == MAX_STEPS)
        die("more than %d steps; choose a shorter duration", MAX_STEPS);
    shared->steps[shared->step_count++] = ns;
}

void time_steps(const struct trial *trial, void (*step)(void))
{
    uint64_t end = now_ns() + trial->duration_ns / 4;
    do
        step();
    while (now_ns() < end);

    cpu_meter_start();
    uint64_t previous = now_ns();
    end = previous + trial->duration_ns;
    do {
        step();
        uint64_t now = now_ns();
        record(now - previous);
        previous = now;
    } while (previous < end);
    cpu_meter_stop();
}

void report(const char *figure, double value)
{
    printf("%s\"%s\": %.6g", reported ? ", " : "{", figure, value);
    reported = true;
}

static int compare(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static double percentile(uint64_t *values, size_t count, size_t percent)
{
    qsort(values, count, sizeof(*values), compare);
    size_t rank = count * percent / 100;
    return (double)values[rank];
}

double median_step_ns(size_t group)
{
    size_t count = shared->step_count;
    if (count == 0)
        die("nothing was measured");
    if (group > count)
        group = count;
    size_t groups = count / group;
    uint64_t *sums = shared_memory(groups * sizeof(*sums));
    for (size_t step = 0; step < groups * group; step++)
        sums[step / group] += shared->steps[step];
    return percentile(sums, groups, 50) / (double)group;
}

void report_latency(unsigned operations, size_t group)
{
    size_t count = shared->step_count;
    report("ns", median_step_ns(group) / operations);
    report("p99_ns", percentile(shared->steps, count, 99) / operations);
    report("cpu_ns", cpu_ns() / (double)count / operations);
}

static uint64_t parse_number(const char *text)
{
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    if (*end != '\0' || number == 0)
        die("'%s' is not a positive number", text);
    return number;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*measure)(const struct trial *);
    } measurements[] = {
        {"handoff", measure_handoff}, {"wake", measure_wake},   {"stream", measure_stream},
        {"connect", measure_connect}, {"mutex", measure_mutex}, {"write", measure_write},
        {"feed", measure_feed},       {"lease", measure_lease}, {"sleepers", measure_sleepers},
        {"scaling", measure_scaling},
    };
    if (argc != 5)
        die("usage: trial MEASUREMENT CONTENDER MILLISECONDS PARAMETER");
    struct trial trial = {argv[2], parse_number(argv[3]) * 1000000, parse_number(argv[4])};
    shared = shared_memory(sizeof(*shared));
    snprintf(container, sizeof(container), "trial-%d", (int)getpid());

    for (size_t i = 0; i < sizeof(measurements) / sizeof(*measurements); i++) {
        if (strcmp(measurements[i].name, argv[1]) == 0) {
            measurements[i].measure(&trial);
            puts("}");
            return EXIT_SUCCESS;
        }
    }
    die("there is no measurement named '%s'", argv[1]);
}
