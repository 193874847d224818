"""Replays 300 random traces with the answers that TensorFlow 2.19.1's staging ops gave."""

import json
from pathlib import Path

import numpy
import pytest
from support.tables import bytes_in_use

import tstage

LINES = (Path(__file__).parent / "data" / "tf-staging.jsonl").read_text().splitlines()
TRACES = [json.loads(line) for line in LINES]

ERRORS = {
    "invalid_argument": tstage.InvalidArgument,
    "resource_exhausted": tstage.ResourceExhausted,
    "blocks": tstage.Timeout,
}


@pytest.fixture(scope="module")
def shared_client():
    with tstage.Broker() as broker, broker.connect() as client:
        yield client


def create(client, name, kind, dtypes, **limits):
    if kind == "fifo":
        return client.queue(name, dtypes, ephemeral=True, **limits)
    return client.map(name, dtypes, ordered=kind == "ordered", ephemeral=True, **limits)


def dtypes_in(table, step):
    indices = step.get("indices", range(len(table.dtypes)))
    return [table.dtypes[i if 0 <= i < len(table.dtypes) else 0] for i in indices]


def to_value(table, recorded, dtype, in_place):
    array = numpy.array(recorded["data"], dtype).reshape(recorded["shape"])
    if not in_place:
        return array
    tensor = table.client.empty(array.shape, dtype)
    numpy.asarray(tensor)[...] = array
    return tensor


def to_record(tensor):
    return {"shape": list(tensor.shape), "data": numpy.asarray(tensor).ravel().tolist()}


def perform(table, step, in_place):
    """The step's answer, in the form of the trace's `expect`."""
    arguments = {name: step[name] for name in ("key", "index", "indices") if name in step}
    if "values" in step:
        pairs = zip(step["values"], dtypes_in(table, step), strict=True)
        arguments["values"] = [to_value(table, *pair, in_place) for pair in pairs]
    result = getattr(table, step["op"])(**arguments, timeout=0)

    answer = {"status": "ok"}
    if step["op"] == "pop":
        answer["key"], result = result
    if isinstance(result, list):
        assert [tensor.dtype for tensor in result] == dtypes_in(table, step)
        answer["values"] = [to_record(tensor) for tensor in result]
    elif result is not None:
        answer["value"] = result
    return answer


def replay(table, steps, in_place):
    for number, step in enumerate(steps):
        duplicate = step.get("note") == "duplicate_key"
        error = ERRORS.get(step["expect"]["status"], tstage.AlreadyExists if duplicate else None)
        if error:
            with pytest.raises(error):
                perform(table, step, in_place)
        else:
            assert perform(table, step, in_place) == step["expect"], f"step {number}"
        # TensorFlow drops a duplicate and stays charged for it, so its later answers differ.
        if duplicate:
            return


def test_all_traces_are_present():
    assert len({trace["id"] for trace in TRACES}) == 300


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["id"])
def test_answers_agree_with_tensorflow_for_copied_and_for_moved_values(shared_client, trace):
    for in_place in (False, True):
        with create(shared_client, f"{trace['id']}-{in_place}", **trace["table"]) as table:
            replay(table, trace["steps"], in_place)
            shared_client.check()
            table.clear()
            assert bytes_in_use(shared_client) == 0
