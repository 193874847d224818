/* The actor's commands for a snapshot, for leases on its queue, and for a wait set on that. */
#include "actor.h"

#include <inttypes.h>
#include <poll.h>

static tstage_object *snapshot;

static int show_versions(void)
{
    int64_t versions[TSTAGE_MAX_VERSIONS];
    size_t count;
    must(tstage_snapshot_versions(snapshot, WAIT_NS, versions, &count));
    for (size_t i = 0; i < count; i++) {
        must(tstage_snapshot_get(snapshot, versions[i], step.tensors, 2, WAIT_NS));
        dprintf(STDOUT_FILENO, "shown %" PRId64 " %" PRId64 "\n", versions[i], stamp());
        release_tensors();
    }
    return TSTAGE_OK;
}

int snapshot_command(void)
{
    if (!snapshot)
        must(tstage_snapshot_open(
            client, "snapshot",
            &TSTAGE_OBJECT_OPTS(.components = components, .component_count = 2, .capacity = 2),
            &snapshot));
    if (is("snapshot-publish"))
        return tstage_snapshot_publish(snapshot, NULL, values(), 2, WAIT_NS);
    if (is("snapshot-latest"))
        return tstage_snapshot_latest(snapshot, step.number, NULL, step.tensors, 2, TSTAGE_FOREVER);
    if (is("snapshot-rewind"))
        return tstage_snapshot_rewind(snapshot, step.number, WAIT_NS);
    return is("snapshot-show") ? show_versions() : TSTAGE_INVALID_ARGUMENT;
}

/* The leases come back with the actor's death. */
static int show_attempts(void)
{
    tstage_lease *lease;
    int status;
    while ((status = tstage_queue_lease(queue, step.tensors, width, 0, &lease)) == TSTAGE_OK)
        dprintf(STDOUT_FILENO, "shown %" PRId64 " %" PRIu32 "\n", stamp(),
                tstage_lease_attempt(lease));
    return status == TSTAGE_TIMEOUT || status == TSTAGE_END_OF_SEQUENCE ? TSTAGE_OK : status;
}

/* An acknowledgement or a release is for the last lease that was taken. */
int lease_command(void)
{
    static tstage_lease *lease;
    if (is("lease"))
        return tstage_queue_lease(queue, step.tensors, width, WAIT_NS, &lease);
    if (is("lease-ack"))
        return tstage_lease_ack(&lease, WAIT_NS);
    if (is("lease-release")) {
        tstage_lease_release(lease);
        return TSTAGE_OK;
    }
    return is("lease-show") ? show_attempts() : TSTAGE_INVALID_ARGUMENT;
}

/* The waits have no timeout, at which they would look again and so hide a lost wake. */
int watch_command(void)
{
    tstage_wait_set *set;
    uint64_t tag;
    size_t ready = 0;
    must(tstage_wait_set_create(&set));
    must(tstage_wait_set_add(set, 0, &TSTAGE_WATCH_OPTS(.object = queue)));
    if (is("watch") || is("watch-briefly"))
        return tstage_wait_set_wait(set, &tag, 1, &ready,
                                    is("watch") ? TSTAGE_FOREVER : BRIEF_WAIT_NS);
    if (!is("watch-descriptor"))
        return TSTAGE_INVALID_ARGUMENT;
    struct pollfd descriptor = {.events = POLLIN};
    must(tstage_wait_set_fd(set, &descriptor.fd));
    while (!ready && poll(&descriptor, 1, -1) == 1)
        must(tstage_wait_set_wait(set, &tag, 1, &ready, 0));
    return ready ? TSTAGE_OK : TSTAGE_FAILED_PRECONDITION;
}
