"""Datasets and checks for the loader tests. Spawned workers import this module by name."""

import collections
import dataclasses
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import (
    Dataset,
    IterableDataset,
    default_collate,
    default_convert,
    get_worker_info,
)

from tstage.torch import shared_collate

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Encoding(collections.UserDict):
    pass


class Tagged(torch.Tensor):
    pass


def stock_with_shared_collate(dataset, collate_fn=None, **options):
    if collate_fn is None and options.get("batch_size", 1) is None:
        collate_fn = default_convert
    return torch.utils.data.DataLoader(dataset, collate_fn=shared_collate(collate_fn), **options)


def random_sample(index):
    """Draws from every generator that a worker seeds. Its image makes a batch of four large."""
    worker = get_worker_info()
    return {
        "index": index,
        "image": torch.rand(4, 32, 32),
        "array": np.random.rand(3),
        "pair": Pair(random.random(), f"name {index}"),
        "worker": (worker.id, worker.num_workers, worker.seed % 1000) if worker else (),
    }


class RandomMap(Dataset):
    def __init__(self, length=22, failing=()):
        self.length, self.failing = length, failing

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.failing:
            raise KeyError(f"no sample {index}")
        return random_sample(index)


class BulkMap(RandomMap):
    def __getitems__(self, indices):
        return [random_sample(-index) for index in indices]


class RandomStream(IterableDataset):
    """Shards itself, unevenly, so that workers end at different times."""

    def __iter__(self):
        worker = get_worker_info()
        number = worker.id if worker else 0
        return (random_sample(100 * number + i) for i in range(5 + 7 * number))


class Filled(Dataset):
    """Sample i is `size` bytes of i, and the label i."""

    def __init__(self, length, size):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.size,), index % 251, dtype=torch.uint8), index


def assert_filled(batch):
    data, labels = batch
    expected = (labels % 251).to(torch.uint8)
    assert data.amin(1).equal(expected)
    assert data.amax(1).equal(expected)


class Made(Dataset):
    def __init__(self, make, length=1):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def boxing_collate(samples):
    return Box(Encoding(default_collate(samples), noise=torch.rand(2)))


def reseed_python(worker):
    random.seed(random.random() + worker)


def same(value):
    return value


def assert_same(ours, theirs):
    """Equal in type, layout and value, all the way down."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.layout) == (theirs.dtype, theirs.layout)
        assert ours.requires_grad == theirs.requires_grad
        if ours.is_nested:
            assert_same(ours.unbind(), theirs.unbind())
        elif ours.layout != torch.strided:
            assert_same(ours.to_dense(), theirs.to_dense())
        else:
            assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
            assert ours.is_meta or ours.tolist() == theirs.tolist()
            assert vars(ours) == vars(theirs)
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.strides, ours.flags.writeable) == (theirs.strides, theirs.flags.writeable)
        assert ours.tolist() == theirs.tolist()
    elif isinstance(ours, Box):
        assert_same(ours.content, theirs.content)
    elif isinstance(ours, collections.abc.Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for our_item, their_item in zip(ours, theirs, strict=True):
            assert_same(our_item, their_item)
    else:
        assert ours == theirs


def mapping_of(data):
    """The name of the mapping that holds a tensor or an array; empty for private memory."""
    address = data.data_ptr() if isinstance(data, torch.Tensor) else data.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        bounds, _, _, _, _, *name = line.split()
        start, end = (int(bound, 16) for bound in bounds.split("-"))
        if start <= address < end:
            return " ".join(name)
    raise AssertionError("not mapped")


def in_region(data):
    return "tstage" in mapping_of(data)


def objects(client, prefix="tstage."):
    return [entry for entry in client.status()["objects"] if entry["name"].startswith(prefix)]


def busiest(client, prefix):
    """The most tuples that have left any one object: of a loader's queues, that of its results."""
    return max(entry["gets"] for entry in objects(client, prefix))


def messages_sent(client):
    """Orders and results together."""
    return sum(queue["puts"] for queue in objects(client, "tstage.loader"))


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def assert_all_returned(client):
    eventually(lambda: not objects(client) and client.status()["bytes_in_use"] == 0)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_python(*arguments, prefix=(), **options):
    command = [*prefix, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
