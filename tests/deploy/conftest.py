from pathlib import Path

import pytest
from cli.fixtures import environment, public, served, spawn  # noqa: F401
from memory.conftest import reserve  # noqa: F401


@pytest.fixture
def dataset():
    if not Path("/usr/share/datasets/fashion-mnist").exists():
        pytest.skip("not installed: dataset-fashion-mnist")
