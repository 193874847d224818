"""usage: loader_recording_trial.py SECONDS

Batches a second of tokens, from a loader that can replace workers and resume and from one that
cannot.
"""

import gc
import json
import os
import statistics
import sys
import time

import loader_workloads
import torch

import tstage.torch

TURN_S = 0.02
TURNS_OF_A_WORKER = 25
WARM_UP = 8


def rate_of(batches):
    for _ in range(WARM_UP):
        next(batches)
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < TURN_S:
        next(batches)
        count += 1
    return count / elapsed


def main():
    torch.set_num_threads(1)
    os.environ["TSTAGE_SOCKET"] = tstage.Broker().socket
    arguments = loader_workloads.tokens() | {"num_workers": 1, "multiprocessing_context": "fork"}
    loaders = {
        "plain": tstage.torch.DataLoader(**arguments),
        "resumable": tstage.torch.StatefulDataLoader(**arguments, max_restarts=1),
    }
    gc.collect()
    rates = {name: [] for name in loaders}
    deadline = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < deadline:
        iterators = {name: iter(loader) for name, loader in loaders.items()}
        for _ in range(TURNS_OF_A_WORKER):
            for name, batches in iterators.items():
                rates[name].append(rate_of(batches))
    print(json.dumps({name: statistics.median(turns) for name, turns in rates.items()}))


if __name__ == "__main__":
    main()
