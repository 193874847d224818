"""Anonymous iterators, on sources that other processes fill."""

import numpy
import pytest
from support.processes import PATIENCE, in_thread, until
from support.tables import (
    bytes_in_use,
    drain,
    names,
    plain,
    reader_of,
    status_of,
    until_memory_returns,
    until_waiting,
)

import tstage


@pytest.fixture(params=["feed", "queue", "map"])
def new_source(request, client):
    options = {"feed": {"capacity": 16}, "queue": {}, "map": {"ordered": True}}[request.param]

    def create(name, dtypes=("int64",), **more):
        return getattr(client, request.param)(name, dtypes, **options, **more)

    return create


@pytest.fixture
def produce(peer):
    def run(source, numbers, finish=True):
        for number in numbers:
            source.put(*[number] * isinstance(source, tstage.Map), [number])
        if finish:
            source.finish()

    return lambda *args: peer(run, *args).finish()


def test_an_iterator_has_no_name_and_needs_a_make_of_its_own(client, new_source):
    made, unmade = reader_of(new_source("s")), client.iterator(["int64"])
    for read in (unmade.get_next, lambda: next(unmade)):
        with pytest.raises(tstage.FailedPrecondition, match="make"):
            read()
    with pytest.raises(tstage.Timeout):
        made.get_next(timeout=0)
    assert names(client) == ["s"]


def test_the_end_lasts(new_source, produce):
    source = new_source("s")
    iterator = reader_of(source)
    produce(source, range(5))
    assert drain(iterator) == [0, 1, 2, 3, 4]
    for _ in range(3):
        with pytest.raises(tstage.EndOfSequence):
            iterator.get_next()
    assert drain(iterator) == []
    source.destroy()
    with pytest.raises(tstage.EndOfSequence):
        iterator.get_next()


@pytest.mark.parametrize("taken", [1, "all"])
def test_a_make_midway_or_at_the_end_starts_the_new_source(new_source, produce, taken):
    first, second = new_source("first"), new_source("second")
    iterator = reader_of(first)
    produce(first, range(3))
    drain(iterator) if taken == "all" else iterator.get_next()
    iterator.make(second)
    produce(second, [10, 11])
    assert drain(iterator) == [10, 11]


@pytest.mark.parametrize(
    ("dtypes", "shapes"),
    [(["int32"], None), (["int64", "int64"], None), (["int64"], [(2,)]), (["int64"], [(-1,)])],
)
def test_a_make_with_other_components_fails_and_keeps_the_position(
    client, new_source, produce, dtypes, shapes
):
    source = new_source("s")
    iterator = client.iterator(["int64"], shapes=[()])
    iterator.make(source)
    produce(source, range(3))
    iterator.get_next()
    with pytest.raises(tstage.InvalidArgument, match="'other'"):
        iterator.make(new_source("other", dtypes, shapes=shapes))
    assert drain(iterator) == [1, 2]


@pytest.mark.parametrize(
    ("ours", "theirs"), [((-1, 3), (2, 3)), ((2, 3), (-1, -1)), (None, (2, 3)), ((2, 3), None)]
)
def test_unknown_sizes_on_either_side_match_anything(client, new_source, peer, ours, theirs):
    source = new_source("s", shapes=[theirs])
    iterator = client.iterator(["int64"], shapes=[ours])
    iterator.make(source)
    key = [0] * isinstance(source, tstage.Map)
    peer(source.put, *key, [numpy.zeros((2, 3), "int64")]).finish()
    assert iterator.get_next()[0].shape == (2, 3)


def test_an_iterator_outlives_the_handle_of_its_source(client, new_source, produce):
    with new_source("s") as source:
        iterator = reader_of(source)
        produce(source, [1])
    with pytest.raises(tstage.FailedPrecondition, match="closed"):
        iterator.make(source)
    assert drain(iterator) == [1]


def test_an_iterator_does_not_keep_a_destroyed_source_alive(client, new_source, produce):
    source = new_source("s")
    iterator = reader_of(source)
    produce(source, range(3), False)
    source.destroy()
    with pytest.raises(tstage.NotFound):
        iterator.get_next()
    until_memory_returns(client)


def test_only_a_feed_a_queue_or_an_ordered_map_of_the_container_is_a_source(broker, client):
    iterator = client.iterator(["int64"])
    elsewhere = broker.connect(container="other").queue("q", ["int64"])
    for wrong in (client.map("m", ["int64"]), client.mutex("x"), iterator, [1], "q", elsewhere):
        with pytest.raises(tstage.InvalidArgument):
            iterator.make(wrong)
    with pytest.raises(tstage.InvalidArgument, match="shard"):
        iterator.make(client.queue("q", ["int64"]), shard=(0, 2))


def test_a_source_may_come_from_another_client_of_the_container(broker, client):
    iterator = client.iterator(["int64"])
    with broker.connect() as other:
        queue = other.queue("q", ["int64"])
        queue.put([1])
        iterator.make(queue)
    assert plain(iterator.get_next()) == [1]


def test_an_iterator_on_a_map_goes_by_key(client, produce):
    table = client.map("m", ["int64"], ordered=True)
    produce(table, [5, -2, 9, 0])
    assert drain(reader_of(table)) == [-2, 0, 5, 9]


@pytest.mark.parametrize("new_source", ["queue", "map"], indirect=True)
def test_iterators_on_a_table_compete_and_may_write(new_source, peer, produce):
    def read():
        seen = []
        for (x,) in reader_of(source):
            assert not x.readonly
            seen += plain([x])
        return seen

    source = new_source("s", capacity=2)
    readers = [peer(read) for _ in range(3)]
    produce(source, range(500))
    assert sorted(n for reader in readers for n in reader.result()) == list(range(500))


@pytest.mark.parametrize("ending", ["drop", "close", "remake", "close the client", "kill"])
def test_an_iterator_is_freed_with_its_last_reference_or_its_process(client, peer, ending):
    feed = client.feed("f", ["int64"])

    def read():
        references = [reader_of(feed)] * 2
        references.pop()
        yield
        {
            "drop": references.clear,
            "close": lambda: references[0].close(),
            "remake": lambda: references[0].make(client.queue("q", ["int64"])),
            "close the client": client.close,
        }[ending]()
        yield

    reader = peer(read)
    reader.result()
    feed.put([1])
    assert bytes_in_use(client) == 8
    (reader.kill if ending == "kill" else reader.step)()
    until(lambda: status_of(client, "f")["readers"] == [])
    until_memory_returns(client)


def test_threads_may_share_one_iterator(client):
    feed = client.feed("f", ["int64"])
    iterator = reader_of(feed)
    readers = [in_thread(drain, iterator) for _ in range(3)]
    for number in range(1000):
        feed.put([number])
    feed.finish()
    assert sorted(n for reader in readers for n in reader.result(PATIENCE)) == list(range(1000))


def test_a_read_that_is_under_way_during_a_make_ends_on_its_own_source(client):
    feed, queue = client.feed("f", ["int64"]), client.queue("q", ["int64"])
    iterator = reader_of(feed)
    waiter = in_thread(iterator.get_next)
    until_waiting(client, "f")
    iterator.make(queue, timeout=PATIENCE)
    feed.put([1])
    queue.put([2])
    assert plain(waiter.result(PATIENCE) + iterator.get_next()) == [1, 2]
    assert status_of(client, "f")["readers"] == []
