/* Draining a queue by gets, or by leases that are acknowledged. Filling it is not timed. */
#include <string.h>

#include "trial.h"

static const struct tstage_spec spec = {.dtype = TSTAGE_UINT8, .rank = 1, .shape = {64}};

static void fill(tstage_client *client, tstage_object *queue, uint64_t tuples)
{
    for (uint64_t i = 0; i < tuples; i++) {
        tstage_tensor *tensor;
        check(tstage_tensor_alloc(client, &spec, NULL, &tensor));
        check(tstage_queue_put(queue, &tensor, 1, TSTAGE_FOREVER));
        tstage_tensor_release(tensor);
    }
}

static void drain(tstage_object *queue, uint64_t tuples, bool leasing)
{
    for (uint64_t i = 0; i < tuples; i++) {
        tstage_tensor *tensor;
        tstage_lease *lease;
        check(leasing ? tstage_queue_lease(queue, &tensor, 1, TSTAGE_FOREVER, &lease)
                      : tstage_queue_get(queue, &tensor, 1, TSTAGE_FOREVER));
        tstage_tensor_release(tensor);
        if (leasing)
            check(tstage_lease_ack(&lease, TSTAGE_FOREVER));
    }
}

static void drain_repeatedly(const struct trial *trial, int worker)
{
    (void)worker;
    tstage_client *client = connect_client();
    tstage_object *queue;
    check(tstage_queue_open(
        client, "q",
        &TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1, .flags = TSTAGE_EPHEMERAL),
        &queue));
    bool leasing = strcmp(trial->contender, "lease") == 0;
    uint64_t warm = now_ns() + trial->duration_ns / 4, started;
    do {
        fill(client, queue, trial->parameter);
        started = now_ns();
        drain(queue, trial->parameter, leasing);
        if (started >= warm)
            record(now_ns() - started);
    } while (started < warm + trial->duration_ns);
    tstage_object_close(queue);
    tstage_close(client);
}

void measure_lease(const struct trial *trial)
{
    run_workers(trial, 1, drain_repeatedly);
    report("ns", median_step_ns(1) / (double)trial->parameter);
}
