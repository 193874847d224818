import contextlib
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest
from python.support import Peer

from .support import Daemon

POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")
HUGE_PAGES = 64


def reserved_pages():
    return int(POOL.read_text()) - int(POOL.with_name("surplus_hugepages").read_text())


@pytest.fixture
def folder():
    """Short enough for a socket's path, and open to other users."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def hugetlbfs():
    """A mount of its own, on pages that are reserved for the test and then put back."""
    if not os.access(POOL, os.W_OK):
        pytest.skip("reserving hugepages needs root")
    with contextlib.ExitStack() as undo:
        before = reserved_pages()
        undo.callback(POOL.write_text, str(before))
        POOL.write_text(str(before + HUGE_PAGES))
        if reserved_pages() < before + HUGE_PAGES:
            pytest.skip(f"the kernel cannot find {HUGE_PAGES} hugepages")
        name = undo.enter_context(tempfile.TemporaryDirectory())
        mount = ["mount", "-t", "hugetlbfs", "-o", "pagesize=2M", "none", name]
        if subprocess.run(mount).returncode:
            pytest.skip("hugetlbfs cannot be mounted here")
        undo.callback(subprocess.run, ["umount", "--lazy", name], check=True)
        yield Path(name)


@pytest.fixture(params=["tmpfs", "hugetlbfs"])
def store(request):
    """A folder for --hugetlbfs."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def daemons(folder):
    """Makes a Daemon, and kills it after the test."""
    made = []

    def make(*options, **keywords):
        made.append(Daemon(folder, *options, **keywords))
        return made[-1]

    yield make
    for each in made:
        if each.process:
            each.kill()


@pytest.fixture
def daemon(daemons):
    return daemons().start()


@pytest.fixture
def durable(store, daemons):
    """A broker whose regions outlive it."""
    return daemons("--hugetlbfs", store).start()


@pytest.fixture
def peer():
    """Starts a Peer, and kills it after the test."""
    with contextlib.ExitStack() as started:
        yield lambda *call: started.enter_context(contextlib.closing(Peer(*call)))


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 10000:
        pytest.skip(f"needs 10,000 open files, and the hard limit is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
