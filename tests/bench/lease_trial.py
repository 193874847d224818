"""usage: lease_trial.py TUPLES MILLISECONDS WAY. One round of bench_lease.py, as a JSON object."""

import json
import statistics
import sys
import time

import tstage


def by_get(queue: tstage.Queue, tuples: int) -> None:
    for _ in range(tuples):
        (_,) = queue.get()


def by_lease(queue: tstage.Queue, tuples: int) -> None:
    for _ in range(tuples):
        job = queue.lease()
        (_,) = job.values
        job.ack()


def by_with(queue: tstage.Queue, tuples: int) -> None:
    for _ in range(tuples):
        with queue.lease() as job:
            (_,) = job.values


def main() -> None:
    tuples, duration = int(sys.argv[1]), int(sys.argv[2]) * 1_000_000
    drain = {"get": by_get, "lease": by_lease, "with": by_with}[sys.argv[3]]
    with tstage.connect() as client:
        queue = client.queue("jobs", ["uint8"], ephemeral=True)
        times, end = [], time.perf_counter_ns() + duration
        while not times or time.perf_counter_ns() < end:
            for _ in range(tuples):
                queue.put([client.empty(64, "uint8")])
            started = time.perf_counter_ns()
            drain(queue, tuples)
            times.append(time.perf_counter_ns() - started)
    print(json.dumps({"ns": statistics.median(times) / tuples}))


if __name__ == "__main__":
    main()
