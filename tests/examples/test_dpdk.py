"""DPDK's pcap port plays a file into tensors, as a user who is not root."""

import hashlib
import json
import os
import random
import re
import shutil
import struct
import sys

import pytest
from cli.fixtures import environment, public  # noqa: F401
from support.build import ROOT, built
from support.processes import PATIENCE, until
from support.shell import NOBODY, as_user, run

UNPRIVILEGED = as_user(NOBODY) if os.geteuid() == 0 else []
READER = [sys.executable, ROOT / "examples/dpdk_reader.py"]


def capture_of(frames):
    ethernet, longest = 1, 65535
    header = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, longest, ethernet)
    return header + b"".join(struct.pack("<4I", 0, 0, len(f), len(f)) + f for f in frames)


@pytest.fixture
def ingest(public, monkeypatch):  # noqa: F811
    """The command, with copies of the program and library that any user can reach."""
    shutil.copy(built("examples/dpdk_ingest"), public / "bin")
    shutil.copy(built("libclient/libtstage.so.0"), public / "bin")
    (public / "run").mkdir()
    (public / "run").chmod(0o777)
    monkeypatch.setenv("TSTAGE_SOCKET", str(public / "run/socket"))
    monkeypatch.setenv("TSTAGE_CONTAINER", "capture")
    settings = [f"LD_LIBRARY_PATH={public}/bin", f"XDG_RUNTIME_DIR={public}/run"]
    return [*UNPRIVILEGED, "env", *settings, "dpdk_ingest"]


def test_the_reader_gets_every_byte_that_the_port_received(ingest, folder, spawn):
    chance = random.Random(1)
    # A buffer takes 2,048 bytes. There are more frames than the queue holds, so buffers are reused.
    lengths = [14, 2047, 2048, 2049, 9000, *[65535] * 16]
    lengths += [chance.randint(60, 1514) for _ in range(10_000)]
    frames = [chance.randbytes(length) for length in lengths]
    capture = folder / "my frames,all.pcap"
    capture.write_bytes(capture_of(frames))
    capture.chmod(0o644)

    spawn(*UNPRIVILEGED, "tstaged", "--socket", os.environ["TSTAGE_SOCKET"], "--pages", "normal")
    port = spawn(*ingest, capture)
    # The port's user has to make the container, and a full queue takes several regions.
    until(lambda: port.poll() is not None or staged() == 4096)
    read = run(*READER).stdout
    report = port.communicate(timeout=PATIENCE)[0]

    assert port.returncode == 0
    assert read.splitlines() == [f"{len(f)} {hashlib.sha256(f).hexdigest()}" for f in frames]
    assert f"frames: {len(frames)} staged, 0 lost" in report
    registered, unregistered = re.search(r"(\d+) registered, (\d+) unregistered", report).groups()
    assert int(registered) == int(unregistered) > 1


def staged():
    done = run("tstage", "status", "--json", status=None)
    return done.returncode == 0 and sum(each["size"] for each in json.loads(done.stdout)["objects"])


def test_a_file_that_is_missing_or_no_capture_is_named(ingest, folder):
    path = folder / "frames.pcap"
    assert f"error: {path}: No such file" in run(*ingest, path, status=1).stderr
    path.write_text("not a capture")
    path.chmod(0o644)
    assert f"error: {path}: DPDK's pcap driver" in run(*ingest, path, status=1).stderr
