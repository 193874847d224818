"""Feeds with late, slow, sharded and killed readers, and with producers that die."""

import numpy
import pytest
from support.processes import PATIENCE, in_thread, until
from support.tables import (
    address,
    bytes_in_use,
    drain,
    filled,
    plain,
    reader_of,
    status_of,
    until_memory_returns,
    until_waiting,
)

import tstage


def read_all(feed, shard=(0, 1)):
    return drain(reader_of(feed, shard=shard))


def read_when_told(feed):
    iterator = reader_of(feed)
    yield
    return drain(iterator), iterator.skipped


def put_all(feed, numbers):
    for number in numbers:
        feed.put([number], timeout=PATIENCE)


def test_every_reader_gets_every_tuple_in_order(client, peer):
    feed = client.feed("f", ["int64"])
    readers = [peer(read_all, feed) for _ in range(4)]
    feed.wait_for_readers(4, timeout=PATIENCE)
    put_all(feed, range(2000))
    feed.finish()
    assert [reader.result() for reader in readers] == [list(range(2000))] * 4
    until_memory_returns(client)


def test_readers_agree_on_the_order_of_several_producers(client, peer):
    feed = client.feed("f", ["int64"])
    readers = [peer(read_all, feed) for _ in range(3)]
    feed.wait_for_readers(3, timeout=PATIENCE)
    for producer in [peer(put_all, feed, range(first, 1500, 3)) for first in range(3)]:
        producer.finish()
    feed.finish()
    first, *others = [reader.result() for reader in readers]
    assert sorted(first) == list(range(1500)) and others == [first, first]


def test_eight_readers_share_one_stored_copy_and_cannot_write_it(client):
    feed = client.feed("f", ["int64"])
    readers = [reader_of(feed) for _ in range(8)]
    x = filled(client, 7, 100_000)
    where = address(x)
    feed.put([x])
    got = [reader.get_next()[0] for reader in readers]
    assert {(address(each), each.readonly) for each in got} == {(where, True)}
    assert bytes_in_use(client) == 800_000
    numpy.from_dlpack(got[0])[:] = 0
    del got[1:]
    assert (numpy.asarray(got[0]) == 7).all()
    got.clear()
    assert bytes_in_use(client) == 0


def test_a_late_reader_gets_what_is_put_after_its_make(client, peer):
    feed = client.feed("f", ["int64"], capacity=8)
    early = reader_of(feed)
    put_all(feed, range(3))
    late = peer(read_all, feed)
    feed.wait_for_readers(2, timeout=PATIENCE)
    put_all(feed, range(3, 6))
    assert feed.size() == 6
    feed.finish()
    assert (drain(early), late.result(), read_all(feed)) == (list(range(6)), [3, 4, 5], [])


def test_shards_split_the_feed_by_tuple_number(client, peer):
    feed = client.feed("f", ["int64"])
    shards = [(0, 3), (1, 3), (1, 2), (0, 1)]
    readers = [peer(read_all, feed, shard) for shard in shards]
    feed.wait_for_readers(4, timeout=PATIENCE)
    put_all(feed, range(100))
    feed.finish()
    assert [reader.result() for reader in readers] == [list(range(i, 100, n)) for i, n in shards]


def test_a_late_shard_counts_from_the_start_of_the_feed_and_unread_shards_are_not_kept(client):
    feed = client.feed("f", ["int64"], capacity=8)
    first = reader_of(feed, shard=(0, 3))
    put_all(feed, range(4))
    late = reader_of(feed, shard=(2, 3))
    put_all(feed, range(4, 9))
    feed.finish()
    assert (drain(first), drain(late), bytes_in_use(client)) == ([0, 3, 6], [5, 8], 0)


@pytest.mark.parametrize("shard", [(2, 2), (-1, 2), (0, 0), (0,), 1, (0.0, 1)])
def test_a_bad_shard_is_refused(client, shard):
    with pytest.raises(tstage.InvalidArgument, match="shard"):
        reader_of(client.feed("f", ["int64"]), shard=shard)


