"""With no broker hand-offs go on, and with --hugetlbfs the next broker takes over."""

import os
import random
import signal

import numpy
import pytest
from support.build import BUILD
from support.pages import MIB
from support.processes import PATIENCE, in_thread
from support.tables import (
    filled,
    first,
    names,
    plain,
    reader_of,
    until_memory_returns,
    until_waiting,
)

import tstage

from .support import assert_works, leave_a_child, orphaning, refusal, region_files
from .wire import Ask, Status

LARGE = 3 * MIB // 8  # elements of a tensor that needs a region of its own
on_tmpfs = pytest.mark.parametrize("store", ["tmpfs"], indirect=True)


def hold(daemon):
    """A peer that has a lock and a tensor, and later says whether that is still its own."""
    client = daemon.connect()
    lock, tensor = client.mutex("turn").lock(), filled(client, 5, LARGE)
    yield
    intact = bool((numpy.asarray(tensor) == 5).all())
    lock.consume()
    yield intact


def test_without_a_store_calls_that_need_a_broker_fail_at_once_even_beside_a_new_one(daemon):
    client = daemon.connect()
    queue = client.queue("work", ["int64"])
    daemon.restart()
    for call in (client.status, lambda: client.mutex("new"), lambda: client.empty(LARGE, "int64")):
        with pytest.raises(tstage.Unavailable, match="has gone; hand-offs go on"):
            call()
    queue.put([1])
    assert first(queue.get()) == 1
    assert names(daemon.connect()) == []


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_new_broker_adopts_regions_names_and_tuples(durable, store, how):
    with durable.connect() as client:
        table = client.map("table", ["int64", "int64"], ordered=True)
        table.put(1, [filled(client, 11, LARGE), 12])
        table.put(2, [21], indices=[0])
        client.queue("queue", ["int64"], capacity=9).put([31])
        client.queue("destroyed", ["int64"]).destroy()
        numpy.asarray(client.variable("weights", 2, "int64"))[:] = 41
    durable.until_clients(0)
    before = durable.status()
    durable.end(how)

    after = durable.start().status()
    assert after["regions"] == before["regions"] and len(after["regions"]) == 2
    assert (after["regions"][0]["pages"] == "hugetlb") == os.path.ismount(store)
    assert after["bytes_in_use"] == before["bytes_in_use"]
    assert after["objects"] == before["objects"]
    client = durable.connect()
    table = client.map("table")
    table.put(2, [22], indices=[1])
    assert plain(table.get(1)) == [[11] * LARGE, 12] and plain(table.get(2)) == [21, 22]
    assert first(client.queue("queue").get()) == 31
    assert plain([client.variable("weights")]) == [[41, 41]]
    assert_works(client)


def test_the_default_limit_counts_only_the_folders_kind_of_page_adopted_or_free(
    daemons, hugetlbfs, tmpfs
):
    def default_limit(daemon):
        limit = daemon.start().status()["broker"]["max_memory"]
        daemon.connect().variable("weights", 64 * MIB, "uint8")
        daemon.kill()
        return limit

    on_huge_pages = daemons("--hugetlbfs", hugetlbfs)
    # Other processes may take a few pages of the pool meanwhile.
    assert default_limit(on_huge_pages) - default_limit(on_huge_pages) < 32 * MIB
    without_pool = default_limit(daemons("--pages", "normal"))
    assert default_limit(daemons("--hugetlbfs", tmpfs)) == without_pool


@on_tmpfs
def test_a_containers_terms_survive_even_while_it_is_empty(durable):
    name = "naïve/../" + "x" * 70
    created = durable.ask(Ask.CREATE_CONTAINER, name, quota=8 * MIB, group=os.getegid())
    assert created.status == Status.OK
    before = durable.container(name)
    durable.end()
    assert durable.start().container(name) == before
    with pytest.raises(tstage.ResourceExhausted, match="quota is 8 MiB"):
        durable.connect(name).empty(8 * MIB, "uint8")


