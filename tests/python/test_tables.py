"""Maps and queues, beyond what TensorFlow's traces cover."""

import numpy
import pytest
from support.tables import address, bytes_in_use, filled, plain, status_of

import tstage


@pytest.fixture(params=["queue", "map", "ordered map"])
def table(request, client):
    """A table of one int64 vector, behind put(values), get() and peek()."""
    options = {"shapes": [(-1,)], "capacity": 2, "memory_limit": 1000}
    if request.param == "queue":
        return AnyTable(client.queue("t", ["int64"], **options))
    return AnyTable(client.map("t", ["int64"], ordered=request.param != "map", **options))


class AnyTable:
    def __init__(self, real):
        self.real = real
        self.keyed = isinstance(real, tstage.Map)
        self.puts = self.gets = 0

    def put(self, values):
        self.real.put(*[self.puts] * self.keyed, values, timeout=0)
        self.puts += 1

    def get(self):
        values = self.real.get(*[self.gets] * self.keyed, timeout=0)
        self.gets += 1
        return values

    def peek(self):
        return self.real.peek(self.gets * self.keyed, timeout=0)


def test_a_put_moves_a_tensor_without_copying_it(client, table):
    x = filled(client, 7)
    where = address(x)
    table.put([x])
    assert x.spent
    (y,) = table.get()
    assert (address(y), plain([y]), y.readonly) == (where, [[7] * 4], False)


def test_a_tensor_from_get_moves_on(client, table):
    table.put([filled(client, 7)])
    (x,) = table.get()
    where = address(x)
    table.put([x])
    assert x.spent
    assert address(table.get()[0]) == where


def test_a_peek_is_read_only_and_so_is_a_get_while_the_peek_is_held(client, table):
    table.put([filled(client, 7)])
    (peeked,) = table.peek()
    (got,) = table.get()
    assert (peeked.readonly, got.readonly) == (True, True)
    assert address(peeked) == address(got)


def test_a_get_is_writable_once_the_peek_is_gone(client, table):
    table.put([filled(client, 7)])
    table.peek()
    assert not table.get()[0].readonly


def test_a_read_only_tensor_is_copied_in(client, table):
    table.put([filled(client, 7)])
    (peeked,) = table.peek()
    table.put([peeked])
    table.get()
    (copy,) = table.get()
    assert not peeked.spent
    assert address(copy) != address(peeked)
    assert plain([copy]) == [[7] * 4]


def test_a_variable_is_copied_in(client, table):
    variable = client.variable("v", 2, "int64")
    table.put([variable])
    numpy.asarray(variable)[:] = 5
    assert plain(table.get()) == [[0, 0]]


def test_another_containers_tensor_is_copied_in(broker, table):
    with broker.connect(container="other") as other:
        x = filled(other, 7)
        table.put([x])
        numpy.asarray(x)[:] = 0
    assert plain(table.get()) == [[7] * 4]


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "words"),
    [
        (4, "int32", tstage.InvalidArgument, "int32.*int64|int64.*int32"),
        ((2, 2), "int64", tstage.InvalidArgument, "2, 2"),
        (126, "int64", tstage.ResourceExhausted, "1008"),
    ],
)
def test_a_refused_put_changes_nothing(client, table, shape, dtype, error, words):
    x = filled(client, 7, shape, dtype)
    with pytest.raises(error, match=words) as caught:
        table.put([x])
    assert "'t'" in str(caught.value)
    assert (numpy.asarray(x) == 7).all()
    assert (table.real.size(), bytes_in_use(client)) == (0, x.nbytes)


def test_a_put_that_times_out_leaves_the_tensor_usable(client, table):
    table.put([filled(client, 1)])
    table.put([filled(client, 2)])
    x = filled(client, 3)
    for values in ([x], [numpy.arange(4)]):
        with pytest.raises(tstage.Timeout):
            table.put(values)
    assert bytes_in_use(client) == 3 * 32
    table.get()
    table.put([x])
    assert plain(table.get() + table.get()) == [[2] * 4, [3] * 4]


def test_a_bad_later_component_spends_no_earlier_one(client):
    queue = client.queue("q", ["int64", "float32"])
    x = filled(client, 7)
    for bad in (numpy.zeros(1, "float64"), "text"):
        with pytest.raises(tstage.InvalidArgument):
            queue.put([x, bad])
    assert plain([x]) == [[7] * 4]


