"""The programs in examples/, run as a new user would run them."""

import contextlib
import gzip
import os
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

TRAIN = [sys.executable, Path(__file__).parents[2] / "examples/train.py"]
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.fixture(autouse=True)
def on_the_private_broker(broker, monkeypatch):
    monkeypatch.setenv("TSTAGE_SOCKET", str(broker.socket))


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def accuracy(done):
    assert done.returncode == 0, done.stderr
    return float(re.search(r"^test accuracy: ([\d.]+)%$", done.stdout, re.MULTILINE)[1])


def idx(array):
    return struct.pack(f">2x2B{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def data(tmp_path):
    """Unpacked IDX files in which an image's label is the number of its one bright row."""
    folder = tmp_path / "my data"
    folder.mkdir()
    labels = (np.arange(1000) % 10).astype(np.uint8)
    images = np.zeros((1000, 28, 28), np.uint8)
    images[np.arange(1000), labels] = 255
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx(images))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(labels))
    return folder


def test_training_on_fashion_mnist_reaches_80_percent_and_reports_its_speed_and_pages():
    done = run("tstage", "run", "--", *TRAIN)
    assert accuracy(done) >= 80
    assert "Zalando" in done.stdout
    assert re.search(r"^batches a second: [1-9]\d*$", done.stdout, re.MULTILINE)
    assert re.search(r"^page size: \d+ KiB \(\w+\)", done.stdout, re.MULTILINE)
    assert "3000/3000" in done.stderr


def test_data_may_be_gzipped_unpacked_or_unpacked_under_the_old_name(data):
    (data / f"{IMAGES}.gz").write_bytes(gzip.compress((data / IMAGES).read_bytes()))
    (data / IMAGES).unlink()
    (data / LABELS).rename(data / f"{LABELS}.gz")
    assert accuracy(run(*TRAIN, "--data", data)) == 100


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (IMAGES, None, f"there is no {IMAGES} or {IMAGES}.gz in .*my data"),
        (IMAGES, lambda old: old[:-1], f"{IMAGES} is cut short: it has 784015 bytes .* 784016"),
        (IMAGES, lambda old: b"", f"{IMAGES} is cut short: it has 0 bytes"),
        (IMAGES, lambda old: gzip.compress(old)[:200], f"{IMAGES} is cut short or damaged"),
        (LABELS, lambda old: b"<!DOCTYPE html>", f"{LABELS} is not an IDX file"),
        (LABELS, lambda old: idx(np.zeros(7, np.uint8)), r"\(1000, 28, 28\) pixels, and 7 labels"),
        (LABELS, lambda old: old[:-1] + b"\x2a", "labels up to 42"),
    ],
    ids=["missing", "short", "empty", "short-gzip", "web-page", "too-few-labels", "bad-label"],
)
def test_bad_data_is_one_line_that_names_the_fault(data, name, change, message):
    if change:
        (data / name).write_bytes(change((data / name).read_bytes()))
    else:
        (data / name).unlink()
    done = run(*TRAIN, "--data", data)
    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", done.stderr)


def leaves(pid):
    """The processes at the ends of a tree; under forkserver, workers are grandchildren."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [leaf for child in children for leaf in leaves(int(child))] or [pid]


@pytest.fixture
def job(data):
    """An endless training run, once batches flow, with its `children` oldest first.

    They all share its stderr, so communicate() returns only when none of them is left.
    """
    command = ["env", "--default-signal=INT", *TRAIN, "--data", data, "--epochs", "10000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        try:
            progress = b""
            while not re.search(rb" [1-9]\d+/\d+ ", progress):
                more = os.read(process.stderr.fileno(), 4096)
                assert more, progress.decode()
                progress += more
            process.children = leaves(process.pid)[-5:]
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(("victim", "name"), [(0, "relay"), (1, "loader 0"), (4, "trainer 1")])
def test_a_killed_process_ends_the_job_with_an_error(job, victim, name):
    os.kill(job.children[victim], signal.SIGKILL)
    errors = job.communicate(timeout=30)[1].decode()
    assert job.returncode == 1
    assert f"error: {name} ended early: Killed" in errors


def test_a_job_leaves_no_names_behind_and_can_run_again(job, data, client):
    os.kill(job.children[-1], signal.SIGKILL)
    job.communicate(timeout=30)
    assert accuracy(run(*TRAIN, "--data", data)) == 100
    assert client.status()["objects"] == []


def test_ctrl_c_ends_the_job_quietly(job):
    os.killpg(job.pid, signal.SIGINT)
    errors = job.communicate(timeout=30)[1].decode()
    assert job.returncode == 130
    assert "Traceback" not in errors


def test_killing_the_main_process_leaves_nothing_running(job):
    assert len(job.children) == 5  # the relay, two loaders and two trainers
    job.kill()
    job.communicate(timeout=30)
    assert job.returncode == -signal.SIGKILL


def test_the_resume_example_reaches_the_same_loss_through_a_killed_worker_and_trainer():
    done = run(sys.executable, TRAIN[1].with_name("resume.py"))
    assert done.returncode == 0, done.stderr
    undisturbed, disturbed = re.findall(r"^final loss, .*: (.*)$", done.stdout, re.MULTILINE)
    assert float(undisturbed) == float(disturbed) < 1.5
    assert "killing the trainer at step 87\nresuming after step 80" in done.stdout
    assert re.search(r"was killed by signal: Killed .* Replacing it", done.stderr)


def test_the_sweep_ends_with_whole_passes_through_a_killed_worker_server_and_trainer():
    done = run(sys.executable, TRAIN[1].with_name("sweep.py"))
    assert done.returncode == 0, done.stderr
    killed = re.findall(r"^killing (.*) at step", done.stdout, re.MULTILINE)
    assert killed == ["a worker", "the server", "a trainer"]
    assert re.search(r"was killed by signal: Killed .* Replacing it", done.stderr)
    assert re.search(r"^resuming after step 130$", done.stdout, re.MULTILINE)
    results = sorted(re.findall(r"accuracy (.*)%, after (\d+) training and (\d+)", done.stdout))
    assert all(float(percent) > 55 for percent, _, _ in results)
    passes = {(int(training), int(validation)) for _, training, validation in results}
    assert passes == {(3, 13), (3, 7), (3, 4)}


def test_the_c_example_passes_five_batches():
    done = run(Path(os.environ["TSTAGE_BUILD"], "examples/queue"))
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [f"got a batch whose sum is {n}000" for n in range(1, 6)]


def test_the_cache_example_decodes_each_picture_once(tmp_path):
    for number in range(4):
        (tmp_path / f"class {number % 2}").mkdir(exist_ok=True)
        Image.new("RGB", (300, 260)).save(tmp_path / f"class {number % 2}" / f"{number}.JPG")
    done = run(sys.executable, TRAIN[1].with_name("cache.py"), tmp_path)
    assert done.returncode == 0, done.stderr
    last_epochs = re.findall(r"^(\w+), epoch 3: .*\((hits=\d+, misses=\d+)", done.stdout, re.M)
    assert "datasets" in dict(last_epochs)
    assert {counts for _, counts in last_epochs} == {"hits=8, misses=4"}
