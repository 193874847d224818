import contextlib
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest

from .support import Daemon

HUGE_PAGES = 64


@pytest.fixture
def tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def hugetlbfs(reserve):
    """A mount of its own, on pages that are reserved for the test and then put back."""
    reserve(HUGE_PAGES)
    with contextlib.ExitStack() as undo:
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
def daemons(folder, reserve):
    """Makes a Daemon, and kills it after the test, before `reserve` waits for its pages."""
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
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 10000:
        pytest.skip(f"needs 10,000 open files, and the hard limit is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
