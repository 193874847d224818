"""Faults of TensorFlow's ops that tstage does not share. docs/tensorflow.md lists them."""

import numpy
import pytest
from support.processes import PATIENCE, in_thread
from support.tables import plain, reader_of, status_of, until_waiting

import tstage


def octets(count, value=0):
    return numpy.full(count, value, "uint8")


def assert_room_is(table, room):
    rest = [octets(0)] * (len(table.dtypes) - 1)
    with pytest.raises((tstage.Timeout, tstage.ResourceExhausted)):
        table.put(999, [octets(room + 1), *rest], timeout=0)
    table.put(999, [octets(room), *rest], timeout=0)
    table.get(999)


def test_a_put_is_charged_for_every_component(client):
    table = client.map("m", ["uint8", "uint8"], memory_limit=10)
    with pytest.raises(tstage.ResourceExhausted):
        table.put(1, [octets(10), octets(1)])
    table.put(1, [octets(6), octets(1)])
    assert_room_is(table, 3)
    table.get(1)
    assert_room_is(table, 10)


def test_a_peek_refunds_nothing(client):
    table = client.map("m", ["uint8"], memory_limit=10)
    table.put(1, [octets(8)])
    for _ in range(3):
        table.peek(1)
    assert_room_is(table, 2)
    table.get(1)
    assert_room_is(table, 10)


@pytest.mark.parametrize("whole", [True, False])
def test_a_duplicate_key_is_refused_and_not_charged(client, whole):
    table = client.map("m", ["uint8", "uint8"], memory_limit=10)
    table.put(1, [octets(1, 7), octets(1, 8)])
    if not whole:
        table.put(1, [octets(0)], indices=[0])
    with pytest.raises(tstage.AlreadyExists):
        table.put(1, [octets(2)] * (1 + whole), indices=None if whole else [1])
    assert_room_is(table, 8)
    assert table.incomplete_size() == (not whole)
    assert plain(table.get(1)) == [[7], [8]]


def test_a_failed_get_takes_nothing(client):
    table = client.map("m", ["int64"] * 3)
    table.put(1, [10, 11, 12])
    table.get(1, indices=[1])
    for indices in ([0, 1], [0, 2, 3], None):
        with pytest.raises(tstage.InvalidArgument):
            table.get(1, indices=indices)
    assert plain(table.get(1, indices=[0, 2])) == [10, 12]
    assert table.size() == 0


def test_a_failed_partial_put_leaves_nothing(client):
    table = client.map("m", ["int64"] * 3)
    table.put(1, [11], indices=[1])
    with pytest.raises(tstage.InvalidArgument):
        table.put(1, [-1, -1], indices=[0, 1])
    table.put(1, [10, 12], indices=[0, 2])
    assert plain(table.get(1)) == [10, 11, 12]


def test_a_pop_of_a_taken_or_absent_component_is_an_error(client):
    table = client.map("m", ["int64", "int64"])
    table.put(1, [10, 11])
    table.pop(indices=[0])
    for indices in ([0], [2]):
        with pytest.raises(tstage.InvalidArgument):
            table.pop(indices=indices)
    key, values = table.pop(indices=[1])
    assert (key, plain(values)) == (1, [11])


@pytest.mark.parametrize(
    ("values", "indices"), [([1, 2, 3], [5, 6, 7]), ([1, 2, 3], [0, 1]), ([1], [0, 1])]
)
def test_indices_must_be_in_range_and_as_many_as_the_values(client, values, indices):
    table = client.map("m", ["int64"] * 3)
    with pytest.raises(tstage.InvalidArgument):
        table.put(1, values, indices=indices)
    assert (table.size(), table.incomplete_size()) == (0, 0)


@pytest.mark.parametrize("values", [[octets(1)], [1, 2], []])
def test_the_producer_gets_the_error_for_a_wrong_dtype_or_count(client, values):
    queue, table = client.queue("q", ["int64"]), client.map("m", ["int64"])
    with pytest.raises(tstage.InvalidArgument):
        queue.put(values)
    with pytest.raises(tstage.InvalidArgument):
        table.put(1, values)
    assert (queue.size(), table.size(), table.incomplete_size()) == (0, 0, 0)


def test_an_iterator_that_refuses_a_shape_leaves_the_tuple(client):
    queue = client.queue("q", ["uint8"])
    queue.put([octets(3, 7)])
    iterator = client.iterator(["uint8"], shapes=[(2,)])
    iterator.make(queue)
    with pytest.raises(tstage.InvalidArgument):
        iterator.get_next()
    assert plain(queue.get(timeout=0)) == [[7, 7, 7]]


def test_hopeless_calls_fail_instead_of_waiting(client):
    table = client.map("m", ["uint8", "uint8"], memory_limit=10)
    with pytest.raises(tstage.InvalidArgument):
        client.queue("q", ["uint8"]).peek(-1, timeout=PATIENCE)
    with pytest.raises(tstage.InvalidArgument):
        table.get(1, indices=[2], timeout=PATIENCE)
    table.put(1, [octets(6)], indices=[0])
    with pytest.raises(tstage.ResourceExhausted):
        table.put(1, [octets(5)], indices=[1], timeout=PATIENCE)


def test_an_iterator_wait_times_out_and_the_stream_goes_on(client):
    queue = client.queue("q", ["int64"])
    iterator = reader_of(queue)
    with pytest.raises(tstage.Timeout):
        iterator.get_next(timeout=0.01)
    queue.put([1])
    assert plain(iterator.get_next()) == [1]


def test_a_partial_put_that_waited_looks_its_key_up_again(client):
    table = client.map("m", ["uint8", "uint8"], memory_limit=10)
    table.put(1, [octets(2, 1)], indices=[0])
    table.put(2, [octets(4), octets(4)])
    waiting = in_thread(table.put, 1, [octets(4, 2)], indices=[1])
    until_waiting(client, "m")
    table.clear()
    waiting.result(PATIENCE)
    assert (table.size(), table.incomplete_size()) == (0, 1)
    table.put(1, [octets(1, 3)], indices=[0])
    assert plain(table.get(1)) == [[3], [2, 2, 2, 2]]


def test_a_waiter_that_times_out_does_not_free_the_mutex(client, peer):
    mutex = client.mutex("x")
    with mutex.lock():
        holder = status_of(client, "x")["holder"]
        for timeout in (0.02, 0):
            with pytest.raises(tstage.Timeout):
                peer(lambda seconds: mutex.lock(timeout=seconds).owner_died, timeout).finish()
        assert status_of(client, "x")["holder"] == holder


def test_destroy_with_another_variables_ref_destroys_nothing(client, peer):
    first = client.temporary_variable("first", (), "int64")
    second = client.temporary_variable("second", (), "int64")
    numpy.asarray(first)[...], numpy.asarray(second)[...] = 1, 2

    def destroy():
        client.destroy_temporary_variable("first", ref=client.variable("second"))

    with pytest.raises(tstage.InvalidArgument):
        peer(destroy).finish()
    assert plain([client.variable("first"), client.variable("second")]) == [1, 2]
