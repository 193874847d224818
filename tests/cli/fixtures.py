"""Fixtures of the tests of the command and of deployment."""

import os
import shutil

import pytest
from support.build import BUILD


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    """Takes the programs of the meson build, and keeps them away from any broker of the user's."""
    monkeypatch.setenv("PATH", str(BUILD / "cli"), prepend=os.pathsep)
    monkeypatch.setenv("TSTAGE_SOCKET", str(tmp_path / "absent"))
    monkeypatch.delenv("TSTAGE_CONTAINER", raising=False)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")


@pytest.fixture
def served(environment, broker, monkeypatch):
    """Makes `broker` the one that commands find."""
    monkeypatch.setenv("TSTAGE_SOCKET", str(broker.socket))


@pytest.fixture
def public(environment, folder, monkeypatch):
    """`folder`, with the programs in its bin, where other users can run them."""
    (folder / "bin").mkdir()
    for program in ("tstage", "tstaged"):
        shutil.copy(shutil.which(program), folder / "bin")
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    return folder
