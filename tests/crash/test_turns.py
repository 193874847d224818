"""A put wakes one of many sleepers, and no wake is lost with the one that it chose."""

import contextlib
import os
import re
from pathlib import Path

import pytest
from crash_scene import Scene, report_of, stops, values, waiters
from support.processes import process_stat, stopped, until

CROWD = 6


@pytest.fixture
def scene(broker):
    scene = Scene(broker.socket, "job")
    scene.queue.put(values(0))
    scene.queue.get()
    return scene


@pytest.fixture
def asleep():
    """Starts an actor and waits until it sleeps. The kernel wakes them in that order. Its check
    maps every region, so that it needs the broker no more."""

    def start(scene, command, *crash_at, **variables):
        before = len(waiters(scene.client))
        actor = running.enter_context(scene.actor(["check", command], *crash_at, **variables))
        assert os.read(actor.stdout.fileno(), 5) == b"done\n"
        until(lambda: len(waiters(scene.client)) > before and process_stat(actor.pid)[0] == "S")
        return actor

    with contextlib.ExitStack() as running:
        yield start


def sleeps_so_far(actor):
    until(lambda: process_stat(actor.pid)[0] == "S")
    status = Path(f"/proc/{actor.pid}/status").read_text()
    return re.search(r"^voluntary_ctxt_switches:\s+(\d+)", status, re.M)[1]


def succeeds(actor):
    return report_of(actor).done == 1


def fill(scene):
    for _ in range(scene.queue.size(), 1000):
        scene.queue.put(values(0))


@pytest.mark.parametrize(
    ("command", "prepare", "change"),
    [
        ("queue-get", None, lambda scene: scene.queue.put(values(1))),
        ("lease", None, lambda scene: scene.queue.put(values(1))),
        ("queue-put", fill, lambda scene: scene.queue.get()),
        ("map-pop", None, lambda scene: scene.map.put(9, values(9))),
        ("map-get {}", None, lambda scene: scene.map.put(0, values(0))),
    ],
)
def test_the_others_sleep_on(broker, scene, asleep, command, prepare, change):
    if prepare:
        prepare(scene)
    first, *others = [asleep(scene, command.format(key)) for key in range(CROWD)]
    before = list(map(sleeps_so_far, others))
    with stopped(broker.pid):  # which would wake them all when the first dies
        change(scene)
        assert succeeds(first)
        assert list(map(sleeps_so_far, others)) == before


def test_a_clear_wakes_every_producer(broker, scene, asleep):
    fill(scene)
    producers = [asleep(scene, "queue-put") for _ in range(3)]
    with stopped(broker.pid):
        scene.queue.clear()
        assert all(map(succeeds, producers))


@pytest.mark.parametrize(
    ("commands", "change"),
    [
        (["queue-peek", "queue-peek"], lambda scene: scene.queue.put(values(1))),
        (["queue-refuse", "queue-get"], lambda scene: scene.queue.put(values(1))),
        (["map-peek 1", "map-peek 1"], lambda scene: scene.map.put(1, values(1))),
        (["map-pop 0 1", "map-pop 0 2"], lambda scene: scene.map.put(1, values(1))),
    ],
)
def test_a_call_that_leaves_the_tuple_keeps_nobody_asleep(broker, scene, asleep, commands, change):
    first, second = [asleep(scene, command) for command in commands]
    with stopped(broker.pid):
        change(scene)
        assert succeeds(second) and succeeds(first)


def test_the_next_is_woken_if_the_chosen_one_is_killed(scene, asleep):
    chosen, other = asleep(scene, "queue-get", "sleep.ended"), asleep(scene, "queue-get")
    scene.queue.put(values(1))
    assert report_of(chosen)[:2] == (0, "sleep.ended") and succeeds(other)


def test_the_next_is_woken_if_the_chosen_one_is_stopped(scene, asleep):
    chosen = asleep(scene, "queue-get", "sleep.ended", TSTAGE_CRASH_STOPS="1")
    other = asleep(scene, "queue-get")
    scene.queue.put(values(1))
    assert stops(chosen) and succeeds(other)
