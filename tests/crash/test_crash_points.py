"""A real SIGKILL at every crash point of clients, recovery and the broker.

What is left after a death inside a command has to be what a death just before it, or just after
it, leaves. Each scenario also states outright what its whole script leaves.
"""

import contextlib
import functools
import itertools
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from broker.sample import SAMPLES
from broker.sample_contents import assert_gives_back_every_value, unpack
from crash_scenarios import NOTHING, SCENARIOS, WAKES
from crash_scene import (
    PROGRAMS,
    CacheScene,
    Scene,
    report_of,
    stamp,
    start_broker,
    stops,
    values,
    waiters,
)
from support.build import ROOT, TSTAGED
from support.pages import MIB
from support.processes import PATIENCE, until

import tstage


def sweep_client(scenario, socket):
    """Returns the names of the points that fired."""
    containers = (f"run-{number}" for number in itertools.count())

    def run(commands, crash_at=0):
        scene = scenario.scene(socket, next(containers), scenario.slow)
        scenario.prepare(scene)
        done, point = scene.act(commands, crash_at)
        vars(scene).pop("held", None)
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
            scene.until_alone()
            scene.queue.put(values(2))
            assert [got.result(), *scene.aftermath()["queue"]] in ([1, 2], [2])
            if not point:
                return fired
            fired.add(point)


def sweep_notifier(name):
    """An actor dies at each point of a command while others sleep with no timeout. They have to be
    woken if what they wait for has happened. If not, another actor makes it happen."""
    wake = WAKES[name]

    def run(scene, ordinal):
        wake.prepare(scene)
        with contextlib.ExitStack() as running:
            victim = running.enter_context(scene.actor([*wake.before, "stop", wake.by], ordinal))
            if not stops(victim):
                return report_of(victim).point
            asleep = [running.enter_context(scene.actor([each])) for each in wake.sleepers]
            until(lambda: len(waiters(scene.client)) == len(asleep))
            victim.send_signal(signal.SIGCONT)
            point = report_of(victim).point
            if not wake.has_happened(scene):
                scene.act([wake.by])
            assert all(report_of(each).done for each in asleep)
        return point

    fired = set()
    with tstage.Broker() as broker:
        for ordinal in itertools.count(1):
            scene = wake.scene(broker.socket, f"run-{ordinal}")
            point = run(scene, ordinal)
            scene.aftermath()
            if not point:
                return fired
            fired.add(point)


def broker_story(socket):
    """Has the broker create, grow, recover, destroy and retire."""
    scene = Scene(socket, "story")
    scene.feed.put(values(1))
    scene.queue.put(values(1))
    scene.client.queue("doomed", ["int64"], ephemeral=True).close()
    scene.client.empty(4 << 20, "uint8")
    scene.client.empty(9 << 20, "uint8")
    scene.act(["feed-join", "temporary", "lock"])
    assert scene.act(["queue-put 2"], "queue.staged") == (0, "queue.staged")
    left = scene.aftermath()
    assert left == NOTHING | {"queue": [1], "feed": [[1], [1]], "owner_died": True}


def eviction_story(socket):
    """Has the broker free what a dead client held of a queue and a cache, and then evict."""
    scene = CacheScene(socket, "story")
    scene.queue.put(values(1))
    fill = ["cache-put-huge 1", "cache-put-huge 2", "cache-put-huge 3", "cache-put 4"]
    scene.act([*fill, "lease", "cache-get 1", "cache-claim 15"])
    held = [scene.client.empty(3 * MIB // 2, "uint8", timeout=PATIENCE) for _ in range(3)]
    del held
    left = scene.aftermath()
    assert left["queue"] == [1]
    # After a restart the broker may be asked a second time.
    assert left["cache"] in ([1], [])


def run_story_with_crash(story, max_memory, ordinal):
    folder = tempfile.mkdtemp(dir="/dev/shm")
    socket = f"{folder}/socket"
    options = ("--hugetlbfs", folder, "--max-memory", max_memory)
    brokers = [start_broker(PROGRAMS / "crashing_tstaged", socket, *options, crash_at=ordinal)]

    def restart():
        if brokers[0].wait() != 0:
            brokers.append(start_broker(TSTAGED, socket, *options))

    supervisor = threading.Thread(target=restart)
    supervisor.start()
    try:
        story(socket)
        # A broker that dies in this request may or may not have carried it out.
        remove = ["tstage", "rm", "--force", "--socket", socket, "container", "story"]
        until(lambda: subprocess.run(remove, check=False).returncode == 0)
    finally:
        brokers[0].terminate()
        supervisor.join()
        brokers[-1].terminate()
        said = [broker.communicate() for broker in brokers]
        files = list(Path(folder).glob("tstage.*"))
        shutil.rmtree(folder)
    assert (brokers[-1].returncode, files) == (0, []), said
    return said[0][0].partition("crash ")[2].strip()


def sweep_broker(story, max_memory, direction=1):
    fired = set()
    for ordinal in itertools.count(direction, direction):
        if not (point := run_story_with_crash(story, max_memory, ordinal)):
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


SWEEPS = {
    **{name: functools.partial(sweep_scenario, name) for name in SCENARIOS},
    **{name: functools.partial(sweep_notifier, name) for name in WAKES},
    "sleeping consumer": sweep_wake,
    "broker": lambda: sweep_broker(broker_story, "14M"),
    "broker's surveys": lambda: sweep_broker(broker_story, "14M", -1),
    "broker's eviction": lambda: sweep_broker(eviction_story, "10M"),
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
