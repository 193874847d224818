"""Errors, deaths and stalls."""

import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path

import loader_kit as kit
import psutil
import pytest

from tstage.torch import DataLoader, shared_collate


class StallsAt(kit.Filled):
    def __init__(self, index):
        super().__init__(8, 4)
        self.index = index

    def __getitem__(self, index):
        if index == self.index:
            threading.Event().wait()
        return os.getpid()


@pytest.mark.parametrize(("method", "in_order"), [("fork", True), ("forkserver", False)])
def test_a_killed_worker_is_named_with_its_signal_within_a_second(observer, method, in_order):
    options = {"multiprocessing_context": method, "in_order": in_order}
    batches = iter(DataLoader(StallsAt(1), batch_size=None, num_workers=1, **options))
    pid = next(batches)
    killer = threading.Timer(0.05, os.kill, (pid, signal.SIGKILL))
    started = time.monotonic()
    killer.start()
    with pytest.raises(RuntimeError, match=f"worker .*{pid}.* killed by signal: Killed"):
        next(batches)
    assert time.monotonic() - started < 1
    del batches


def test_a_worker_that_exits_is_named_with_its_status(observer):
    with pytest.raises(RuntimeError, match="worker 0 ended with status 0"):
        list(DataLoader(kit.Made(lambda _: os._exit(0)), num_workers=1))


def test_a_timeout_names_the_worker_and_the_iterator_goes_on(observer):
    release = multiprocessing.Event()
    batches = iter(DataLoader(kit.Made(lambda _: release.wait()), num_workers=2, timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0.2 seconds.* worker 0 \(pid \d+\)$"):
        next(batches)
    release.set()
    kit.eventually(lambda: sum(queue["puts"] for queue in kit.objects(observer)) == 2)
    assert list(batches) == [True]


@pytest.mark.parametrize("make_loader", [DataLoader, kit.stock_with_shared_collate])
def test_workers_that_finish_are_not_counted_as_dead(observer, make_loader):
    assert len(list(make_loader(kit.Filled(8, 100_000), num_workers=2))) == 8
    kit.assert_all_returned(observer)
    assert observer.status()["containers"][0]["clients_died"] == 0


def test_out_of_order_batches_pass_a_slow_one(observer):
    release = multiprocessing.Event()
    dataset = kit.Made(lambda index: index if index or release.wait() else None, 4)
    batches = iter(DataLoader(dataset, batch_size=None, num_workers=2, in_order=False))
    assert [next(batches), next(batches)] == [1, 3]
    release.set()
    assert list(batches) == [0, 2]


@pytest.mark.parametrize("make_loader", [DataLoader, kit.stock_with_shared_collate])
def test_a_batch_that_cannot_be_pickled_is_an_error_at_its_position(observer, make_loader):
    dataset = kit.Made(lambda index: threading.Lock() if index == 1 else index, 3)
    batches = iter(make_loader(dataset, num_workers=1, collate_fn=kit.same))
    assert next(batches) == [0]
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock'"):
        next(batches)
    assert list(batches) == [[2]]


def test_shared_collate_refuses_what_is_not_a_function():
    with pytest.raises(TypeError, match="must be callable or None, not list"):
        shared_collate([1, 2])


def test_dropping_the_iterator_ends_the_workers(observer):
    batches = iter(DataLoader(StallsAt(None), batch_size=None, num_workers=2))
    workers = [psutil.Process(next(batches)) for _ in range(2)]
    del batches
    assert all(map(kit.has_ended, workers))


def test_a_killed_trainer_takes_its_stuck_workers_and_private_broker_along(no_broker, start_job):
    def trainer(pipe):
        for _ in DataLoader(StallsAt(2), num_workers=2):
            pipe.send("loading")

    job = start_job(trainer)
    job.receive()
    family = job.descendants()
    assert sorted(process.name() == "tstaged" for process in family) == [False, False, True]
    job.process.kill()
    kit.eventually(lambda: all(map(kit.has_ended, family)))


def test_a_job_killed_a_hundred_times_leaves_nothing(observer, start_job):
    def trainer(pipe):
        pipe.send("starting")
        while True:
            for batch in DataLoader(kit.Filled(40, 200_000), batch_size=2, num_workers=2):
                kit.assert_filled(batch)

    def torch_segments():
        return set(Path("/dev/shm").glob("torch_*")) | set(Path("/dev/shm").glob("sem.mp-*"))

    segments = torch_segments()
    moments = random.Random(0)
    for _ in range(100):
        job = start_job(trainer)
        job.receive()
        time.sleep(moments.uniform(0, 0.1))
        job.kill_group()
        assert job.wait() == -signal.SIGKILL
    kit.assert_all_returned(observer)
    observer.check()
    assert torch_segments() <= segments


@pytest.mark.filterwarnings("ignore:tstage's shared memory is near")
def test_an_epoch_outlives_its_broker_and_the_next_finds_another(observer, start_job):
    def trainer(pipe):
        loader = DataLoader(kit.Filled(60, 200_000), batch_size=2, num_workers=2)
        batches = iter(loader)
        kept = [next(batches) for _ in range(4)]
        pipe.send("started")
        pipe.recv()
        kept += batches
        with pytest.warns(UserWarning, match="no broker answers .* starting a private one"):
            kept += loader
        for batch in kept:
            kit.assert_filled(batch)
        pipe.send(len(kept))

    job = start_job(trainer)
    job.receive()
    broker = psutil.Process(observer.status()["broker"]["pid"])
    broker.kill()
    kit.eventually(lambda: kit.has_ended(broker))
    job.send()
    assert job.receive() == 60
