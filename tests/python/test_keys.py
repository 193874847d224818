"""Asking a map for its keys, and discarding one."""

import itertools
import random

import numpy
import pytest
from support.processes import PATIENCE, in_thread, stopped, until
from support.tables import bytes_in_use, plain, status_of, until_waiting

import tstage

SMALLEST, LARGEST = -(2**63), 2**63 - 1
STRETCH = 1024  # the keys that keys() reads under one hold of the lock
CALLS = [lambda table: 1 in table, tstage.Map.keys, lambda table: table.discard(1)]


@pytest.fixture(params=[False, True], ids=["map", "ordered map"])
def table(request, client):
    return client.map("m", ["int64", "int64"], ordered=request.param)


def fill(table, keys):
    for key in keys:
        table.put(key, [key, key])


def test_keys_of_any_sign_and_size_are_found_listed_in_order_and_discarded(client, table):
    keys = [SMALLEST, SMALLEST + 1, -(2**32), -1, 0, 1, 16, 2**32, LARGEST - 1, LARGEST]
    assert (table.keys(), 0 in table, table.discard(0)) == ([], False, False)
    fill(table, keys[::2] + keys[1::2])
    assert not any(key in table for key in (SMALLEST + 2, -2, 2, 17, 2**33, LARGEST - 2))
    while keys:
        assert table.keys() == keys
        key = keys.pop(len(keys) // 2)
        assert (key in table, table.contains(numpy.int64(key), timeout=0)) == (True, True)
        assert (table.discard(key), table.discard(key), key in table) == (True, False, False)
    assert (table.size(), bytes_in_use(client)) == (0, 0)


@pytest.mark.parametrize("count", [STRETCH - 1, STRETCH, STRETCH + 1, 3 * STRETCH])
def test_a_long_list_is_whole_wherever_its_stretches_end(table, count):
    draw = random.Random(count)
    scattered = sorted(draw.getrandbits(64) + SMALLEST for _ in range(count))
    for keys in (scattered, range(LARGEST - count + 1, LARGEST + 1), range(-count + 1, 1)):
        fill(table, keys)
        assert table.keys() == list(keys)
        table.clear()


def test_an_incomplete_tuple_is_not_listed_but_is_discarded(client, table):
    table.put(1, [7], indices=[0])
    assert (1 in table, table.keys(), table.discard(1)) == (False, [], True)
    table.put(1, [8], indices=[1])
    assert (table.size(), table.incomplete_size()) == (0, 1)
    table.put(1, [9], indices=[0])
    assert table.peek(1) == [9, 8]

    table.put(1, [10], indices=[0])
    assert (table.size(), table.incomplete_size(), table.discard(1)) == (1, 1, True)
    assert (table.size(), table.incomplete_size(), bytes_in_use(client)) == (0, 0, 0)


def test_a_partly_taken_tuple_stays_until_its_rest_is_taken_or_discarded(client, table):
    fill(table, [1, 2])
    for key in (1, 2):
        table.get(key, indices=[0])
    assert (1 in table, table.keys()) == (True, [1, 2])
    table.get(1, indices=[1])
    assert (1 in table, table.keys(), table.discard(2)) == (False, [2], True)
    assert (status_of(client, "m")["bytes"], bytes_in_use(client)) == (0, 0)


def test_a_discard_spares_a_peek_and_its_key_can_be_put_again(client, table):
    fill(table, [1])
    peeked = table.peek(1)
    table.discard(1)
    table.put(1, [2, 2])
    assert (plain(peeked), table.get(1)) == ([1, 1], [2, 2])
    del peeked
    assert bytes_in_use(client) == 0


@pytest.mark.parametrize("limit", [{"capacity": 1}, {"memory_limit": 8}], ids=str)
def test_a_discard_wakes_a_put_that_waits_for_room(client, limit):
    table = client.map("m", ["int64"], **limit)
    table.put(1, [1])
    waiting = in_thread(table.put, 2, [2])
    until_waiting(client, "m")
    table.discard(1)
    waiting.result(PATIENCE)
    assert table.keys() == [2]


def test_a_finished_map_still_answers_and_ends_with_its_last_discard(client, table):
    fill(table, [1])
    table.finish()
    assert [call(table) for call in CALLS] == [True, [1], True]
    assert [call(table) for call in CALLS] == [False, [], False]
    with pytest.raises(tstage.EndOfSequence):
        table.pop(timeout=0)


@pytest.mark.parametrize(
    ("ending", "error"), [("destroy", tstage.NotFound), ("close", tstage.FailedPrecondition)]
)
def test_a_map_that_is_gone_says_so(table, ending, error):
    fill(table, [1])
    getattr(table, ending)()
    for call in CALLS:
        with pytest.raises(error, match="'m'"):
            call(table)


@pytest.mark.parametrize("key", [LARGEST + 1, SMALLEST - 1, 1.0, "1", None], ids=repr)
def test_a_key_that_is_no_int64_is_refused(table, key):
    fill(table, [1])
    for call in (table.__contains__, table.contains, table.discard):
        with pytest.raises(tstage.InvalidArgument, match="key must be"):
            call(key)
    assert table.keys() == [1]


def test_of_forked_children_that_race_exactly_one_discards_each_key(table, peer):
    def discard_all():
        keys = table.keys()
        yield
        return [key for key in keys if table.discard(key)]

    fill(table, range(2000))
    children = [peer(discard_all) for _ in range(3)]
    for child in children:
        child.result()
    for child in children:
        child.resume()
    assert sorted(key for child in children for key in child.result()) == list(range(2000))


def churn(table):
    yield
    for key in itertools.cycle(range(1, 6000, 2)):
        if not table.discard(key):
            table.put(key, [key, key])


def test_keys_that_stay_are_listed_once_while_others_come_and_go(table, peer):
    steady = list(range(0, 6000, 2))
    fill(table, steady)
    churner = peer(churn, table)
    churner.result()
    churner.resume()
    until(lambda: table.size() > len(steady))
    for _ in range(100):
        keys = table.keys()
        assert keys == sorted(set(keys))
        assert [key for key in keys if key % 2 == 0] == steady


def test_each_call_times_out_on_a_client_that_is_stopped_inside_an_update(client, peer):
    def timed_out():
        with stopped(churner.pid):
            if not status_of(client, "m")["locked_by"]:
                return False
            calls = [(table.contains, 1), (table.keys,), (table.discard, 1)]
            for future in [in_thread(*call, timeout=0) for call in calls]:
                with pytest.raises(tstage.Timeout, match="'m'"):
                    future.result(PATIENCE)
        return True

    table = client.map("m", ["int64", "int64"])
    churner = peer(churn, table)
    churner.result()
    churner.resume()
    until(timed_out)
