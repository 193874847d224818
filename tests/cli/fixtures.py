"""Fixtures of the tests of the command and of deployment."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    """Takes the programs of the meson build, and keeps them away from any broker of the user's."""
    if build := os.environ.get("TSTAGE_BUILD"):
        monkeypatch.setenv("PATH", f"{build}/cli", prepend=os.pathsep)
    monkeypatch.setenv("TSTAGE_SOCKET", str(tmp_path / "absent"))
    monkeypatch.delenv("TSTAGE_CONTAINER", raising=False)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")


@pytest.fixture
def served(environment, broker, monkeypatch):
    """Makes `broker` the one that commands find."""
    monkeypatch.setenv("TSTAGE_SOCKET", str(broker.socket))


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
def public(environment, monkeypatch):
    """A folder with a short path that other users may enter, with the programs in its bin."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "bin").mkdir()
        for program in ("tstage", "tstaged"):
            shutil.copy(shutil.which(program), folder / "bin")
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        yield folder