def test_a_slow_reader_holds_the_producer_back_and_no_reader_gets_the_refused_tuple(client, peer):
    feed = client.feed("f", ["int64"], capacity=3)
    slow, fast = peer(read_when_told, feed), peer(read_all, feed)
    slow.result()
    feed.wait_for_readers(2, timeout=PATIENCE)
    put_all(feed, range(3))
    with pytest.raises(tstage.Timeout):
        feed.put([-1], timeout=0.02)
    slow.resume()
    put_all(feed, range(3, 10))
    feed.finish()
    assert (slow.result(), fast.result()) == ((list(range(10)), 0), list(range(10)))


def test_a_slow_reader_of_a_skipping_feed_loses_its_oldest_and_the_loss_is_counted(client, peer):
    feed = client.feed("f", ["int64"], capacity=3, slow="skip")
    slow, fast = peer(read_when_told, feed), reader_of(feed)
    slow.result()
    for number in range(10):
        feed.put([number], timeout=0)
        assert plain(fast.get_next()) == [number]
    feed.finish()
    assert (status_of(client, "f")["skipped"], bytes_in_use(client)) == (7, 24)
    assert (slow.step(), fast.skipped) == (([7, 8, 9], 7), 0)


def test_a_skip_never_takes_a_tuple_that_the_reader_holds(client):
    feed = client.feed("f", ["int64"], capacity=1, slow="skip")
    reader = reader_of(feed)
    feed.put([filled(client, 7)])
    held = reader.get_next()
    for number in range(50):
        feed.put([filled(client, number)])
    assert (plain(held + reader.get_next()), reader.skipped) == ([[7] * 4, [49] * 4], 49)
    reader.make(feed)
    assert reader.skipped == 0


def test_without_readers_a_put_waits_or_is_dropped(client, peer):
    skipping = client.feed("skipping", ["int64"], slow="skip")
    skipping.put([filled(client, 1)], timeout=0)
    assert (skipping.size(), bytes_in_use(client)) == (0, 0)

    blocking = client.feed("blocking", ["int64"])
    peer(blocking.put, [1])
    until_waiting(client, "blocking")
    assert plain(reader_of(blocking).get_next(timeout=PATIENCE)) == [1]


def test_killing_the_reader_that_holds_the_producer_back_lets_it_go_on(client, peer):
    def produce():
        put_all(feed, range(20))
        feed.finish()

    feed = client.feed("f", ["int64"])
    stuck, healthy = peer(read_when_told, feed), peer(read_all, feed)
    feed.wait_for_readers(2, timeout=PATIENCE)
    peer(produce)
    until(lambda: "room" in [waiter["for"] for waiter in status_of(client, "f")["waiters"]])
    stuck.kill()
    assert healthy.result() == list(range(20))
    until_memory_returns(client)


def test_four_trainers_one_late_one_slow_and_one_killed_share_each_batch(client, peer):
    feed = client.feed("f", ["int64"])

    def train(pause_at=None):
        seen = []
        for (batch,) in reader_of(feed):
            (number,) = set(numpy.asarray(batch).tolist())
            seen.append(number)
            if number == pause_at:
                yield
        return seen

    def load(numbers):
        for number in numbers:
            feed.put([filled(client, number, 1000)], timeout=PATIENCE)

    steady, slow, killed = peer(train), peer(train, 50), peer(train, 20)
    feed.wait_for_readers(3, timeout=PATIENCE)
    load(range(23))
    killed.result()
    killed.kill()
    load(range(23, 55))
    slow.result()
    late = peer(train)
    feed.wait_for_readers(3, timeout=PATIENCE)
    slow.resume()
    load(range(55, 100))
    feed.finish()
    assert steady.result() == slow.result() == list(range(100))
    assert late.result() == list(range(55, 100))
    assert status_of(client, "f")["puts"] == 100
    until_memory_returns(client)


