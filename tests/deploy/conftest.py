from pathlib import Path

import pytest
from cli.fixtures import environment, public, served  # noqa: F401


@pytest.fixture
def dataset():
    if not Path("/usr/share/datasets/fashion-mnist").exists():
        pytest.skip("not installed: dataset-fashion-mnist")
