/* What a new process pays before it can exchange anything. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rte_eal.h>

#include "channel.h"

#define TENSOR_MIB 16

/* Records how long `start` takes in a process that has done nothing else, for one or more. */
static void time_new_processes(const struct trial *trial, void (*start)(void), void (*end)(void))
{
    uint64_t deadline = now_ns() + trial->duration_ns;
    do {
        pid_t child = fork();
        if (child < 0)
            die("fork: %s", strerror(errno));
        if (child == 0) {
            cpu_meter_start();
            uint64_t before = now_ns();
            start();
            record(now_ns() - before);
            cpu_meter_stop();
            end();
            _exit(0);
        }
        int status;
        if (waitpid(child, &status, 0) != child || status != 0)
            die("a new process failed to start %s", trial->contender);
    } while (now_ns() < deadline);
}

static void connect_and_hand_off(void)
{
    queue_channel.open(0, LINE_BYTES);
    queue_channel.send(0, 1);
    queue_channel.receive(1);
}

/* Keeps `mib` of tensors staged while it echoes what newcomers send. */
static void serve(uint64_t mib)
{
    struct tstage_spec spec = {.dtype = TSTAGE_UINT8, .rank = 1, .shape = {TENSOR_MIB << 20}};
    tstage_client *client = connect_client();
    tstage_object *ballast;
    check(tstage_queue_open(
        client, "ballast",
        &TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1, .flags = TSTAGE_EPHEMERAL),
        &ballast));
    for (uint64_t staged = 0; staged < mib; staged += TENSOR_MIB) {
        tstage_tensor *tensor;
        check(tstage_tensor_alloc(client, &spec, NULL, &tensor));
        check(tstage_queue_put(ballast, &tensor, 1, TSTAGE_FOREVER));
        tstage_tensor_release(tensor);
    }
    queue_channel.open(1, LINE_BYTES);
    rendezvous();
    for (uint64_t value; (value = queue_channel.receive(0)) != STOP;)
        queue_channel.send(1, value);
    rendezvous();
    queue_channel.close();
    tstage_object_close(ballast);
    tstage_close(client);
}

static void join_container(const struct trial *trial, int worker)
{
    if (worker == 1) {
        serve(trial->parameter);
        return;
    }
    rendezvous();
    time_new_processes(trial, connect_and_hand_off, queue_channel.close);
    queue_channel.open(0, LINE_BYTES);
    queue_channel.send(0, STOP);
    rendezvous();
    queue_channel.close();
}

/* The least that the EAL can be asked to do: no devices, hugepages, files or telemetry. */
static void start_eal(void)
{
    char cores[32];
    snprintf(cores, sizeof(cores), "0@%d", sched_getcpu());
    char *arguments[] = {"trial",       "--lcores",       cores,         "--no-pci", "--no-huge",
                         "--no-shconf", "--no-telemetry", "--log-level", "error"};
    if (rte_eal_init(sizeof(arguments) / sizeof(*arguments), arguments) < 0)
        die("rte_eal_init failed");
}

static void stop_eal(void)
{
    rte_eal_cleanup();
}

static void start_eals(const struct trial *trial, int worker)
{
    (void)worker;
    time_new_processes(trial, start_eal, stop_eal);
}

void measure_connect(const struct trial *trial)
{
    if (strcmp(trial->contender, "rte_eal_init") == 0)
        run_workers(trial, 1, start_eals);
    else
        run_workers(trial, 2, join_container);
    report_latency(1, 1);
}
