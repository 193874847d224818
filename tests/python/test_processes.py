"""Many producers and consumers, fork, and references that travel by pickle."""

import copy
import multiprocessing
import os
import pickle
import signal

import numpy
import pytest
from support.processes import PATIENCE, in_thread, until
from support.tables import (
    bytes_in_use,
    drain,
    filled,
    names,
    plain,
    reader_of,
    until_memory_returns,
)

import tstage


@pytest.mark.parametrize("workers", ["processes", "threads"])
@pytest.mark.parametrize("kind", ["queue", "map", "ordered map"])
def test_many_producers_and_consumers_deliver_every_tuple_once_and_whole(
    client, peer, workers, kind
):
    sides, each = 4, 1500
    limits = {"capacity": 8, "memory_limit": "64K"}
    if kind == "queue":
        table = client.queue("t", ["int64", "int64"], **limits)
    else:
        table = client.map("t", ["int64", "int64"], ordered=kind != "map", **limits)

    def produce(first):
        for number in range(first, first + each):
            values = [number, filled(client, number, number % 700)]
            table.put(*[number] * (kind != "queue"), values)

    def consume():
        seen = []
        while True:
            try:
                label, body = table.get() if kind == "queue" else table.pop()[1]
            except tstage.EndOfSequence:
                return seen
            seen += plain([label])
            assert body.shape == (seen[-1] % 700,) and (numpy.asarray(body) == seen[-1]).all()

    start = peer if workers == "processes" else in_thread
    consumers = [start(consume) for _ in range(sides)]
    for producer in [start(produce, side * each) for side in range(sides)]:
        producer.result()
    table.finish()
    received = [consumer.result() for consumer in consumers]
    assert sorted(number for seen in received for number in seen) == list(range(sides * each))
    if kind == "queue":
        assert all(sorted(seen, key=lambda n: n // each) == sorted(seen) for seen in received)
    until_memory_returns(client)


def test_separate_producers_fill_each_tuple_for_a_reader_that_goes_in_order(client, peer):
    table = client.map("t", ["int64", "int64"], memory_limit=64, ordered=True)

    def produce(index, keys):
        for key in keys:
            table.put(key, [key * (index + 1)], indices=[index])

    for index in (0, 1):
        for shard in (0, 1):
            peer(produce, index, range(shard, 500, 2))
    received = [plain(table.get(key, timeout=PATIENCE)) for key in range(500)]
    assert received == [[key, 2 * key] for key in range(500)]


def test_threads_that_race_to_put_one_tensor_move_it_once(client):
    queue = client.queue("q", ["int64"], capacity=1)
    queue.put([0])
    x = filled(client, 7)
    puts = [in_thread(queue.put, [x]) for _ in range(3)]
    assert plain(queue.get() + queue.get(timeout=PATIENCE)) == [0, [7] * 4]
    outcomes = sorted(type(put.exception(PATIENCE)).__name__ for put in puts)
    assert outcomes == ["FailedPrecondition", "FailedPrecondition", "NoneType"]
    assert queue.size() == 0


def test_a_killed_process_leaves_its_puts_and_gives_back_the_rest(client, peer):
    queue = client.queue("q", ["int64"])

    def work():
        queue.put([filled(client, 1)])
        queue.put([filled(client, 2)])
        held = [filled(client, 3, 100_000), queue.get(), queue.peek(0)]
        yield len(held)

    worker = peer(work)
    worker.result()
    worker.kill()
    until(lambda: bytes_in_use(client) == 32)
    (x,) = queue.get()
    assert (plain([x]), x.readonly) == ([[2] * 4], False)
    assert client.status()["containers"][0]["tuples_lost"] == 1


def test_a_forked_child_reconnects_as_a_client_of_its_own(client, peer):
    queue = client.queue("q", ["int64"])

    def child():
        queue.put([filled(client, 7)])
        grandchild = os.fork()
        if grandchild == 0:
            queue.put([8])
            os._exit(0)
        os.waitpid(grandchild, 0)
        yield

    forked = peer(child)
    forked.result()
    until(lambda: {c["pid"] for c in client.status()["clients"]} == {os.getpid(), forked.pid})
    assert plain(queue.get() + queue.get()) == [[7] * 4, 8]


def test_a_child_that_drops_what_it_inherited_releases_nothing_of_its_parents(client, peer):
    mutex, feed = client.mutex("x"), client.feed("f", ["int64"], ephemeral=True)
    held = [filled(client, 7), mutex.lock(), reader_of(feed)]
    held += [client.temporary_variable("t", 4, "int64"), numpy.from_dlpack(filled(client, 8))]

    def child():
        borrowed = plain(held[:1])
        held.clear()
        feed.close()
        client.close()
        return borrowed

    assert peer(child).finish() == [[7] * 4]
    assert (bytes_in_use(client), names(client)) == (96, ["f", "t", "x"])
    with pytest.raises(tstage.Timeout):
        mutex.lock(timeout=0)
    feed.put([1], timeout=0)
    assert plain(held[2].get_next()) == [1]


def test_a_child_that_puts_an_inherited_tensor_copies_it(client, peer):
    queue, x = client.queue("q", ["int64"]), filled(client, 7)
    peer(queue.put, [x]).finish()
    numpy.asarray(x)[:] = 0
    assert plain(queue.get()) == [[7] * 4]


def test_an_inherited_lock_or_iterator_cannot_be_used_in_the_child(client, peer):
    lock, iterator = client.mutex("x").lock(), reader_of(client.feed("f", ["int64"]))
    for call in (lock.consume, lock.share, lock.transfer, iterator.get_next):
        with pytest.raises(tstage.FailedPrecondition):
            peer(call).finish()
    lock.consume()


@pytest.mark.slow
def test_a_fork_is_safe_while_other_threads_are_in_calls(client, peer):
    busy, result = client.queue("busy", ["int64"], capacity=1), client.queue("result", ["int64"])

    def churn():
        with pytest.raises(tstage.FailedPrecondition):
            while True:
                busy.put([filled(client, 1, 50_000)])
                client.status()

    threads = [in_thread(churn), in_thread(lambda: sum(1 for _ in reader_of(busy)))]
    for number in range(20):
        peer(lambda n: result.put([filled(client, n, ())]), number).finish()
    busy.finish()
    result.finish()
    for thread in threads:
        thread.result(PATIENCE)
    assert drain(reader_of(result)) == list(range(20))


def test_a_dead_parent_is_noticed_while_its_child_lives(client, peer):
    mutex = client.mutex("x")

    def parent():
        with mutex.lock():
            child = os.fork()
            while child == 0:
                signal.pause()
            yield child

    holder = peer(parent)
    child = holder.result()
    try:
        os.kill(holder.pid, signal.SIGKILL)
        assert mutex.lock(timeout=PATIENCE).owner_died
    finally:
        os.kill(child, signal.SIGKILL)


def use_references(client, queue, table, feed, mutex, variable):
    with mutex.lock():
        numpy.asarray(variable)[:] = 5
    x = filled(client, 7)
    queue.put([x])
    table.put(1, [x.spent])
    feed.put([9])
    feed.finish()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_clients_objects_and_variables_reach_a_child_of_any_start_method(broker, method):
    with broker.connect(container="not the default") as client:
        queue, table = client.queue("q", ["int64"]), client.map("m", ["bool"], ephemeral=True)
        feed, variable = client.feed("f", ["int64"]), client.temporary_variable("v", 2, "int64")
        reader = reader_of(feed)
        arguments = (client, queue, table, feed, client.mutex("x"), variable)
        child = multiprocessing.get_context(method).Process(target=use_references, args=arguments)
        child.start()
        child.join(PATIENCE)
        child.kill()
        assert child.exitcode == 0
        assert plain([*queue.get(), *table.get(1), variable]) == [[7] * 4, True, [5, 5]]
        assert drain(reader) == [9]


def test_equal_references_share_one_client_until_it_is_closed_or_dropped(client):
    queue = client.queue("q", ["int64"])
    first, second = copy.deepcopy(queue), pickle.loads(pickle.dumps(client))
    assert first.client is second is not client
    second.close()
    assert pickle.loads(pickle.dumps(queue)).size() == 0
    del first, second
    until(lambda: len(client.status()["clients"]) == 1)


def test_a_reference_to_a_removed_mutex_or_variable_creates_nothing(client):
    references = [pickle.dumps(client.mutex("x")), pickle.dumps(client.variable("v", 1, "int8"))]
    client.remove("x")
    client.remove("v")
    for reference in references:
        with pytest.raises(tstage.NotFound):
            pickle.loads(reference)
    assert names(client) == []


def test_what_cannot_be_pickled_names_the_way_to_hand_it_over(broker, client):
    remedies = {
        "put": filled(client, 1),
        "transfer": client.mutex("x").lock(),
        "source": client.iterator(["int8"]),
        "socket": broker,
    }
    for remedy, thing in remedies.items():
        for duplicate in (pickle.dumps, copy.copy):
            with pytest.raises(TypeError, match=remedy):
                duplicate(thing)
