"""A real SIGKILL at every crash point of clients, recovery and the broker.

What is left after a death inside a command has to be what a death just before it, or just after
it, leaves. Each scenario also states outright what its whole script leaves.
"""

import itertools
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from broker.sample import SAMPLES
from broker.sample_contents import assert_gives_back_every_value, unpack
from crash_scene import PROGRAMS, Scene, stamp, start_broker, values
from support.build import ROOT, TSTAGED
from support.processes import PATIENCE, until

import tstage

NAMES = ["feed", "map", "mutex", "queue"]
NOTHING = {
    "map": [],
    "incomplete": 0,
    "queue": [],
    "feed": [[], []],
    "owner_died": False,
    "names": NAMES,
}


@dataclass
class Scenario:
    commands: list[str]
    leaves: dict
    prepare: Callable = lambda scene: None
    slow: str = "block"
    # A command of several transactions may also leave one of these.
    midway: tuple = ()


def fill_map(scene):
    for key in (1, 2):
        scene.map.put(key, values(key))
    scene.map.put(3, values(3)[:1], indices=[0])


def fill_queue(scene):
    for number in (1, 2):
        scene.queue.put(values(number))


def use_up_first_ring(scene):
    for number in range(255):
        scene.queue.put(values(number))


def leave_drained_ring(scene):
    use_up_first_ring(scene)
    scene.queue.put(values(255))
    for _ in range(255):
        scene.queue.get()


def crowd_a_tensor(scene):
    scene.map.put(1, values(1))
    scene.peeks = [scene.map.peek(1, indices=[0]) for _ in range(15)]


def fill_feed(scene):
    for number in (1, 2):
        scene.feed.put(values(number))


def leave_owner_died(scene):
    scene.act(["lock"])


SCENARIOS = {
    "map puts": Scenario(
        ["map-put 1", "map-put 17", "map-put 2 2", "map-put 3 1", "map-put 2 1"],
        {"map": [(1, 0), (1, 1), (2, 0), (2, 1), (17, 0), (17, 1)], "incomplete": 1},
    ),
    "map reads": Scenario(
        ["map-peek 1", "map-get 1 1", "map-miss 9", "map-pop 0 2", "map-get 2 2"],
        {"map": [(2, 0)], "incomplete": 1},
        fill_map,
    ),
    "map discards": Scenario(
        ["map-put 2 1", "map-discard 2", "map-discard 3", "map-discard 9"],
        {"map": [(1, 0), (1, 1)]},
        fill_map,
    ),
    "map clear": Scenario(
        ["map-clear"],
        {},
        fill_map,
        midway=({"map": [(2, 0), (2, 1)], "incomplete": 1}, {"incomplete": 1}),
    ),
    "many holders": Scenario(["map-peek 1 1"], {"map": [(1, 0), (1, 1)]}, crowd_a_tensor),
    "queue": Scenario(
        ["queue-put 1", "queue-put 2", "queue-get", "queue-finish", "close-queue"],
        {"queue": [2, "end"]},
    ),
    "two clients": Scenario(["second-client", "queue-put 1"], {"queue": [1]}),
    "queue clear": Scenario(["queue-clear"], {}, fill_queue, midway=({"queue": [2]},)),
    "second ring": Scenario(["queue-put 255"], {"queue": list(range(256))}, use_up_first_ring),
    "drained ring": Scenario(["queue-get"], {}, leave_drained_ring),
    "feed": Scenario(
        ["feed-join", "feed-put 1", "feed-get", "feed-put 2", "feed-join"],
        {"feed": [[1, 2], [1, 2]]},
    ),
    "feed that skips": Scenario(
        ["feed-put 3"],
        {"feed": [[2, 3], [2, 3]]},
        fill_feed,
        slow="skip",
        midway=({"feed": [[2], [1, 2]]}, {"feed": [[2], [2]]}),
    ),
    "mutex": Scenario(
        ["lock", "lock-miss", "consume", "lock", "transfer 1"],
        {"owner_died": True},
        leave_owner_died,
    ),
    "variables": Scenario(["temporary", "variable"], {"names": [*NAMES, "variable"]}),
    "check": Scenario(["check", "queue-put 1", "check"], {"queue": [1]}),
    "heap": Scenario(["churn 6"], {}),
}


def sweep_client(scenario, socket):
    """Returns the names of the points that fired."""
    containers = (f"run-{number}" for number in itertools.count())

    def run(commands, crash_at=0):
        scene = Scene(socket, next(containers), scenario.slow)
        scenario.prepare(scene)
        done, point = scene.act(commands, crash_at)
        vars(scene).pop("peeks", None)
        return done, point, scene.aftermath()

    commands = scenario.commands
    boundaries = [run(commands[:count])[2] for count in range(len(commands) + 1)]
    assert boundaries[-1] == NOTHING | scenario.leaves
    midway = [NOTHING | state for state in scenario.midway]
    fired = set()
    for ordinal in itertools.count(1):
        done, point, left = run(commands, ordinal)
        assert left in boundaries[done : done + 2] + midway, f"point {ordinal}, {point}"
        if not point:
            return fired
        fired.add(point)


