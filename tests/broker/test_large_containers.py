"""What one container holds, or asks for, costs the others nothing. tests/bench has the times."""

import mmap
import resource
import struct

import numpy
import pytest
from support.pages import GIB, MIB
from support.processes import PATIENCE, in_thread, stopped, until
from support.tables import bytes_in_use, filled, first, reader_of, status_of

import tstage

from .support import assert_works
from .wire import Ask, Status, Wire, request

TUPLES = 200_000
TASK_PROGRESS = 1160  # in the root; it counts the slices of the container's requests
LARGE_POOL = 4


def fill(client, count=TUPLES):
    table = client.map("map", ["int64"])
    for key in range(count):
        table.put(key, [key])
    return table


def mapped(daemon):
    """Without a survey of the large container."""
    with daemon.connect("other") as other:
        return other.status()["broker"]["bytes_mapped"] - 2 * MIB


def test_the_status_of_a_large_container_is_exact_and_takes_many_slices(daemon, peer):
    def hold():
        _held = filled(daemon.connect(), 1, 1000)
        yield

    client = daemon.connect()
    fill(client)
    holder = peer(hold)
    holder.result()
    with Wire(daemon.socket) as wire:
        reply = wire.ask(Ask.ATTACH, "job")
        with mmap.mmap(reply.fds[0], reply.bytes) as root:
            (before,) = struct.unpack_from("=Q", root, TASK_PROGRESS)
            status = client.status()
            assert struct.unpack_from("=Q", root, TASK_PROGRESS)[0] - before > 1
    assert status["bytes_in_use"] == 8 * TUPLES + 8000
    assert [entry["bytes_held"] for entry in status["clients"]] == [0, 8000, 0]
    holder.kill()
    until(lambda: bytes_in_use(client) == 8 * TUPLES)
    assert status_of(client, "map")["bytes"] == 8 * TUPLES
    client.check()


