"""A real SIGSTOP inside updates and checks. The others go on, or are told who is in the way."""

import contextlib
import itertools

import pytest
from crash_scenarios import WATCHERS
from crash_scene import DTYPES, CacheScene, Scene, report_of, stamp, stops, values, waiters
from support.pages import MIB
from support.processes import PATIENCE, in_thread, until
from support.shell import NOBODY, needs_root, run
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


def test_a_feed_takes_puts_beside_a_reader_that_is_stopped_in_a_get(broker):
    scene = Scene(broker.socket, "job")
    with scene.actor(["feed-join", "feed-get"], "txn.published", TSTAGE_CRASH_STOPS="1") as actor:
        scene.feed.wait_for_readers(3, timeout=PATIENCE)
        scene.feed.put(values(1))
        assert stops(actor)
        scene.feed.put(values(2), timeout=0)
    assert scene.aftermath()["feed"] == [[1, 2], [1, 2]]


def test_a_feed_is_read_beside_a_producer_that_is_stopped_in_a_put(broker):
    scene = Scene(broker.socket, "job")
    scene.feed.put(values(1))
    with scene.stopped_actor(["feed-put 2"], "feed.enqueued"):
        assert [stamp(reader.get_next(timeout=0)) for reader in scene.readers] == [1, 1]
    assert scene.aftermath()["feed"] == [[2], [2]]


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


def test_a_stopped_filler_holds_up_no_newcomer_that_expects_the_same_contents(broker):
    scene = CacheScene(broker.socket, "job")
    scene.act(["cache-bind 1", "cache-put 1"])
    with scene.stopped_actor(["cache-put 2"], "update.locked") as pid:
        assert pid
        assert scene.show("cache-bind 1", "cache-show") == [1]
    assert scene.aftermath()["cache"] == [1, 2]


def test_a_stopped_filler_is_named_when_its_cache_cannot_give_way():
    with tstage.Broker(max_memory=24 * MIB) as broker:
        scene = CacheScene(broker.socket, "job")
        scene.act([f"cache-put-huge {number}" for number in range(6)])
        with (
            scene.stopped_actor(["cache-discard 1"], "update.locked") as pid,
            pytest.raises(
                tstage.ResourceExhausted, match=rf"\(pid {pid}\) is stopped in .* cache 'cache'"
            ),
        ):
            scene.client.empty(17 * MIB, "uint8")
        assert scene.client.empty(17 * MIB, "uint8", timeout=PATIENCE).nbytes == 17 * MIB


@needs_root
def test_a_reader_in_another_users_container_is_not_named():
    with tstage.Broker(max_memory=24 * MIB) as broker:
        run("tstage", "create", "container", "job", f"--owner={NOBODY}", "--socket", broker.socket)
        scene = CacheScene(broker.socket, "job")
        fill = [f"cache-put-huge {number}" for number in range(6)]
        with (
            scene.stopped_actor([*fill, "cache-get 1", "stop"]) as pid,
            pytest.raises(tstage.ResourceExhausted, match="another user keeps a cache") as refusal,
        ):
            broker.connect().empty(17 * MIB, "uint8")
        assert f"pid {pid}" not in str(refusal.value) and "'cache'" not in str(refusal.value)


def test_a_stopped_consumer_hides_only_its_queue_from_wait_sets_and_only_until_it_goes_on(broker):
    scene = Scene(broker.socket, "job")
    scene.map.put(1, values(1))
    for number in (1, 2):
        scene.queue.put(values(number))
    with contextlib.ExitStack() as running:
        with scene.stopped_actor(["queue-get"], "update.locked"):
            asleep = [running.enter_context(scene.actor([way])) for way in WATCHERS]
            assert tstage.wait([scene.queue, scene.map], timeout=PATIENCE) == [scene.map]
            until(lambda: [each["for"] for each in waiters(scene.client)] == ["tuple", "tuple"])
        assert all(report_of(each).done for each in asleep)
    assert scene.aftermath()["queue"] == [2]


def test_an_acknowledgement_waits_for_a_stopped_consumer_even_after_a_close(broker):
    scene = Scene(broker.socket, "job")
    for number in (1, 2):
        scene.queue.put(values(number))
    with broker.connect(container="job") as closed:
        job = closed.queue("queue").lease()
    with scene.stopped_actor(["queue-get"], "update.locked"):
        acknowledging = in_thread(job.ack)
        until(lambda: waiters(scene.client) or acknowledging.done())
    acknowledging.result(PATIENCE)
    del job
    assert scene.aftermath()["queue"] == []
