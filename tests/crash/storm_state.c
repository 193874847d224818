/* The storm's leases, snapshots and wait sets. */
#include "storm.h"

#include <poll.h>

static void enter_lease(const struct worker *worker, uint64_t id, uint32_t attempt)
{
    uint32_t earlier = atomic_exchange(&ledger->holder[worker->channel][id], worker->life);
    if (earlier && !atomic_load(&ledger->killed[earlier]))
        storm_fail("a job was out twice at once");
    if (atomic_load(&ledger->fate[worker->channel][id]) & LEASE_ENDED)
        storm_fail("a job came back after its acknowledgement");
    if (atomic_exchange(&ledger->attempt[worker->channel][id], (uint16_t)attempt) >= attempt)
        storm_fail("a job's attempt went uncounted");
    atomic_fetch_add(&ledger->jobs_inherited, earlier != 0);
}

/* A job counts as delivered only when its work is over, so one that dies with its worker shows. */
static bool lease_and_work(struct worker *worker, int64_t timeout_ns)
{
    tstage_tensor *tuple[2] = {0};
    tstage_lease *lease;
    if (!came(tstage_queue_lease(worker->object, tuple, width_of(worker->channel), timeout_ns,
                                 &lease)))
        return false;
    uint64_t id = read_stamp(worker->channel, tuple);
    enter_lease(worker, id, tstage_lease_attempt(lease));
    if (below(worker, 64) == 0)
        usleep(100);
    if (atomic_exchange(&ledger->holder[worker->channel][id], 0) != worker->life)
        storm_fail("a job was taken from its living holder");
    if (below(worker, 8) == 0) {
        tstage_lease_release(lease);
    } else {
        atomic_fetch_or(&ledger->fate[worker->channel][id], DELIVERED);
        must(tstage_lease_ack(&lease, TSTAGE_FOREVER));
        atomic_fetch_or(&ledger->fate[worker->channel][id], LEASE_ENDED);
    }
    if (read_stamp(worker->channel, tuple) != id)
        storm_fail("a job's buffer was reused under its reader");
    release(tuple);
    return true;
}

bool do_job(struct worker *worker)
{
    return lease_and_work(worker, WAIT_NS);
}

/* A version is its stamp plus 1. Of two publishers, the one that is overtaken is refused. */
bool publish(struct worker *worker)
{
    tstage_tensor *tuple[2];
    int64_t version = (int64_t)make_tuple(worker, SNAPSHOT, tuple) + 1;
    int status = tstage_snapshot_publish(worker->object, &version, tuple, 2, WAIT_NS);
    bool published = status != TSTAGE_INVALID_ARGUMENT && came(status);
    if (published)
        atomic_store(&ledger->published, version);
    release(tuple);
    if (below(worker, 32) == 0)
        usleep(100);
    return published;
}

/* It keeps each version until it has the next. */
static bool read_newer(struct worker *worker, tstage_object *snapshot, int64_t timeout_ns)
{
    tstage_tensor *tuple[2];
    int64_t version, published = atomic_load(&ledger->published);
    if (!came(tstage_snapshot_latest(snapshot, (int64_t)worker->next, &version, tuple, 2,
                                     timeout_ns)))
        return false;
    if (read_stamp(SNAPSHOT, tuple) + 1 != (uint64_t)version)
        storm_fail("a version came under another's number");
    if (version < published || (uint64_t)version <= worker->next)
        storm_fail("a snapshot went back");
    if (worker->held[0] && read_stamp(SNAPSHOT, worker->held) + 1 != worker->next)
        storm_fail("a version was reused under its reader");
    release(worker->held);
    worker->held[0] = tuple[0];
    worker->held[1] = tuple[1];
    worker->next = (uint64_t)version;
    return true;
}

bool read_latest(struct worker *worker)
{
    return read_newer(worker, worker->object, WAIT_NS);
}

/* Every other life sleeps on the descriptor. Neither sleep has a timeout: the supervisor ends the
 * last one with a publish. */
bool watch_jobs_and_snapshot(struct worker *worker)
{
    if (!worker->wait_set) {
        worker->snapshot = open_channel(worker->client, SNAPSHOT);
        must(tstage_wait_set_create(&worker->wait_set));
        must(tstage_wait_set_add(worker->wait_set, worker->channel,
                                 &TSTAGE_WATCH_OPTS(.object = worker->object)));
        must(tstage_wait_set_add(worker->wait_set, SNAPSHOT,
                                 &TSTAGE_WATCH_OPTS(.object = worker->snapshot)));
    }
    bool polls = worker->life % 2;
    if (polls) {
        struct pollfd descriptor = {.events = POLLIN};
        must(tstage_wait_set_fd(worker->wait_set, &descriptor.fd));
        poll(&descriptor, 1, -1);
    }
    uint64_t tags[2];
    size_t count;
    bool done = false;
    must(tstage_wait_set_wait(worker->wait_set, tags, 2, &count, polls ? 0 : TSTAGE_FOREVER));
    for (size_t i = 0; i < count; i++)
        done |= tags[i] == worker->channel ? lease_and_work(worker, 0)
                                           : read_newer(worker, worker->snapshot, 0);
    return done;
}