def test_every_kind_of_hand_off_goes_on_with_no_broker(durable, peer):
    def echo():
        client = durable.connect()
        reader, answers = reader_of(client.feed("feed")), client.map("map")
        mutex, queue = client.mutex("turn"), client.queue("queue")
        yield
        for values in reader:
            with mutex.lock():
                answers.put(first(values), queue.get())

    client = durable.connect()
    feed, queue = client.feed("feed", ["int64"]), client.queue("queue", ["int64"])
    answers = client.map("map", ["int64"])
    other = peer(echo)
    other.result()
    durable.kill()
    other.resume()
    for number in range(200):
        feed.put([number])
        queue.put([-number])
        assert first(answers.get(number, timeout=PATIENCE)) == -number
    feed.finish()
    other.finish()


def test_a_call_that_needs_a_broker_waits_for_the_next(durable):
    client = durable.connect()
    identity = client.status()["clients"][0]["id"]
    durable.kill()
    growing = in_thread(filled, client, 3, LARGE)
    durable.start()
    assert numpy.asarray(growing.result(PATIENCE)).sum() == 3 * LARGE
    assert [entry["id"] for entry in client.status()["clients"]] == [identity]
    assert_works(client)


def test_a_call_fails_clearly_while_the_next_broker_is_absent_or_slow_and_loses_nothing(
    daemons, folder, tmpfs
):
    # The waits take 5 s, so they share a test. A client that gives up on a slow broker must not
    # close its new socket, which that broker would take for its death.
    slow = daemons("--hugetlbfs", tmpfs).start()
    os.link(slow.socket, folder / "absent")
    forsaken, client = tstage.connect(folder / "absent", container="other"), slow.connect()
    lock, passing = client.mutex("turn").lock(), client.queue("passing", ["int64"], ephemeral=True)
    slow.restart()
    opener = slow.connect()
    os.kill(slow.pid, signal.SIGSTOP)
    calls = {
        "no broker is listening": forsaken.status,
        "has not answered": client.status,
        "may be stopped": lambda: opener.queue("passing"),
    }
    for words, call in {words: in_thread(call) for words, call in calls.items()}.items():
        with pytest.raises(tstage.Unavailable, match=words):
            call.result(PATIENCE)
    os.kill(slow.pid, signal.SIGCONT)
    with pytest.raises(tstage.Timeout):
        slow.connect().mutex("turn").lock(timeout=0)
    assert client.status()["containers"][0]["clients_died"] == 0
    lock.consume()
    opener.status()  # the late open has been granted by now
    passing.close()
    assert names(client) == ["turn"]


def test_a_silent_live_client_keeps_its_lock_and_tensors_through_two_restarts(durable, peer):
    holder = peer(hold, durable)
    holder.result()
    os.kill(holder.pid, signal.SIGSTOP)
    durable.restart()
    durable.restart()
    client = durable.connect()
    assert [entry["pid"] for entry in client.status()["clients"]] == [holder.pid, os.getpid()]
    _others = [filled(client, 6, LARGE) for _ in range(4)]
    with pytest.raises(tstage.Timeout, match=str(holder.pid)):
        client.mutex("turn").lock(timeout=0)
    os.kill(holder.pid, signal.SIGCONT)
    assert holder.step()
    assert not client.mutex("turn").lock(timeout=0).owner_died


@pytest.mark.parametrize("when", ["between brokers", "later, without ever calling"])
def test_a_dead_client_of_the_last_broker_is_reaped(durable, peer, when):
    holder = peer(hold, durable)
    holder.result()
    client = durable.connect()
    waiting = in_thread(client.mutex("turn").lock)
    until_waiting(client, "turn")
    durable.kill()
    if when == "between brokers":
        holder.kill()
    durable.start()
    holder.kill()
    assert waiting.result(PATIENCE).owner_died
    until_memory_returns(client)
    assert durable.container()["clients_died"] == 1
    assert_works(client)


@on_tmpfs
def test_a_dead_client_of_the_last_broker_is_reaped_while_its_child_lives(durable, peer):
    def parent():
        _lock = durable.connect().mutex("turn").lock()
        yield leave_a_child()

    with orphaning(peer(parent)) as kill_parent:
        durable.restart()
        kill_parent()
        assert durable.connect().mutex("turn").lock(timeout=PATIENCE).owner_died


