"""Makes the stored sample of region files. test_stored_samples.py says what it has to hold."""

import contextlib
import signal
import struct
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy
from support.build import BUILD
from support.pages import MIB
from support.processes import PATIENCE
from support.tables import filled, reader_of, until_waiting

from .support import Daemon, region_files
from .wire import Ask, Status

SAMPLES = Path(__file__).with_name("data")
PAIR = ["int64", "int64"]


def sample_for(store):
    """The path of the sample that has the format of these files."""
    (version,) = struct.unpack_from("=Q", region_files(store)[0].read_bytes(), 8)
    return SAMPLES / f"format-{version}.tar.xz"


def stage(client):
    """Returns what has to stay open."""
    queue = client.queue("queue", PAIR, capacity=2000)
    for number in range(800):
        queue.put([number, -number])
    for _ in range(10):
        queue.get()

    ordered = client.map("map", PAIR, ordered=True)
    ordered.put(1, [filled(client, 11, 3 * MIB // 8), 12])
    for key in (2**63 - 1, 2, -(2**63), -1, 2**40):
        ordered.put(key, [key, ~key])
    ordered.put(3, [31], indices=[0])
    ordered.get(2, indices=[0])

    shapes = [(-1, 2), None]
    unordered = client.map("unordered", ["float32", "uint8"], shapes=shapes, memory_limit=MIB)
    for key in range(0, 4000, 100):
        unordered.put(key, [numpy.full((3, 2), key, "float32"), numpy.uint8(key // 100)])
    unordered.put(-5, [numpy.arange(5, dtype="uint8")], indices=[1])

    finished = client.queue("finished", ["bool"])
    finished.put([True])
    finished.finish()
    client.queue("destroyed", ["int64"]).destroy()
    numpy.asarray(client.variable("weights", (2, 3), "float16"))[:] = [[1, 2, 3], [4, 5, 6]]

    feed = client.feed("feed", PAIR, capacity=3, slow="skip")
    readers = [reader_of(feed), reader_of(feed, shard=(1, 2))]
    for number in range(5):
        feed.put([number, number])
    lock = client.mutex("mutex").lock()
    scratch = client.temporary_variable("scratch", 2, "int32")
    numpy.asarray(scratch)[:] = 7
    return feed, readers, lock, scratch, client.queue("ephemeral", PAIR, ephemeral=True)


def stage_shared_state(client):
    """What format 1 did not have. Returns what has to stay held."""
    cache = client.cache("cache", PAIR, memory_limit=MIB)
    for key in range(300):
        cache.put(key, [key, -key])
    cache.put("large", [numpy.full(2000, 7), 8])
    cache.put(b"dropped", [numpy.full(2000, 9), 10])
    pinned = cache.get(b"dropped")
    cache.discard(b"dropped")
    cache.discard(0)
    cache.get(0)

    snapshot = client.snapshot("snapshot", keep=2)
    snapshot.publish({"step": 1, "weights": numpy.zeros(3)})
    viewed = snapshot.latest(copy=False)
    for step in (5, 9):
        snapshot.publish({"step": step, "weights": bytes([step]) * 5000}, version=step)

    # Two blocks of records. Job 0 is done, 1 has been given back, and 2 is out for the second time.
    jobs = client.queue("jobs", ["int64"])
    for number in range(20):
        jobs.put([number])
    leases = [jobs.lease() for _ in range(18)]
    leases[0].ack()
    leases[2].release()
    leases[2] = jobs.lease()
    leases[1].release()
    return cache, pinned, viewed, leases


def die_unreaped(daemon, client):
    """Leaves a put that is to be undone, a get that is to be completed, and a sleeper."""
    endings = {"queue.staged": "queue-put 999", "queue.half-counted": "queue-get", "": ""}
    with contextlib.ExitStack() as running:
        actors = []
        for point, command in endings.items():
            # The first peek maps every region, and the second waits until no broker can reap.
            steps = ["map-peek 1", "map-peek 4", command] if point else ["map-get 5"]
            variables = {"SOCKET": daemon.socket, "CONTAINER": "sample", "CRASH_AT": point}
            actor = subprocess.Popen(
                [BUILD / "tests/crash/actor", *steps],
                env={f"TSTAGE_{name}": value for name, value in variables.items()},
                stdout=subprocess.PIPE,
                text=True,
            )
            running.callback(actor.kill)
            actors.append(actor)
        until_waiting(client, "map", len(actors))
        ordered = client.map("map")
        daemon.kill()
        actors.pop().kill()
        ordered.put(4, [4, ~4])
        for actor, point in zip(actors, endings, strict=False):
            assert actor.communicate(timeout=PATIENCE)[0].endswith(f"crash {point}\n")
            assert actor.returncode == -signal.SIGKILL


def archive(store):
    with tarfile.open(sample_for(store), "w:xz", preset=9) as sample:
        for path in sorted(store.iterdir()):
            entry = tarfile.TarInfo(path.name)
            entry.size, entry.mode = path.stat().st_size, 0o600
            with path.open("rb") as file:
                sample.addfile(entry, file)


def main():
    with contextlib.ExitStack() as undo:
        folder, store = (
            Path(undo.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            for parent in ("/tmp", "/dev/shm")
        )
        daemon = Daemon(folder, "--hugetlbfs", store).start()
        undo.callback(daemon.kill)
        assert daemon.ask(Ask.CREATE_CONTAINER, "sample", quota=64 * MIB).status == Status.OK
        client = daemon.connect("sample")
        _held = stage(client), stage_shared_state(client)
        die_unreaped(daemon, client)
        archive(store)
        print(sample_for(store))


if __name__ == "__main__":
    main()
