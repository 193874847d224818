"""usage: loader_trial.py WORKLOAD tstage|torch SECONDS

One round of the loader benchmark. CPU time and memory are those of all its processes, the broker
included. Memory is sampled after the timed part, because sampling slows everything down.
"""

import contextlib
import gc
import itertools
import json
import os
import sys
import threading
import time
from pathlib import Path

import loader_workloads
import psutil
import torch

# Torch's rounds are not charged for the memory that importing tstage takes.
if "tstage" in sys.argv:
    import tstage.torch

WORKER = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
WARM_UP = 8
MIB = 1 << 20


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds():
    return sum(sum(process.cpu_times()[:2]) for process in family())


def shared_bytes(processes):
    """The pages of the shared-memory files that they have open, as both loaders keep theirs.

    Workers come before trainers, or a batch that was dropped could count beside its successor.
    """
    sizes = {}
    for process in reversed(processes):
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith(("/dev/shm/", "/memfd:")):
                    file = descriptor.stat()
                    sizes[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return sum(sizes.values())


def peak_memory(work):
    """PSS, and PSS with the shared memory that nobody maps, as a batch in torch's queue is."""
    processes = family()
    thread = threading.Thread(target=work)
    thread.start()
    peak_pss = peak_memory = 0
    while thread.is_alive() or not peak_pss:
        pss = private = 0
        for process in processes:
            with open(f"/proc/{process.pid}/smaps_rollup") as file:
                info = {line.split(":")[0]: line.split()[1] for line in file}
            pss += int(info["Pss"]) << 10
            private += (int(info["Pss"]) - int(info["Pss_Shmem"])) << 10
        peak_pss = max(peak_pss, pss)
        peak_memory = max(peak_memory, private + shared_bytes(processes))
    return {"peak_pss_mib": peak_pss / MIB, "peak_memory_mib": peak_memory / MIB}


def consume(batch):
    """Reads a byte of every page of a batch of images."""
    if isinstance(batch, list) and batch[0].dtype is torch.uint8:
        batch[0].view(-1)[::4096].sum()
    return batch


def one_trainer(workload, loader, seconds):
    arguments = getattr(loader_workloads, workload)() | WORKER
    gc.collect()  # One that fell due just after the fork would copy some 35 MiB, for either loader.
    started = time.perf_counter()
    if loader == "tstage":
        os.environ["TSTAGE_SOCKET"] = tstage.Broker().socket
        batches = map(consume, tstage.torch.DataLoader(**arguments))
    else:
        batches = map(consume, torch.utils.data.DataLoader(**arguments))
    next(batches)
    first_batch = time.perf_counter() - started
    for _ in range(WARM_UP):
        next(batches)

    cpu, started = cpu_seconds(), time.perf_counter()
    for count, _ in enumerate(batches, 1):  # noqa: B007
        elapsed = time.perf_counter() - started
        if elapsed >= seconds:
            break
    cpu = cpu_seconds() - cpu
    del _

    def train_slowly():
        """Slowly enough for either loader to fill its queue at every step."""
        for _ in itertools.islice(batches, 4):
            time.sleep(0.05 + 3 * elapsed / count)

    return {
        "batches_per_s": count / elapsed,
        "cpu_ms": 1000 * cpu / count,
        "first_batch_ms": 1000 * first_batch,
        **peak_memory(train_slowly),
    }


def main():
    workload, loader, seconds = sys.argv[1], sys.argv[2], float(sys.argv[3])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps(one_trainer(workload, loader, seconds)))


if __name__ == "__main__":
    main()
