"""Times host-to-device loading: the bare pinned copy, tstage's loader and torch's."""

import os
import statistics
import time

import torch

import tstage.torch

SAMPLE = (3, 224, 224)
BATCH, BATCHES, WARM_UP, ROUNDS = 256, 200, 40, 5
AIM = 0.95


class Images(torch.utils.data.Dataset):
    """Decoded already, so that the transport is what is measured."""

    def __init__(self):
        self.images = torch.randint(256, (1024, *SAMPLE), dtype=torch.uint8)

    def __len__(self):
        return BATCH * (WARM_UP + BATCHES)

    def __getitem__(self, index):
        return self.images[index % len(self.images)]


def gigabytes_per_second(batches):
    target = torch.empty((BATCH, *SAMPLE), dtype=torch.uint8, device="cuda")
    for number, batch in enumerate(batches, 1):
        target.copy_(batch, non_blocking=True)
        torch.cuda.synchronize()
        if number == WARM_UP:
            started = time.perf_counter()
        ended = time.perf_counter()
    return BATCHES * target.nbytes / (ended - started) / 1e9


def main():
    workers = min(16, max(1, len(os.sched_getaffinity(0)) - 2))
    options = {"batch_size": BATCH, "num_workers": workers, "pin_memory": True}
    images = Images()
    pinned = torch.zeros((BATCH, *SAMPLE), dtype=torch.uint8).pin_memory()
    sources = {
        "bare pinned copy": [pinned] * (WARM_UP + BATCHES),
        "tstage, pin_memory=True": tstage.torch.DataLoader(images, **options),
        "torch, pin_memory=True": torch.utils.data.DataLoader(images, **options),
    }
    rounds = [[gigabytes_per_second(each) for each in sources.values()] for _ in range(ROUNDS)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"{torch.cuda.get_device_name()}, {workers} workers, median of {ROUNDS} rounds")
    for name, rate in zip(sources, rates, strict=True):
        print(f"{name:26}{rate:7.2f} GB/s {rate / rates[0]:6.0%}")
    print(
        f"The aim of {AIM:.0%} of the bare copy is",
        "met." if rates[1] >= AIM * rates[0] else "missed.",
    )


if __name__ == "__main__":
    main()