def test_one_tensor_given_twice_arrives_twice_and_unaliased(client):
    queue = client.queue("q", ["int64", "int64"])
    x = filled(client, 7)
    queue.put([x, x])
    first, second = queue.get()
    numpy.asarray(first)[:] = 0
    assert plain([first, second]) == [[0] * 4, [7] * 4]


def test_a_finished_table_refuses_puts_drains_and_then_stays_ended(client, table):
    table.put([filled(client, 1)])
    table.real.finish()
    table.real.finish()
    x = filled(client, 2)
    with pytest.raises(tstage.FailedPrecondition):
        table.put([x])
    assert not x.spent
    assert plain(table.get()) == [[1] * 4]
    for read in (table.get, table.peek, table.get):
        with pytest.raises(tstage.EndOfSequence):
            read()


def test_clear_returns_the_memory_and_leaves_peeks_valid(client, table):
    table.put([filled(client, 1)])
    table.put([filled(client, 2)])
    (peeked,) = table.peek()
    table.real.clear()
    assert plain([filled(client, 9), peeked]) == [[9] * 4, [1] * 4]
    del peeked
    assert (table.real.size(), bytes_in_use(client)) == (0, 0)


def test_a_destroyed_table_frees_its_contents_and_refuses_every_call(client, table):
    table.put([filled(client, 1)])
    table.put([filled(client, 2)])
    (kept,) = table.get()
    real = table.real
    real.destroy()
    calls = [table.get, table.peek, real.size, real.clear, real.finish, real.destroy]
    for call in [*calls, lambda: table.put([numpy.arange(2)])]:
        with pytest.raises(tstage.NotFound):
            call()
    assert plain([kept]) == [[1] * 4]
    del kept
    assert bytes_in_use(client) == 0


def test_status_counts_what_a_table_holds(client, table):
    table.put([filled(client, 1)])
    table.put([filled(client, 2)])
    table.get()
    entry = status_of(client, "t")
    assert [entry[key] for key in ("size", "bytes", "puts", "gets")] == [1, 32, 2, 1]


def test_an_ordered_pop_takes_the_smallest_ready_key_and_waits_for_no_gap(client):
    table = client.map("m", ["int64", "int64"], ordered=True)
    keys = [5, -(2**63), 2**63 - 1, -1, 0]
    for key in keys:
        table.put(key, [key, 0])
    table.put(-7, [0], indices=[0])
    assert [table.pop(timeout=0)[0] for _ in keys] == sorted(keys)


def test_an_unordered_pop_gives_every_key_once(client):
    table = client.map("m", ["int64"])
    keys = numpy.random.default_rng(0).integers(-(2**62), 2**62, 3000)
    for key in keys:
        table.put(key, [key])
    popped = {key: plain(values)[0] for key, values in (table.pop() for _ in keys)}
    assert popped == {key: key for key in keys.tolist()}


def test_a_queue_without_capacity_grows_and_keeps_its_order(client):
    queue = client.queue("q", ["int64"])
    for number in range(20_000):
        queue.put([number])
    assert plain(queue.peek(19_999) + queue.peek(12_345)) == [19_999, 12_345]
    assert [plain(queue.get())[0] for _ in range(20_000)] == list(range(20_000))


def test_a_tuple_can_have_64_components(client):
    queue = client.queue("q", ["int16"] * 64)
    queue.put(list(range(64)))
    assert plain(queue.get()) == list(range(64))
    with pytest.raises(tstage.InvalidArgument, match="64"):
        client.queue("wider", ["int16"] * 65)


@pytest.mark.parametrize(
    ("declared", "accepted", "refused"),
    [
        ((-1, 2), [(0, 2), (5, 2)], [(2,), (5, 3), (1, 2, 1)]),
        ([None, 2], [(3, 2)], [(2, 3)]),
        ((), [()], [(1,)]),
        (3, [(3,)], [(), (4,)]),
        (None, [(), (1, 2, 3)], []),
    ],
)
def test_declared_shapes_are_enforced(client, declared, accepted, refused):
    queue = client.queue("q", ["uint8"], shapes=[declared])
    for shape in refused:
        with pytest.raises(tstage.InvalidArgument, match=r"takes uint8\[.*not uint8\["):
            queue.put([client.empty(shape, "uint8")])
    for shape in accepted:
        queue.put([client.empty(shape, "uint8")])
    assert [queue.get()[0].shape for _ in range(queue.size())] == accepted
