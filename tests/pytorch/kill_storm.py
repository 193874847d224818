"""usage: kill_storm.py KILLS [SEED]

Kills workers at random moments, under seeded loaders of every kind, until that many have been
replaced. Each run must give the batches that torch's loader gives undisturbed.
"""

import collections
import contextlib
import functools
import itertools
import os
import queue
import random
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import resume_kit
import torch
from torch.utils.data import IterableDataset, default_collate

import tstage
from tstage.torch import DataLoader

EPOCHS = 3


def slow_and_large(samples):
    """Takes long enough to be caught at it, and makes a batch that travels in several parts."""
    time.sleep(0.002)
    batch = default_collate(samples if isinstance(samples, list) else [samples])
    return Padded(batch, default_collate([batch.sum().expand(10_000).clone()] * 2))


class Padded(collections.namedtuple("Padded", "batch padding")):
    def tolist(self):
        return [self.batch.tolist(), self.padding.unique().tolist()]


def run(loader_class, seed, after_step=lambda: None, **options):
    resume_kit.seed_everything(seed)
    arguments = resume_kit.random_arguments(seed, workers=1 + seed % 3)
    loader = loader_class(**arguments, collate_fn=slow_and_large, **options)
    seen = []
    for epoch in range(EPOCHS):
        for outcome in resume_kit.outcomes(loader, epoch):
            seen.append((epoch, outcome))
            after_step()
    return seen, loader


def children():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


class Killer(threading.Thread):
    """Strikes a random time after some steps. A second blow often finds a worker that is starting
    or replaying. Kills that ignored the loader's progress would let no worker get further."""

    def __init__(self, seed):
        super().__init__()
        self._chance, self._spared = random.Random(seed), children()
        self.steps = queue.SimpleQueue()

    def run(self):
        while self.steps.get():
            longest_delay, odds = 0.005, 0.4
            while self._chance.random() < odds:
                time.sleep(self._chance.uniform(0, longest_delay))
                with contextlib.suppress(IndexError, ProcessLookupError):
                    victim = self._chance.choice(sorted(children() - self._spared))
                    os.kill(int(victim), signal.SIGKILL)
                longest_delay, odds = 0.08, 0.25


def storm(kills, first_seed=0):
    """Returns the number of replacements by kind of loader. A broker must be running."""
    replaced = collections.Counter()
    for seed in itertools.count(first_seed):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            expected = run(torch.utils.data.DataLoader, seed)[0]
            killer = Killer(seed)
            killer.start()
            try:
                after_step = functools.partial(killer.steps.put, True)
                got, loader = run(DataLoader, seed, after_step, max_restarts=10_000)
            finally:
                killer.steps.put(False)
                killer.join()
        assert got == expected, f"seed {seed}"
        style = "iterable" if isinstance(loader.dataset, IterableDataset) else "map-style"
        kind = f"{style}, persistent" if loader.persistent_workers else style
        replaced[kind] += sum("Replacing it" in str(warning.message) for warning in caught)
        del loader
        if replaced.total() >= kills:
            return replaced


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tstage.Broker() as broker, broker.connect() as client:
        os.environ["TSTAGE_SOCKET"] = broker.socket
        counts = storm(*map(int, sys.argv[1:]))
        client.check()
        print(f"{counts.total()} workers replaced, and no batch differed: {dict(counts)}")
