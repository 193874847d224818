"""What the tests of shared loaders have in common."""

import itertools
import multiprocessing
import random

import loader_kit as kit
import numpy as np
import torch

from tstage.torch import DataLoader, SharedLoader


class Samples(torch.utils.data.Dataset):
    """Sample i is i, and a draw from each global generator. `made` counts over all processes."""

    def __init__(self, length):
        self.length, self.made = length, multiprocessing.RawArray("i", length)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.made[index] += 1
        return index, torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def shuffled(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 2, "shuffle": True} | options)


class Numbered:
    """Epoch e is 100 e, 100 e + 1 and so on. It has no len(), and cannot be replayed."""

    def __init__(self, length):
        self.length, self.epochs = length, itertools.count()

    def __iter__(self):
        start = 100 * next(self.epochs)
        return iter(range(start, start + self.length))


def take(batches, count=None):
    """The next batches, as plain values."""
    return [[part.tolist() for part in batch] for batch in itertools.islice(batches, count)]


def indices(batches):
    return [index for batch in batches for index in batch[0]]


def results_of(*jobs):
    return [job.receive() for job in jobs]


class Stream:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def whole(name="train", **options):
    return SharedLoader(name, whole=True, **options)


def row_of(observer, name="train"):
    rows = [row for row in observer.status()["loaders"] if row["name"] == name]
    return rows[-1] if rows else {"trainers": []}


def await_trainers(observer, *steps, name="train"):
    """Wait until the server knows that its trainers have taken so many steps."""
    kit.eventually(
        lambda: sorted(t["step"] for t in row_of(observer, name)["trainers"]) == sorted(steps)
    )
