"""Fixtures for every test folder."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.pages import MIB, Pool
from support.processes import Peer, until
from support.shell import run

import tstage

pytest.register_assert_rewrite("broker.sample_contents")


@pytest.fixture
def broker():
    """A private broker that lasts for one test."""
    with tstage.Broker() as private:
        yield private


@pytest.fixture
def client(broker):
    with broker.connect() as connected:
        yield connected


@pytest.fixture
def folder():
    """Short enough for a socket's path, and open to other users."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def peer():
    """Starts a Peer, and kills it after the test."""
    with contextlib.ExitStack() as started:
        yield lambda *call: started.enter_context(contextlib.closing(Peer(*call)))


@pytest.fixture
def spawn():
    """Starts commands, each in a process group that is killed after the test."""
    started = []

    def start(*command, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, process_group=0, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def reserve():
    """Adds pages to a pool for one test, which must give them all back."""

    def add(pages, page_size=2 * MIB):
        pool = Pool(page_size)
        if not os.access(pool.folder / "nr_hugepages", os.W_OK) or not shutil.which("hugeadm"):
            pytest.skip(f"reserving pages of {page_size // MIB} MiB needs root, hugeadm and a pool")
        afterwards.callback(pool.restore, pool.settings())
        baseline = pool.available() + pages
        # Surplus pages that others are using are the first to become reserved ones.
        more = pages + pool.read("surplus")
        run("hugeadm", "--pool-pages-min", f"{page_size}:+{more}", status=None, timeout=60)
        if pool.available() < baseline:
            pytest.skip(f"the kernel cannot find {pages} pages of {page_size // MIB} MiB")
        afterwards.callback(until, lambda: pool.available() >= baseline)
        return pool

    with contextlib.ExitStack() as afterwards:
        yield add


@pytest.fixture
def in_small_cgroup():
    """The words that run a command in a child of our memory cgroup that is limited to 128 MiB."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {controller: path for _, controller, path in lines}
    version_1 = "memory" in paths
    parent = (
        f"/sys/fs/cgroup/memory{paths['memory']}" if version_1 else f"/sys/fs/cgroup{paths['']}"
    )
    folder = Path(parent, f"tstage-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made here: {error}")
    try:
        limit = folder / ("memory.limit_in_bytes" if version_1 else "memory.max")
        if not limit.exists():
            pytest.skip("our cgroup does not hand the memory controller to its children")
        limit.write_text(str(128 * MIB))
        yield ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', folder]
        events = (folder / ("memory.oom_control" if version_1 else "memory.events")).read_text()
        assert re.search("^oom_kill 0$", events, re.M)
    finally:
        until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()
