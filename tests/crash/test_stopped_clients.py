"""A real SIGSTOP inside updates and checks. The others go on, or are told who is in the way."""

import itertools

import pytest
from crash_scene import DTYPES, CacheScene, Scene, stamp, values
from support.pages import MIB
from support.processes import until
from support.tables import bytes_in_use, until_memory_returns

import tstage


def slot_of_a_newcomer(scene):
    with tstage.connect(socket=scene.client.socket, container=scene.client.container) as newcomer:
        return max(newcomer.status()["clients"], key=lambda c: -c["connected_s"])["id"] % 4096


def test_the_dead_are_reaped_beside_a_client_stopped_at_any_point_of_an_allocation(broker):
    for ordinal in itertools.count(1):
        scene = Scene(broker.socket, f"run-{ordinal}")
        with scene.stopped_actor(["churn 6"], ordinal) as pid:
            if pid is None:
                break
            slot = slot_of_a_newcomer(scene)
            scene.act([])
            until(lambda scene=scene: scene.client.status()["containers"][0]["clients_died"] == 1)
            assert slot_of_a_newcomer(scene) == slot, f"point {ordinal}"
        scene.aftermath()
    assert ordinal > 100


def test_a_stopped_check_stalls_no_hand_off_and_then_finds_nothing_wrong(broker):
    scene = Scene(broker.socket, "job")
    with scene.stopped_actor(["check"], "pause.begun") as pid:
        assert pid
        for number in range(300):
            scene.queue.put(values(number), timeout=0)
            assert stamp(scene.queue.get(timeout=0)) == number
        scene.client.check(timeout=0)
    scene.aftermath()


@pytest.mark.parametrize(
    ("commands", "point"), [(["churn 1"], "alloc.recycled"), (["check"], "pause.begun")]
)
def test_memory_that_a_stopped_client_keeps_is_refused_in_its_name(commands, point):
    with tstage.Broker(max_memory=24 * MIB) as broker:
        scene = Scene(broker.socket, "job")
        if commands == ["check"]:
            scene.client.empty(6 * MIB, "uint8")
        with (
            scene.stopped_actor(commands, point) as pid,
            pytest.raises(tstage.ResourceExhausted, match=rf"pid {pid}\).*resume or kill it"),
        ):
            scene.client.empty(21 * MIB, "uint8")
        assert scene.client.empty(21 * MIB, "uint8", timeout=60).nbytes == 21 * MIB


def test_a_filler_stopped_at_any_point_holds_up_no_reader_of_the_cache(broker):
    scene = CacheScene(broker.socket, "job")
    first = list(range(12))
    states = [first, [*first, 12], [*first[1:], 12], []]
    seen = []
    for ordinal in itertools.count(1):
        scene.act(["cache-clear", *(f"cache-put {number}" for number in first)])
        with scene.stopped_actor(
            ["cache-put 12", "cache-discard 0", "cache-clear"], ordinal
        ) as pid:
            if pid is None:
                break
            seen.append(states.index(scene.show("cache-show")))
    assert set(seen) == {0, 1, 2, 3}
    scene.aftermath()


@pytest.mark.parametrize("drop", ["cache-discard 1", "cache-clear", "cache-destroy"])
def test_an_entry_that_is_dropped_stays_whole_until_its_reader_dies(broker, drop):
    scene = Scene(broker.socket, "job")
    scene.act(["cache-put-large 1"])
    with scene.stopped_actor(["cache-get 1", "stop", "still-holds 1"]):
        scene.act([drop])
        for _ in range(3):
            scene.act(["cache-put-large 2", "cache-put-large 3", "cache-clear"])
            assert bytes_in_use(scene.client) > 0
        scene.client.check()
    until_memory_returns(scene.client)
    scene.aftermath()


@pytest.mark.parametrize("ending", [["lease-ack"], ["lease-release"], []])
def test_a_lease_outlasts_its_destroyed_queue(broker, ending):
    scene = Scene(broker.socket, "job")
    for number in (1, 2):
        scene.queue.put(values(number))
    with scene.stopped_actor(["lease", "stop", *ending, "still-holds 1"]):
        scene.queue.destroy()
        assert bytes_in_use(scene.client) > 0
        scene.queue = scene.client.queue("queue", DTYPES)
        scene.act(["queue-put 3", "lease", "lease-ack", "queue-put 4"])
        scene.client.check()
    assert scene.aftermath()["queue"] == [4]
