"""A hand-off stays within its budget of instructions, which no load on the machine changes."""

import json
import os
import re

import pytest
from support.build import BUILD, built
from support.shell import needs, run

BUDGET = 900
ROUNDS = 20_000
CALLS = ["tensor_alloc", "queue_put", "queue_get", "tensor_release"]


def is_the_default_build(program):
    listed = json.loads((BUILD / "meson-info/intro-buildoptions.json").read_text())
    options = {option["name"]: option["value"] for option in listed}
    compilers = set(re.findall(rb"(GCC): \(.*?\) (\d+)\.|(clang) version", program.read_bytes()))
    return (
        os.uname().machine == "x86_64"
        and compilers == {(b"GCC", b"12", b"")}
        and options["optimization"] == "3"
        and options["b_sanitize"] in ("none", [])
    )


@needs("valgrind")
def test_a_hand_off_with_threads_takes_at_most_900_instructions(broker, tmp_path):
    program = built("tests/integration/hand_off")
    if not is_the_default_build(program):
        pytest.skip("the budget is for the default build by GCC 12 on x86-64")

    def instructions(rounds):
        counts = tmp_path / "counts"
        only_ours = [f"--toggle-collect=tstage_{call}" for call in CALLS]
        callgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={counts}", *only_ours]
        run(*callgrind, program, str(rounds), env=os.environ | {"TSTAGE_SOCKET": broker.socket})
        return int(re.search(r"^totals: (\d+)", counts.read_text(), re.M)[1])

    each = (instructions(2 * ROUNDS) - instructions(ROUNDS)) / ROUNDS
    assert BUDGET / 2 < each <= BUDGET
