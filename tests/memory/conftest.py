import shutil

import pytest
from cli.fixtures import environment, public  # noqa: F401
from support.build import built
from support.pages import MIB, Pool


@pytest.fixture
def filler(public):  # noqa: F811
    """Puts `filler` on the PATH, where any user can run it."""
    shutil.copy(built("tests/memory/filler"), public / "bin")


@pytest.fixture
def no_reserved_pages():
    if Pool(2 * MIB).offers_pages():
        pytest.skip("this host has hugetlb pages of its own")
