"""A real SIGSTOP inside allocations and checks. The others go on, or are told who is in the way."""

import itertools

import pytest
from crash_scene import Scene, stamp, values
from support.pages import MIB
from support.processes import until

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
