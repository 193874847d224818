"""Variables and temporary variables, between processes."""

import numpy
import pytest
from support.processes import until
from support.tables import address, bytes_in_use, filled, names, plain, until_memory_returns

import tstage


def assign(client, name, value):
    numpy.asarray(client.variable(name))[...] = value


@pytest.mark.parametrize("kind", ["variable", "temporary_variable"])
def test_a_variable_starts_zeroed_in_used_memory_and_others_write_it(client, peer, kind):
    for _ in range(3):
        filled(client, -1, (100, 10))
    variable = getattr(client, kind)("v", (100, 10), "int64")
    assert not variable.readonly and not numpy.asarray(variable).any()
    peer(assign, client, "v", 3).finish()
    assert (numpy.from_dlpack(variable) == 3).all()


def test_a_variable_stays_after_its_creator_until_it_is_removed(client, peer):
    def create():
        numpy.asarray(client.variable("v", 2, "int64"))[:] = 7

    peer(create).finish()
    until(lambda: len(client.status()["clients"]) == 1)
    kept = client.variable("v", 2, "int64")
    client.remove("v")
    assert plain([kept, client.variable("v", 2, "int64")]) == [[7, 7], [0, 0]]
    client.remove("v")
    del kept
    assert bytes_in_use(client) == 0


@pytest.mark.parametrize(("shape", "dtype"), [(3, "int64"), ((2, 1), "int64"), (2, "int32")])
def test_another_shape_or_dtype_is_refused(client, peer, shape, dtype):
    client.variable("v", 2, "int64")
    with pytest.raises(tstage.AlreadyExists):
        peer(client.variable, "v", shape, dtype).finish()


def test_a_second_temporary_variable_of_a_name_is_refused_until_the_first_is_destroyed(
    client, peer
):
    def create():
        return client.temporary_variable("t", 2, "int64").shape

    client.temporary_variable("t", 2, "int64")
    with pytest.raises(tstage.AlreadyExists):
        peer(create).finish()
    client.destroy_temporary_variable("t")
    assert peer(create).finish() == (2,)


def test_destroy_returns_the_final_value_without_a_copy(client, peer):
    variable = client.temporary_variable("t", 2, "int64")
    peer(assign, client, "t", 5).finish()
    final = client.destroy_temporary_variable("t", ref=variable)
    assert (plain([final]), address(final), names(client)) == ([[5, 5]], address(variable), [])
    del variable, final
    until_memory_returns(client)


def test_another_process_may_destroy_it_and_waits_for_no_other_user(client, peer):
    view = numpy.asarray(client.temporary_variable("t", 2, "int64"))
    view[:] = 5
    final = peer(lambda: plain([client.destroy_temporary_variable("t", ref=client.variable("t"))]))
    assert final.finish() == [[5, 5]]
    assert plain([filled(client, 0, 2), view]) == [[0, 0], [5, 5]]


def test_the_final_value_can_be_put(client):
    numpy.asarray(client.temporary_variable("t", 2, "int64"))[:] = 5
    queue = client.queue("q", ["int64"])
    queue.put([client.destroy_temporary_variable("t")])
    assert plain(queue.get()) == [[5, 5]]


def test_destroying_an_unknown_or_destroyed_name_is_not_found(client, peer):
    client.temporary_variable("t", 2, "int64")
    client.destroy_temporary_variable("t")
    for name in ("t", "never"):
        with pytest.raises(tstage.NotFound, match=name):
            peer(client.destroy_temporary_variable, name).finish()


def test_destroy_refuses_what_is_not_this_temporary_variable(client):
    earlier = client.temporary_variable("t", 2, "int64")
    client.destroy_temporary_variable("t")
    current = client.temporary_variable("t", 2, "int64")
    lasting = client.variable("v", 2, "int64")
    cases = [("", None), ("v", None), ("v", lasting)]
    cases += [("t", ref) for ref in (earlier, filled(client, 0, 2), numpy.asarray(current))]
    for name, ref in cases:
        with pytest.raises(tstage.InvalidArgument):
            client.destroy_temporary_variable(name, ref=ref)
    assert names(client) == ["t", "v"]


@pytest.mark.parametrize("ending", ["close", "exit", "kill"])
def test_a_temporary_variable_goes_with_its_creator_and_views_stay_valid(client, peer, ending):
    def create():
        numpy.asarray(client.temporary_variable("t", 1000, "int64"))[:] = 5
        yield
        if ending == "close":
            client.close()
            yield

    creator = peer(create)
    creator.result()
    view = numpy.asarray(client.variable("t"))
    (creator.kill if ending == "kill" else creator.step)()
    until(lambda: names(client) == [])
    others = [filled(client, 0, 1000) for _ in range(50)]
    assert (view == 5).all()
    del others, view
    until_memory_returns(client)


def test_a_creators_death_spares_a_later_variable_of_the_same_name(client, peer):
    def create():
        yield client.temporary_variable("t", 2, "int64").shape

    creator = peer(create)
    creator.result()
    client.destroy_temporary_variable("t")
    client.temporary_variable("t", 2, "int64")
    creator.kill()
    until(lambda: len(client.status()["clients"]) == 1)
    assert names(client) == ["t"]


@pytest.mark.parametrize("kind", ["variable", "temporary_variable"])
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("v", (-1, 2), "int8"),
        ("v", (None,), "int8"),
        ("v", None, "int8"),
        ("v", 2, None),
        ("v", (2**40, 2**40), "int8"),
        ("", 2, "int8"),
    ],
)
def test_a_variable_needs_a_name_a_dtype_and_a_known_shape(client, kind, name, shape, dtype):
    with pytest.raises(tstage.InvalidArgument):
        getattr(client, kind)(name, shape, dtype)
    assert names(client) == []


def test_a_variable_too_large_for_the_broker_takes_no_name():
    with tstage.Broker(max_memory="64M") as broker, broker.connect() as client:
        with pytest.raises(tstage.ResourceExhausted):
            client.variable("v", 1 << 30, "int8")
        assert names(client) == []
