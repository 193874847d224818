import contextlib
import os
import shutil
from pathlib import Path

import pytest
from cli.fixtures import environment, public  # noqa: F401
from cli.shell import ROOT, run, until

from .support import MIB, Pool


@pytest.fixture
def filler(public):  # noqa: F811
    """Puts `filler` on the PATH, where any user can run it."""
    build = Path(os.environ.get("TSTAGE_BUILD", ROOT / "build/native"))
    if not (program := build / "tests/memory/filler").exists():
        pytest.skip("the C programs are not built; use tests/run")
    shutil.copy(program, public / "bin")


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
def no_reserved_pages():
    if Pool(2 * MIB).offers_pages():
        pytest.skip("this host has hugetlb pages of its own")
