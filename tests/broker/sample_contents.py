"""Unpacks a stored sample of region files, and says what sample.py has put in every one."""

import functools
import os
import tarfile

import pytest
from support.pages import MIB
from support.processes import PATIENCE
from support.tables import drain, first, names, plain, reader_of, status_of, until_memory_returns

import tstage

from .sample import PAIR
from .support import assert_works, overwrite

LASTING = ["feed", "finished", "map", "mutex", "queue", "unordered", "weights"]
SHARED_STATE = ["cache", "jobs", "snapshot"]


@functools.cache
def _files_of(archive):
    with tarfile.open(archive) as sample:
        return {entry.name: sample.extractfile(entry).read() for entry in sample}


def unpack(archive, store):
    """With this user as the container's owner."""
    for name, contents in _files_of(archive).items():
        fields = name.split(".")
        if fields[2] == "container":
            fields[3] = f"{os.geteuid():x}"
        path = store / ".".join(fields)
        path.touch(0o600)
        if contents:
            os.truncate(path, len(contents))
            overwrite(path, 0, contents)
    return store


def take_shared_state(client):
    """Asserts what stage_shared_state() has left, once its client is dead, and removes it."""
    client.check(timeout=PATIENCE)
    entry = status_of(client, "cache")
    assert (entry["size"], entry["hits"], entry["misses"]) == (300, 1, 1)
    cache = client.cache("cache", PAIR, memory_limit=MIB)
    assert [plain(cache.get(key)) for key in range(1, 300)] == [[n, -n] for n in range(1, 300)]
    assert plain(cache.get("large")) == [[7] * 2000, 8]
    assert 0 not in cache and b"dropped" not in cache
    assert cache.put(0, [1, 2]) and plain(cache.get(0)) == [1, 2]

    snapshot = client.snapshot("snapshot", keep=2)
    assert snapshot.versions() == [5, 9]
    for step in (5, 9):
        assert snapshot.get(step) == {"step": step, "weights": bytes([step]) * 5000}
    assert snapshot.publish(None) == 10

    jobs, attempts = client.queue("jobs", ["int64"]), []
    while jobs.size():
        with jobs.lease(timeout=0) as job:
            attempts.append((first(job.values), job.attempt))
    assert attempts == [(1, 2), (2, 3), *((n, 2) for n in range(3, 18)), (18, 1), (19, 1)]
    client.check(timeout=PATIENCE)
    for name in SHARED_STATE:
        client.remove(name)


def assert_gives_back_every_value(client):
    client.check(timeout=PATIENCE)
    assert names(client) == LASTING

    # Three rings. The dead took 10 for good, and their put of 999 is undone.
    queue = client.queue("queue", PAIR, capacity=2000)
    assert queue.size() == 789
    queue.lease(timeout=0).release()
    with queue.lease(timeout=0) as job:
        assert (plain(job.values), job.attempt) == ([11, -11], 2)
    assert [plain(queue.get(timeout=0)) for _ in range(788)] == [[n, -n] for n in range(12, 800)]

    ordered = client.map("map", PAIR, ordered=True)
    assert (ordered.size(), ordered.incomplete_size()) == (7, 1)
    assert plain(ordered.get(1, timeout=0)) == [[11] * (3 * MIB // 8), 12]
    with pytest.raises(tstage.InvalidArgument):
        ordered.get(2, indices=[0], timeout=0)
    assert plain(ordered.get(2, indices=[1], timeout=0)) == [~2]
    ordered.put(3, [32], indices=[1])
    assert plain(ordered.get(3, timeout=0)) == [31, 32]
    for expected in (-(2**63), -1, 4, 2**40, 2**63 - 1):
        key, values = ordered.pop(timeout=0)
        assert (key, plain(values)) == (expected, [expected, ~expected])

    shapes = [(-1, 2), None]
    unordered = client.map("unordered", ["float32", "uint8"], shapes=shapes, memory_limit=MIB)
    assert (unordered.size(), unordered.incomplete_size()) == (40, 1)
    for key in range(0, 4000, 100):
        assert plain(unordered.get(key, timeout=0)) == [[[key, key]] * 3, key // 100]
    unordered.put(-5, [client.empty((0, 2), "float32")], indices=[0])
    assert plain(unordered.get(-5, timeout=0)) == [[], [0, 1, 2, 3, 4]]

    assert drain(reader_of(client.queue("finished", ["bool"]))) == [True]
    assert plain([client.variable("weights", (2, 3), "float16")]) == [[[1, 2, 3], [4, 5, 6]]]
    assert client.mutex("mutex").lock(timeout=0).owner_died
    feed = client.feed("feed", PAIR, capacity=3, slow="skip")
    reader = reader_of(feed)
    feed.put([5, 6])
    assert plain(reader.get_next(timeout=0)) == [5, 6]

    del values, job
    client.remove("weights")
    until_memory_returns(client)
    assert_works(client)
