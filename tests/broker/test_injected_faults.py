"""Each allocation and system call fails in turn. Nothing leaks, hangs or is lost."""

import contextlib
import ctypes
import itertools
import mmap
import os
import re
import subprocess
from pathlib import Path

import pytest
from support.build import BUILD, TSTAGED
from support.pages import MIB
from support.processes import until
from support.tables import filled, first

import tstage

from .support import assert_works
from .wire import Ask

LIBRARY = BUILD / "tests/broker/libfaults.so"
WRAPPED = re.findall(r"^WRAP\w*\((\w+)", Path(__file__).with_name("faults.c").read_text(), re.M)
FUNCTIONS = ["malloc", "calloc", "realloc", *WRAPPED]
pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="needs a build with no sanitizer")


class Faults(ctypes.Structure):
    """See faults.h."""

    _fields_ = (
        ("function", ctypes.c_char * 32),
        ("countdown", ctypes.c_int64),
        ("live_allocations", ctypes.c_int64),
    )

    def rounds(self, seen):
        """Arms each function's first call, then its second, until a round does not make it."""
        for function in FUNCTIONS:
            for call in itertools.count(1):
                self.function, self.countdown = function.encode(), call
                yield
                if not self.fired:
                    break
                seen.add(function)

    def disarm(self):
        self.fired, self.countdown = self.countdown == 0, 0


@pytest.fixture
def unlucky(daemons, folder):
    """The controls, and a function that makes a Daemon which obeys them."""
    path = folder / "controls"
    path.write_bytes(bytes(Faults()))
    with path.open("r+b") as file:
        faults = Faults.from_buffer(mmap.mmap(file.fileno(), 0))
    environment = os.environ | {"LD_PRELOAD": str(LIBRARY), "TSTAGE_TEST_FAULTS": str(path)}
    return faults, lambda *options: daemons(*options, env=environment)


def work(daemon):
    with daemon.connect() as client:
        queue = client.queue("work", ["int64"])
        queue.put([filled(client, 1, MIB // 8)])
        client.variable("weights", 4, "int64")
        client.remove("weights")
        client.check()
    with contextlib.suppress(ConnectionError):
        daemon.ask(Ask.REMOVE_CONTAINER, "job")


@pytest.mark.parametrize("backing", ["memfd", "tmpfs"])
def test_a_serving_broker_gives_a_clear_error_and_leaks_nothing(unlucky, tmpfs, backing):
    def holdings():
        with daemon.settled():
            fds, allocations = daemon.fd_count(), faults.live_allocations
            maps = Path(f"/proc/{daemon.pid}/maps").read_text()
        mappings = maps.count(" rw-s ") + maps.count(" ---p ")
        return fds, mappings, allocations, daemon.status()["bytes_mapped"]

    faults, make = unlucky
    daemon = make(*(["--hugetlbfs", tmpfs] if backing == "tmpfs" else [])).start()
    work(daemon)
    before, seen = holdings(), set()
    for _ in faults.rounds(seen):
        try:
            work(daemon)
        except (tstage.ResourceExhausted, tstage.Unavailable) as error:
            assert faults.countdown == 0 and "has not answered" not in str(error)
        faults.disarm()
        daemon.ask(Ask.REMOVE_CONTAINER, "job")
        until(lambda: holdings() == before)
        assert all(path.suffix == ".removed" for path in tmpfs.iterdir()), faults.function
    assert seen >= {"malloc", "calloc", "accept4", "mmap64", "madvise", "sendmsg", "epoll_ctl"}
    daemon.restart()
    assert not list(tmpfs.iterdir())


def test_a_status_is_whole_or_an_error(unlucky):
    faults, make = unlucky
    daemon = make().start()
    client = daemon.connect()
    _open = client.map("map", ["int64"], shapes=[(2,)]), client.mutex("turn")
    whole, seen = client.status(), set()
    fds, allocations = daemon.idle_fd_count(), faults.live_allocations
    for _ in faults.rounds(seen):
        with contextlib.suppress(tstage.ResourceExhausted):
            status = client.status()
            assert status["objects"] == whole["objects"] and status["regions"] == whole["regions"]
            assert len(status["clients"]) == len(status["containers"]) == 1
        faults.disarm()
    assert seen >= {"malloc", "memfd_create", "write", "sendmsg"}
    until(lambda: faults.live_allocations <= allocations and daemon.idle_fd_count() == fds)


def test_a_starting_broker_adopts_everything_or_says_why_not_and_loses_nothing(unlucky, tmpfs):
    def started_or_gave_up():
        return "listening" in daemon.log or daemon.process.poll() is not None

    faults, make = unlucky
    daemon = make("--hugetlbfs", tmpfs).start()
    client = daemon.connect()
    queue, lock = client.queue("work", ["int64"]), client.mutex("turn").lock()
    queue.put([filled(client, 1, MIB // 8)])
    daemon.end()
    files, seen = set(tmpfs.iterdir()), set()
    for _ in faults.rounds(seen):
        daemon.launch()
        until(started_or_gave_up)
        faults.disarm()
        if daemon.process.poll() is None:
            status = daemon.status()
            assert [len(status[part]) for part in ("objects", "clients")] == [2, 1], faults.function
            assert daemon.end() == 0
        else:
            assert daemon.process.returncode == 1 and faults.fired
            assert daemon.log.startswith("tstaged: "), faults.function
        assert set(tmpfs.iterdir()) == files, faults.function
    assert seen >= {"calloc", "bind", "flock", "fstatat64", "openat64", "pread64", "mmap64"}
    daemon.start()
    lock.consume()
    assert first(queue.get()) == [1] * (MIB // 8)
    assert_works(client)


def test_a_client_gives_a_clear_error_and_leaks_nothing(daemon, folder):
    (folder / "private").mkdir()
    done = subprocess.run(
        [BUILD / "tests/broker/unlucky_client", daemon.socket, TSTAGED, *FUNCTIONS],
        env=os.environ | {"TMPDIR": str(folder / "private")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    seen = {line.partition(":")[0] for line in done.stdout.splitlines()}
    assert seen >= {"malloc", "calloc", "socket", "sendmsg", "recvmsg", "mmap64", "posix_spawnp"}
    assert not list((folder / "private").iterdir())