def test_memory_returns_from_beside_and_from_inside_a_large_map(daemon):
    client = daemon.connect()
    table = fill(client)
    full = mapped(daemon)
    client.empty(64 * MIB, "uint8")
    for key in range(TUPLES // 2, TUPLES):
        table.get(key)
    until(lambda: mapped(daemon) < 0.7 * full)
    table.destroy()
    until(lambda: mapped(daemon) <= 4 * MIB)
    assert_works(client)


def test_a_destroyed_map_makes_room_for_the_very_next_allocation_anywhere(daemons):
    daemon = daemons("--max-memory", "96M").start()
    client, other = daemon.connect(), daemon.connect("other")
    table = fill(client)
    with pytest.raises(tstage.ResourceExhausted, match=r"1.5 MiB by map 'map'"):
        client.empty(80 * MIB, "uint8")
    table.destroy()
    assert other.empty(80 * MIB, "uint8").nbytes == 80 * MIB


def test_a_few_released_tensors_among_many_make_room_for_the_very_next_allocation(daemons):
    daemon = daemons("--max-memory", "64M").start()
    client, other = daemon.connect(), daemon.connect("other")
    kept, few, before = [], [], 0
    while len(kept) < 100_000 or mapped(daemon) == before:
        kept += few
        before = mapped(daemon)
        few = [client.empty(8, "uint8") for _ in range(2000)]
    wanted = 61 * MIB - before
    for _ in range(2):
        with pytest.raises(tstage.ResourceExhausted):
            other.empty(wanted, "uint8")
    few.clear()
    assert other.empty(wanted, "uint8").nbytes == wanted


def test_a_running_check_gets_no_allocation_refused(daemons, peer):
    def keep_checking():
        yield
        while True:
            client.check()

    daemon = daemons("--max-memory", "80M").start()
    client, other = daemon.connect(), daemon.connect("other")
    fill(client, 50_000)
    checker = peer(keep_checking)
    checker.result()
    checker.resume()
    for allocator in [client, other] * 10:
        assert allocator.empty(40 * MIB, "uint8").nbytes == 40 * MIB


def test_a_dead_readers_long_backlog_is_dropped(client, peer):
    def read_nothing():
        _reader = reader_of(feed)
        yield

    feed = client.feed("feed", ["int64"], capacity=20_000)
    reader = peer(read_nothing)
    reader.result()
    for number in range(20_000):
        feed.put([number])
    reader.kill()
    until(lambda: bytes_in_use(client) == 0)
    client.check()


def test_a_check_of_a_large_container_that_is_in_use_finds_nothing_wrong(client, peer):
    def churn():
        for number in range(10**9):
            table.put(TUPLES + number, [filled(client, 0, 1 + number % 999)])
            table.get(number % TUPLES if number < TUPLES else number)
            queue.put([number])
            queue.get()
            if number == 0:
                yield

    table, queue = fill(client), client.queue("queue", ["int64"])
    for number in range(30_000):
        queue.put([number])
    worker = peer(churn)
    worker.result()
    worker.resume()
    for _ in range(3):
        client.check(timeout=PATIENCE)
    assert status_of(client, "queue")["gets"] > 1


def ask_for(wire, nbytes, serial=1):
    fields = {"units": nbytes // 256, "pool": LARGE_POOL, "regions_seen": 1, "serial": serial}
    wire.send(request(Ask.GROW, **fields))


@pytest.mark.parametrize("container", ["job", "other"])
def test_a_small_growth_overtakes_a_large_one(daemons, container):
    daemon = daemons("--max-memory", "2G", "--pages", "normal").start()
    with Wire(daemon.socket) as large, Wire(daemon.socket) as small:
        large.ask(Ask.ATTACH, "job")
        small.ask(Ask.ATTACH, container)
        with stopped(daemon.pid):
            ask_for(large, GIB)
            ask_for(small, 9 * MIB)
            small.send(request(Ask.REGION, id=2 if container == "other" else 3, serial=2))
        assert small.receive().status == Status.NOT_FOUND
        assert small.receive().status == Status.OK
        assert max(region["bytes"] for region in daemon.status()["regions"]) == 10 * MIB
        assert large.receive().status == Status.OK


def test_a_puts_timeout_holds_while_it_waits_for_the_broker(daemon):
    client = daemon.connect()
    queue, value = client.queue("work", ["uint8"]), numpy.ones(20 * MIB, "uint8")
    with stopped(daemon.pid):
        with pytest.raises(tstage.Timeout, match=r"queue 'work'.*50 ms waiting for memory"):
            queue.put([value], timeout=0.05)
        # Behind another thread's request, too.
        waiting = in_thread(client.empty, 30 * MIB, "uint8")
        with pytest.raises(tstage.Timeout, match="waiting for memory"):
            queue.put([value], timeout=0.05)
    assert waiting.result(PATIENCE).nbytes == 30 * MIB
    queue.put([value], timeout=0)

    reader = daemon.connect().queue("work")
    with stopped(daemon.pid), pytest.raises(tstage.Timeout, match="waiting for memory"):
        reader.get(timeout=0.05)
    assert numpy.asarray(reader.get(timeout=0)[0]).all()
    assert queue.size() == 0


@pytest.mark.parametrize("kept", [[0], [1], [2], [0, 2], [0, 1, 2], []], ids=str)
def test_a_tuple_is_lost_once_whichever_of_its_parts_were_still_held(client, peer, kept):
    def take():
        _held = [[values[i] for i in kept] for values in (queue.get() for _ in range(3))]
        _alone = table.get(1, indices=[1])
        yield

    queue, table = client.queue("queue", ["int64"] * 3), client.map("map", ["int64"] * 2)
    table.put(1, [1, 2])
    for number in range(4):
        queue.put([number] * 3)
    taker = peer(take)
    taker.result()
    taker.kill()
    until(lambda: client.status()["containers"][0]["clients_died"] == 1)
    assert client.status()["containers"][0]["tuples_lost"] == (4 if kept else 1)
    assert first(queue.get()) == 3


def test_an_object_takes_under_a_kib_of_the_brokers_own_memory(daemon):
    client = daemon.connect()
    before = daemon.private_kib()
    for number in range(4000):
        client.queue(str(number), ["int64"]).close()
    assert daemon.private_kib() - before < 4000


def test_a_limit_on_the_size_of_files_is_named(daemon):
    client = daemon.connect()
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    for needs_a_region in (lambda: client.empty(4 * MIB, "uint8"), lambda: daemon.connect("new")):
        with pytest.raises(tstage.ResourceExhausted, match="size is 1 MiB; raise ulimit -f"):
            needs_a_region()
