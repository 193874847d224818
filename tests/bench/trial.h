/* What every C measurement shares. One run of the `trial` program is one round for one contender:
 * it prints its figures as a JSON object, and harness.py interleaves the rounds. */
#ifndef TSTAGE_BENCH_TRIAL_H
#define TSTAGE_BENCH_TRIAL_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include <tstage.h>

struct trial {
    const char *contender;
    uint64_t duration_ns; /* of the measurement; a quarter as much goes before it, to warm up */
    uint64_t parameter;   /* a size or a count; each bench_*.py says which */
};

void measure_handoff(const struct trial *trial);
void measure_wake(const struct trial *trial);
void measure_stream(const struct trial *trial);
void measure_connect(const struct trial *trial);
void measure_lease(const struct trial *trial);
void measure_mutex(const struct trial *trial);
void measure_write(const struct trial *trial);
void measure_feed(const struct trial *trial);
void measure_sleepers(const struct trial *trial);
void measure_scaling(const struct trial *trial);

/* ---- Failures end the trial ---- */

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

static inline void check(int status)
{
    if (status != TSTAGE_OK)
        die("%s", tstage_last_error());
}

/* ---- Processes ---- */

/* Zeroed memory that later children share. It lasts as long as the trial. */
void *shared_memory(size_t bytes);

/* Runs work(trial, 0 to count - 1) in child processes and waits for all. One or two workers get a
 * CPU each; more share those two CPUs as the scheduler sees fit. */
void run_workers(const struct trial *trial, int count, void (*work)(const struct trial *, int));
/* The same, on all the CPUs that the trial may use. */
void run_workers_unpinned(const struct trial *trial, int count,
                          void (*work)(const struct trial *, int));

/* Waits until every worker has got here. */
void rendezvous(void);

/* A client in a container that belongs to this trial alone. */
tstage_client *connect_client(void);

/* ---- Figures ---- */

uint64_t read_clock(clockid_t clock);
uint64_t now_ns(void);

/* The CPU time of each worker between these two calls adds up to cpu_ns(). */
void cpu_meter_start(void);
void cpu_meter_stop(void);
double cpu_ns(void);

/* Keeps the duration of one step. One process at a time may call it. */
void record(uint64_t ns);

/* Warms up, then records calls of `step` and meters their CPU time. */
void time_steps(const struct trial *trial, void (*step)(void));

/* The median over the means of `group` consecutive steps. Grouping is for steps that last only a
 * few ticks of the clock. */
double median_step_ns(size_t group);

void report(const char *figure, double value);

/* Reports "ns", "p99_ns" and "cpu_ns" for one operation, where each step had `operations`. */
void report_latency(unsigned operations, size_t group);

#endif
