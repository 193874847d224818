"""Region files that any release wrote must open, whole, in every later one.

sample.py made the files in data/. Those of a released format are never made again: if a test here
fails, the broker needs a migration.
"""

import fcntl
import os
import struct
import subprocess
import tarfile

import pytest
from support.pages import MIB
from support.processes import PATIENCE
from support.tables import drain, names, plain, reader_of, status_of, until_memory_returns

import tstage

from .sample import PAIR, SAMPLES, sample_for
from .support import assert_works, overwrite, region_files

MAKERS_SLOT = 1
LASTING = ["feed", "finished", "map", "mutex", "queue", "unordered", "weights"]


@pytest.fixture(params=sorted(SAMPLES.glob("format-*.tar.xz")), ids=lambda path: path.name)
def unpacked(request, store):
    """A sample's files, with this user as the container's owner."""
    with tarfile.open(request.param) as sample:
        for entry in sample:
            fields = entry.name.split(".")
            if fields[2] == "container":
                fields[3] = f"{os.geteuid():x}"
            path = store / ".".join(fields)
            path.touch(0o600)
            if entry.size:
                os.truncate(path, entry.size)
                overwrite(path, 0, sample.extractfile(entry).read())
    return store


def test_the_format_that_is_written_now_has_a_sample(daemons, tmpfs):
    with daemons("--hugetlbfs", tmpfs).start().connect():
        assert sample_for(tmpfs).exists(), "run tests/broker/make-sample"


def test_a_sample_gives_back_every_value(unpacked, daemons):
    daemon = daemons("--hugetlbfs", unpacked).start()
    check = ["tstage", "check", "--socket", daemon.socket, "--container", "sample"]
    subprocess.run(check, check=True, timeout=PATIENCE)
    terms = daemon.container("sample")
    assert (terms["quota"], terms["group"], terms["device"]) == (64 * MIB, None, "host")
    assert (terms["clients_died"], terms["tuples_lost"]) == (4, 1)
    client = daemon.connect("sample")
    assert names(client) == LASTING

    # Three rings. The dead took 10 for good, and their put of 999 is undone.
    queue = client.queue("queue", PAIR, capacity=2000)
    assert queue.size() == 789
    assert [plain(queue.get(timeout=0)) for _ in range(789)] == [[n, -n] for n in range(11, 800)]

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

    del values
    client.remove("weights")
    until_memory_returns(client)
    assert_works(client)


def test_a_samples_live_client_keeps_what_it_held_until_it_ends(unpacked, daemons):
    with region_files(unpacked)[0].open("rb") as presence:
        slot_lock = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, MAKERS_SLOT, 1, 0)
        fcntl.fcntl(presence, fcntl.F_OFD_SETLK, slot_lock)
        client = daemons("--hugetlbfs", unpacked).start().connect("sample")
        client.check(timeout=PATIENCE)
        assert names(client) == sorted([*LASTING, "ephemeral", "scratch"])
        maker = client.status()["clients"][0]["id"]
        assert status_of(client, "mutex")["holder"] == maker
        assert status_of(client, "map")["waiters"] == []
        assert plain([client.variable("scratch")]) == [[7, 7]]
        feed = status_of(client, "feed")
        assert feed["producers"] == [maker]
        assert feed["readers"] == [
            {"client": maker, "shard": [0, 1], "backlog": 3, "skipped": 2},
            {"client": maker, "shard": [1, 2], "backlog": 2, "skipped": 0},
        ]
    assert client.mutex("mutex").lock(timeout=PATIENCE).owner_died
    assert names(client) == LASTING
    assert_works(client)
