"""usage: loader_trial.py WORKLOAD tstage|torch SECONDS

One round of the loader benchmark. CPU time and memory are those of all its processes, the broker
included. Memory is sampled after the timed part, because sampling slows everything down.
"""

import contextlib
import gc
import itertools
import json
import multiprocessing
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
TRAINERS = 4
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


def cpu_seconds_once_idle():
    """Every loader has then filled its queue, so work done ahead is the same at each reading."""
    previous = -1
    while (now := cpu_seconds()) - previous > 0.025:
        previous = now
        time.sleep(0.1)
    return now


def sweep(loader, seconds):
    """A batch counts once all the trainers have had it. They are forked to spare four imports."""
    fork = multiprocessing.get_context("fork")
    arguments = loader_workloads.jpeg() | WORKER
    gc.collect()
    steps = max(2, int(10 * seconds))
    barrier = fork.Barrier(TRAINERS + 1, timeout=120)

    def train():
        if loader == "tstage":
            batches = iter(tstage.torch.SharedLoader("sweep"))
        else:
            batches = iter(torch.utils.data.DataLoader(**arguments))
        for count in (2, steps, 2):
            barrier.wait()
            for _ in range(count):
                consume(next(batches))
            barrier.wait()
        barrier.wait()

    def run_phase():
        barrier.wait()
        barrier.wait()

    def serve():
        tstage.torch.share(tstage.torch.DataLoader(**arguments), "sweep", trainers=TRAINERS)

    with contextlib.ExitStack() as stack:
        if loader == "tstage":
            os.environ["TSTAGE_SOCKET"] = stack.enter_context(tstage.Broker()).socket
            server = fork.Process(target=serve)
            server.start()
            stack.callback(server.terminate)
        for _ in range(TRAINERS):
            trainer = fork.Process(target=train)
            trainer.start()
            stack.callback(trainer.join)
        run_phase()
        cpu = cpu_seconds_once_idle()
        run_phase()
        cpu = cpu_seconds_once_idle() - cpu
        figures = {"cpu_ms": 1000 * cpu / steps, **peak_memory(run_phase)}
        barrier.wait()
    return figures


def main():
    workload, loader, seconds = sys.argv[1], sys.argv[2], float(sys.argv[3])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if workload == "sweep":
        print(json.dumps(sweep(loader, seconds)))
    else:
        print(json.dumps(one_trainer(workload, loader, seconds)))


if __name__ == "__main__":
    main()