@pytest.mark.parametrize("ending", ["kill", "close"])
def test_readers_drain_a_feed_whose_last_producer_left_and_then_get_an_error(client, peer, ending):
    feed = client.feed("f", ["int64"])
    reader = reader_of(feed)

    def produce(number):
        feed.put([number])
        yield
        client.close()
        yield

    producers = [peer(produce, number) for number in (1, 1)]
    for producer in producers:
        producer.result()
    producers[0].kill()
    until(lambda: len(status_of(client, "f")["producers"]) == 1)
    assert plain(reader.get_next()) == [1]
    (producers[1].kill if ending == "kill" else producers[1].step)()
    until(lambda: status_of(client, "f")["producers"] == [])
    assert plain(reader.get_next()) == [1]
    with pytest.raises(tstage.Unavailable, match="producer"):
        drain(reader)


def test_a_producers_death_wakes_readers_and_a_new_producer_carries_on(client, peer):
    feed = client.feed("f", ["int64"])

    def read():
        iterator = reader_of(feed)
        with pytest.raises(tstage.Unavailable):
            iterator.get_next()
        yield
        return drain(iterator)

    def produce():
        yield feed.wait_for_readers(1)

    reader, producer = peer(read), peer(produce)
    producer.result()
    until_waiting(client, "f")
    producer.kill()
    reader.result()
    feed.put([1])
    feed.finish()
    assert reader.step() == [1]


def test_a_reader_waits_out_each_restart_of_its_producer_and_misses_nothing(client, peer):
    feed = client.feed("f", ["int64"])
    reader = reader_of(feed)

    def produce(number):
        feed.put([number])
        yield

    for number in range(3):
        waiting = in_thread(reader.wait_for_producer)
        until_waiting(client, "f")
        assert status_of(client, "f")["waiters"][0]["for"] == "producer"
        producer = peer(produce, number)
        assert waiting.result(PATIENCE) is None
        producer.result()
        assert reader.get_next() == [number]
        reader.wait_for_producer(timeout=0)
        producer.kill()
        with pytest.raises(tstage.Unavailable):
            reader.get_next()


@pytest.mark.parametrize("event", ["a producer that has put nothing", "finish"])
def test_the_wait_for_a_producer_ends_without_a_tuple(client, event):
    feed = client.feed("f", ["int64"])
    reader = reader_of(feed)
    waiting = in_thread(reader.wait_for_producer)
    until_waiting(client, "f")
    feed.finish() if event == "finish" else feed.wait_for_readers(1)
    waiting.result(PATIENCE)
    with pytest.raises(tstage.EndOfSequence if event == "finish" else tstage.Timeout):
        reader.get_next(timeout=0)
    reader.wait_for_producer(timeout=0)


def test_a_producer_that_came_and_went_ends_the_wait_of_those_it_left_a_tuple(broker, client):
    feed = client.feed("f", ["int64"])
    even, odd = (reader_of(feed, shard=(index, 2)) for index in range(2))
    with broker.connect() as other:
        other.feed("f").put([0])
    until(lambda: status_of(client, "f")["producers"] == [])
    even.wait_for_producer(timeout=0)
    assert even.get_next() == [0]
    for reader in (even, odd):
        with pytest.raises(tstage.Timeout, match="producer"):
            reader.wait_for_producer(timeout=0)


def test_only_a_feeds_own_open_reader_can_wait_for_a_producer(client, peer):
    reader = client.iterator(["int64"])
    with pytest.raises(tstage.FailedPrecondition, match="no source"):
        reader.wait_for_producer()
    for source in (client.queue("q", ["int64"]), client.map("m", ["int64"], ordered=True)):
        reader.make(source)
        with pytest.raises(tstage.InvalidArgument, match="only a feed"):
            reader.wait_for_producer()
    reader.make(client.feed("f", ["int64"]))
    with pytest.raises(tstage.FailedPrecondition, match="parent"):
        peer(reader.wait_for_producer).result()
    with pytest.raises(TypeError, match="keyword-only"):
        reader.wait_for_producer(0)
    reader.close()
    with pytest.raises(tstage.FailedPrecondition, match="closed"):
        reader.wait_for_producer()