@on_tmpfs
@pytest.mark.parametrize("when", ["between brokers", "later, without ever calling"])
def test_a_client_that_closes_unheard_ends_its_objects_and_is_not_counted_dead(durable, when):
    client = durable.connect()
    held = [client.queue("passing", ["int64"], ephemeral=True), client.queue("lasting", ["int64"])]
    held.append(client.temporary_variable("scratch", 4, "int64"))
    durable.kill()
    if when != "between brokers":
        durable.start()
    client.close()
    held.clear()
    if when == "between brokers":
        durable.start()
    durable.until_clients(0)
    assert names(durable.connect()) == ["lasting"]
    assert durable.container()["clients_died"] == 0


@on_tmpfs
def test_a_shutdown_is_heard_by_the_next_broker_though_a_tensor_is_still_held(durable):
    client = durable.connect()
    _held = client.temporary_variable("scratch", 4, "int64")
    durable.kill()
    client.close()
    assert names(durable.start().connect()) == []


def test_a_stream_is_whole_and_in_order_through_restarts_at_random_moments(durable, peer):
    def produce():
        client = durable.connect()
        queue, stop = client.queue("stream"), numpy.asarray(client.variable("stop"))
        sizes, count = random.Random(1), 0
        while not stop[0]:
            queue.put([filled(client, count, int(2 ** sizes.uniform(0, 18)))])
            client.mutex(f"name {count}", ephemeral=True).close()
            count += 1
        queue.finish()
        return count

    client = durable.connect()
    reader = reader_of(client.queue("stream", ["int64"], capacity=8))
    stop = numpy.asarray(client.variable("stop", 1, "int64"))
    producer, moments, restarts = peer(produce), random.Random(2), 0
    for count, (tensor,) in enumerate(reader):
        assert (numpy.asarray(tensor) == count).all()
        if not stop[0] and moments.random() < 0.05:
            durable.restart()
            restarts += 1
            stop[0] = restarts == 20
    assert producer.finish() == count + 1
    assert durable.container()["clients_died"] == 0
    assert_works(client)


@pytest.mark.parametrize("point", ["object.destroyed", "object.unlisted"])
def test_a_destroy_that_a_dying_broker_carried_out_succeeds_once(daemons, tmpfs, point):
    program = ["env", f"TSTAGE_CRASH_AT={point}", BUILD / "tests/crash/crashing_tstaged"]
    dying = daemons("--hugetlbfs", tmpfs, program=program).start()
    client = dying.connect()
    client.mutex("turn").close()
    removing = in_thread(client.remove, "turn")
    assert dying.process.wait(PATIENCE) == -signal.SIGKILL
    successor = daemons("--hugetlbfs", tmpfs).start()
    removing.result(PATIENCE)
    successor.restart()
    with pytest.raises(tstage.NotFound):
        client.remove("turn")


def test_a_removed_container_does_not_come_back(durable, store):
    client = durable.connect()
    client.mutex("turn")
    durable.remove("job")
    tensor = filled(client, 8, LARGE)
    assert not list(store.iterdir())
    durable.restart()
    assert names(durable.connect()) == []
    with pytest.raises(tstage.Unavailable, match="is gone; connect again"):
        client.status()
    assert numpy.asarray(tensor).sum() == 8 * LARGE


@on_tmpfs
def test_region_numbers_are_not_given_again_after_a_restart(store, daemons):
    daemon = daemons("--hugetlbfs", store, "--max-memory", "16M").start()
    client, seen = daemon.connect(), []
    for mib in (9, 11, 13):
        client.empty(mib * MIB, "uint8")
        seen.append(region_files(store)[-1].name)
        daemon.restart()
    assert len(set(seen)) == 3


@on_tmpfs
def test_a_folder_serves_one_broker(durable, store, folder):
    status, message = refusal("--socket", folder / "second", "--hugetlbfs", store)
    assert status == 1 and "another broker is using" in message


def test_a_folder_of_the_wrong_kind_is_refused(store, folder):
    wrong = "normal" if os.path.ismount(store) else "huge"
    status, message = refusal("--socket", folder / "s", "--hugetlbfs", store, "--pages", wrong)
    assert status == 1 and f"--pages {wrong}" in message
