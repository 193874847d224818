#include "lease.h"
#include "driver.h"

#include <stdlib.h>

tstage_lease *lease_obtain(tstage_object *queue)
{
    client_lock(queue->client);
    tstage_lease *lease = queue->spare_leases;
    if (USUALLY(lease))
        queue->spare_leases = lease->next_spare;
    client_unlock(queue->client);
    if (RARELY(!lease) && !(lease = malloc(sizeof(*lease))))
        return NULL;
    lease->queue = queue;
    lease->generation = process_generation;
    return lease;
}

void lease_give_up(tstage_lease *lease)
{
    tstage_object *queue = lease->queue;
    client_lock(queue->client);
    lease->next_spare = queue->spare_leases;
    queue->spare_leases = lease;
    client_unlock(queue->client);
    object_leave(queue);
}

uint32_t tstage_lease_attempt(const tstage_lease *lease)
{
    return lease->shared.attempt;
}

HOT_PATH int tstage_lease_ack(tstage_lease **lease, int64_t timeout_ns)
{
    if (!lease || !*lease || (*lease)->generation != process_generation)
        return fail(TSTAGE_FAILED_PRECONDITION,
                    "this lease has ended already, or belongs to the parent process");
    tstage_object *queue = (*lease)->queue;
    struct call call;
    call_init(&call, queue->client, queue, timeout_ns);
    call.outlasts_close = true;
    int status = CALL_RUN(&call, shm_lease_ack(&call.op, &queue->handle, &(*lease)->shared));
    if (status == TSTAGE_OK) {
        lease_give_up(*lease);
        *lease = NULL;
    }
    return status;
}

void tstage_lease_release(tstage_lease *lease)
{
    if (!lease || lease->generation != process_generation)
        return;
    shm_lease_release(&lease->queue->handle, &lease->shared);
    lease_give_up(lease);
}
