"""Reports each case that `run` runs in its one guest as a test of its own."""

import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SKIPPED = 77
CASES = [
    name
    for source in sorted(HERE.glob("*.c"))
    for name in re.findall(r"^CASE\((\w+)\)", source.read_text(), re.M)
]


@pytest.fixture(scope="module")
def transcript():
    done = subprocess.run(
        [HERE / "run"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout.partition("# SKIP ")[2].strip())
    return done.stdout


# The first case waits for the boot, and perhaps for a download.
@pytest.mark.timeout(600)
@pytest.mark.parametrize("case", CASES)
def test_in_guest(transcript, case):
    pieces = re.split(r"^(ok|not ok) \d+ - (\w+)\n", transcript, flags=re.M)
    assert case in pieces[2::3], f"the guest ended early:\n{pieces[-1]}"
    position = pieces.index(case)
    assert pieces[position - 1] == "ok", pieces[position - 2]