def sweep_wake():
    """A producer dies at each point of a put while a consumer sleeps, which must then be woken."""
    fired = set()
    with tstage.Broker() as broker, ThreadPoolExecutor(1) as pool:
        for ordinal in itertools.count(1):
            scene = Scene(broker.socket, f"run-{ordinal}")
            got = pool.submit(lambda scene=scene: stamp(scene.queue.get(timeout=PATIENCE)))
            until(lambda scene=scene: waiters(scene.client))
            _, point = scene.act(["queue-put 1"], ordinal)
            until(lambda scene=scene: len(scene.client.status()["clients"]) == 1)
            scene.queue.put(values(2))
            assert [got.result(), *scene.aftermath()["queue"]] in ([1, 2], [2])
            if not point:
                return fired
            fired.add(point)


def waiters(client):
    return [waiter for entry in client.status()["objects"] for waiter in entry["waiters"]]


def broker_story(socket):
    """Has the broker create, grow, recover, destroy, retire and remove. Returns what is left."""
    scene = Scene(socket, "story")
    scene.feed.put(values(1))
    scene.queue.put(values(1))
    scene.client.queue("doomed", ["int64"], ephemeral=True).close()
    scene.client.empty(4 << 20, "uint8")
    scene.client.empty(9 << 20, "uint8")
    scene.act(["feed-join", "temporary", "lock"])
    assert scene.act(["queue-put 2"], "queue.staged") == (0, "queue.staged")
    left = scene.aftermath()
    # A broker that dies in this request may or may not have carried it out.
    remove = ["tstage", "rm", "--force", "--socket", socket, "container", "story"]
    until(lambda: subprocess.run(remove, check=False).returncode == 0)
    return left


def run_story_with_crash(ordinal):
    folder = tempfile.mkdtemp(dir="/dev/shm")
    socket = f"{folder}/socket"
    options = ("--hugetlbfs", folder, "--max-memory", "14M")
    brokers = [start_broker(PROGRAMS / "crashing_tstaged", socket, *options, crash_at=ordinal)]

    def restart():
        if brokers[0].wait() != 0:
            brokers.append(start_broker(TSTAGED, socket, *options))

    supervisor = threading.Thread(target=restart)
    supervisor.start()
    try:
        left = broker_story(socket)
    finally:
        brokers[0].terminate()
        supervisor.join()
        brokers[-1].terminate()
        said = [broker.communicate() for broker in brokers]
        files = list(Path(folder).glob("tstage.*"))
        shutil.rmtree(folder)
    assert (brokers[-1].returncode, files) == (0, []), said
    return said[0][0].partition("crash ")[2].strip(), left


def sweep_broker(direction):
    fired = set()
    expected = NOTHING | {"queue": [1], "feed": [[1], [1]], "owner_died": True}
    for ordinal in itertools.count(direction, direction):
        point, left = run_story_with_crash(ordinal)
        assert left == expected, f"point {ordinal}, {point}"
        if not point:
            return fired
        fired.add(point)


def sweep_migration():
    """A broker dies at each point of adopting the first format, and the next has to finish."""
    fired = set()
    for ordinal in itertools.count(1):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            socket = f"{folder}/socket"
            options = "--hugetlbfs", unpack(SAMPLES / "format-1.tar.xz", Path(folder))
            first = start_broker(PROGRAMS / "crashing_tstaged", socket, *options, crash_at=ordinal)
            first.terminate()
            point = first.communicate()[0].partition("crash ")[2].strip()
            second = start_broker(TSTAGED, socket, *options)
            try:
                with tstage.connect(socket=socket, container="sample") as client:
                    assert_gives_back_every_value(client)
            finally:
                second.terminate()
                second.communicate()
        if not point:
            return fired
        fired.add(point)


def sweep_scenario(name):
    with tstage.Broker() as broker:
        return sweep_client(SCENARIOS[name], broker.socket)


SWEEPS = {name: lambda name=name: sweep_scenario(name) for name in SCENARIOS} | {
    "sleeping consumer": sweep_wake,
    "broker": lambda: sweep_broker(1),
    "broker's surveys": lambda: sweep_broker(-1),
    "migration": sweep_migration,
}


@pytest.fixture(scope="module")
def points_fired_in():
    fired = {}

    def sweep_once(name):
        if name not in fired:
            fired[name] = SWEEPS[name]()
        return fired[name]

    return sweep_once


@pytest.mark.parametrize("name", SWEEPS)
def test_a_death_at_any_point_leaves_the_state_before_or_after(name, points_fired_in):
    assert points_fired_in(name)


def test_every_crash_point_fires(points_fired_in):
    sources = [
        path for layer in ("shm", "broker", "libclient") for path in (ROOT / layer).rglob("*.[ch]")
    ]
    declared = {
        name
        for path in sources
        for name in re.findall(r'SHM_CRASH_POINT\("(.+?)"\)', path.read_text())
    }
    assert declared == set().union(*map(points_fired_in, SWEEPS))


def test_the_driver_catches_a_recovery_that_skips_the_journal(tmp_path):
    socket = str(tmp_path / "socket")
    broker = start_broker(PROGRAMS / "forgetful_tstaged", socket)
    try:
        with pytest.raises(tstage.DataLoss):
            sweep_client(SCENARIOS["map puts"], socket)
    finally:
        broker.terminate()
        broker.communicate()
