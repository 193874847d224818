"""tstage.wait(), which waits for several sources at once."""

import os
import signal
import threading
import time

import pytest
from support.processes import PATIENCE, fd_count, in_thread, until
from support.tables import first, reader_of, status_of, until_waiting

import tstage


def table(kind, *key, through_iterator=False, **options):
    def build(client):
        opened = getattr(client, kind)("w", ["int64"], **options)
        source = reader_of(opened) if through_iterator else opened
        return source, lambda: opened.put(*key, [7])

    return build


def snapshot(client):
    opened = client.snapshot("w")
    return opened, lambda: opened.publish(7)


# Each builds an object named "w", and returns a source and a call that makes it ready.
SOURCES = {
    "queue": table("queue"),
    "map": table("map", 1),
    "iterator on a queue": table("queue", through_iterator=True),
    "iterator on a map": table("map", 1, through_iterator=True, ordered=True),
    "iterator on a feed": table("feed", through_iterator=True),
    "snapshot": snapshot,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_is_ready_once_another_process_gives_it_something(client, peer, kind):
    idle, (source, give) = client.queue("idle", ["int64"]), SOURCES[kind](client)
    assert tstage.wait([idle, source], timeout=0) == []
    waiter = in_thread(tstage.wait, [idle, source])
    until_waiting(client, "w")
    peer(give).result()
    assert waiter.result(PATIENCE) == tstage.wait([idle, source], timeout=0) == [source]
    assert status_of(client, "w")["waiters"] == status_of(client, "idle")["waiters"] == []


@pytest.mark.parametrize("ending", ["finish", "destroy", "close the client", "close the handle"])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_that_has_ended_is_ready(client, kind, ending):
    source, _ = SOURCES[kind](client)
    waiter = in_thread(tstage.wait, [source])
    until_waiting(client, "w")
    if ending == "finish" and kind != "snapshot":
        getattr(client, status_of(client, "w")["kind"])("w").finish()
    elif ending.startswith("close"):
        (client if ending.endswith("client") else source).close()
    else:
        client.remove("w")
    assert waiter.result(PATIENCE) == [source]
    if not ending.startswith("close"):
        assert tstage.wait([source], timeout=0) == [source]


def test_it_takes_nothing_and_answers_in_the_order_given(broker, client):
    other = broker.connect(container="other")
    queues = [(client, other)[n % 2].queue(f"q{n}", ["int64"]) for n in range(300)]
    for queue in queues[::-3]:
        queue.put([1])
    assert tstage.wait(iter(queues)) == queues[2::3]
    assert tstage.wait([queues[2], queues[0], queues[2]]) == [queues[2]] * 2
    assert sum(queue.size() for queue in queues) == 100


@pytest.mark.parametrize("position", [0, 151, 299])
def test_any_one_of_many_sources_in_two_containers_ends_the_wait(broker, client, position):
    other = broker.connect(container="other")
    queues = [(client, other)[n % 2].queue(f"q{n}", ["int64"]) for n in range(300)]
    waiter = in_thread(tstage.wait, queues)
    until_waiting(other, "q299")
    queues[position].put([1])
    assert waiter.result(PATIENCE) == [queues[position]]


def test_a_snapshot_is_ready_with_a_version_that_this_handle_has_not_read(client):
    ours, theirs = client.snapshot("s"), client.snapshot("s")
    for _ in range(2):
        ours.publish(None)
        assert tstage.wait([ours, theirs]) == [ours, theirs]
        ours.latest()
        assert tstage.wait([ours, theirs]) == [theirs]


def test_a_leased_tuple_is_not_ready_until_its_holder_dies(client, peer):
    def hold():
        with queue.lease():
            yield

    queue = client.queue("q", ["int64"])
    queue.put([7])
    queue.finish()
    holder = peer(hold)
    holder.result()
    waiter = in_thread(tstage.wait, [queue])
    until_waiting(client, "q")
    holder.kill()
    assert waiter.result(PATIENCE) == [queue]
    assert first(queue.get(timeout=0)) == 7


@pytest.mark.parametrize("count", [0, 2])
def test_a_timeout_gives_an_empty_list_no_sooner_than_asked(client, count):
    started = time.monotonic()
    assert tstage.wait([client.queue("q", ["int64"])] * count, timeout=0.03) == []
    assert time.monotonic() - started >= 0.03


def test_ctrl_c_ends_the_wait_and_leaves_nothing(client, peer):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        queue.size()
        before = fd_count(), threading.active_count()
        with pytest.raises(KeyboardInterrupt) as kept_traceback:
            tstage.wait([queue])
        assert (fd_count(), threading.active_count()) == before, kept_traceback
        return status_of(client, "w")["waiters"]

    queue = client.queue("w", ["int64"])
    waiter = peer(interrupted)
    until_waiting(client, "w")
    os.kill(waiter.pid, signal.SIGINT)
    assert waiter.result() == []


def test_a_killed_waiter_leaves_nothing(client, peer):
    waiter = peer(tstage.wait, [client.queue("w", ["int64"])])
    until_waiting(client, "w")
    waiter.kill()
    until(lambda: status_of(client, "w")["waiters"] == [])


def test_what_cannot_be_waited_for_is_refused(client):
    queue, unmade = client.queue("q", ["int64"]), client.iterator(["int64"])
    for sources, message in [
        (queue, r"write \[x\] for one"),
        (reader_of(queue), r"write \[x\] for one"),
        (None, "must be a list"),
        ([], "would never end"),
        ([queue, "q"], "not 'q'"),
        ([client.mutex("x")], "not <tstage.Mutex"),
        ([client.feed("f", ["int64"])], "wait for an iterator on it"),
    ]:
        with pytest.raises(tstage.InvalidArgument, match=message):
            tstage.wait(sources)
    with pytest.raises(tstage.InvalidArgument, match="timeout"):
        tstage.wait([queue], timeout=-1)
    queue.close()
    for source in (queue, unmade):
        with pytest.raises(tstage.FailedPrecondition):
            tstage.wait([source])
