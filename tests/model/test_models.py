"""Spin searches every interleaving of the models in this folder; each header says what it checks.

To see the steps that lead to an error, run the verifier in its temporary folder again with the
same variables and `-r`.
"""

import functools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.shell import needs

pytestmark = needs("spin")

# Where two clients have the same role, only one has to be mortal.
TWO_DEATHS = "DEATHS=2"
BROKER_KILLED = "CAPACITY=1 BROKER_DEATHS=1"
FINISHED = "MAY_FINISH=1"
DESTROYED = "CAPACITY=1 MAY_DESTROY=1"
TWO_PRODUCERS = "PRODUCERS=2 LAST_MORTAL=1"
TWO_CONSUMERS_DRAINING = "CONSUMERS=2 FIRST_MORTAL=3 PREFILLED=1"
TWO_CONSUMERS_WAITING = "CONSUMERS=2 FIRST_MORTAL=3 PUTS=1"


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """Runs a model with some of its options set, and returns the verifier's report."""

    @functools.cache
    def verifier(model):
        folder = tmp_path_factory.mktemp(model)
        for source in Path(__file__).parent.glob("*.pml"):
            shutil.copy(source, folder)
        subprocess.run(["spin", "-a", f"{model}.pml"], cwd=folder, check=True)
        # Optimising would take longer than it saves.
        command = ["cc", "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=1024", "-o", "pan", "pan.c"]
        subprocess.run(command, cwd=folder, check=True)
        return folder / "pan"

    def run(model, options):
        program = verifier(model)
        variables = dict(option.split("=") for option in options.split())
        for name in variables:
            assert f"read_option({name})" in (program.parent / f"{model}.pml").read_text()
        return subprocess.check_output(
            [program, "-n", "-b", "-w20"], cwd=program.parent, env=variables, text=True
        )

    return run


@pytest.mark.parametrize(
    ("model", "scenario"),
    [
        ("queue", TWO_DEATHS),
        ("queue", BROKER_KILLED),
        ("queue", FINISHED),
        ("queue", DESTROYED),
        ("queue", TWO_PRODUCERS),
        ("queue", TWO_CONSUMERS_DRAINING),
        ("queue", TWO_CONSUMERS_WAITING),
        ("mutex", ""),
        ("pause", ""),
        ("turns", ""),
        ("turns", "PEEKS=1"),
        ("cache", ""),
        ("cache", "MAY_DESTROY=1"),
        ("lease", ""),
        ("watch", ""),
        ("watch", "MAY_KILL=1"),
        ("watch", "BY_DESCRIPTOR=1"),
    ],
)
def test_no_interleaving_breaks_a_promise(search, model, scenario):
    report = search(model, scenario)
    assert "errors: 0" in report
    assert "Search not completed" not in report
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 5_000


@pytest.mark.parametrize(
    ("model", "scenario", "flaw"),
    [
        ("queue", TWO_DEATHS, "STORE_BEFORE_NOTE"),
        ("queue", TWO_DEATHS, "NO_TRIGGER"),
        ("queue", TWO_DEATHS, "NO_DEFERRED_STORE"),
        ("queue", TWO_DEATHS, "NO_WAKE_AFTER_DEATH"),
        ("queue", TWO_PRODUCERS, "UNLOCK_BEFORE_SETTLING"),
        ("queue", TWO_PRODUCERS, "NO_LOCK_SLICES"),
        ("queue", TWO_PRODUCERS, "UNFLAG_BEFORE_WAKE"),
        ("queue", BROKER_KILLED, "NO_SECOND_LOOK_AT_ROOM"),
        ("queue", DESTROYED, "NO_LOOK_AT_DESTROYED"),
        ("queue", FINISHED, "FINISHED_READ_LAST"),
        ("mutex", "", "NO_YIELDING"),
        ("mutex", "", "NO_FLAG_FOR_THE_REST"),
        ("mutex", "", "SILENT_WITHDRAWAL"),
        ("mutex", "", "NO_WAKE_AFTER_DEATH"),
        ("pause", "", "PAUSE_READ_BEFORE_LANE"),
        ("pause", "", "NO_WAIT_FOR_LANES"),
        ("pause", "", "NO_LOOK_AT_PAUSE_AFTERWARDS"),
        ("turns", "", "TURN_NOT_PASSED_ON"),
        ("turns", "", "NO_WAKE_AFTER_DEATH"),
        ("turns", "", "NO_REPEATED_WAKE"),
        ("turns", "", "WAKE_OF_ONE_CLEARS_FLAG"),
        ("turns", "PEEKS=1", "PEEK_SLEEPS_IN_TURN"),
        ("cache", "", "NO_SECOND_LOOK_AT_EPOCH"),
        ("cache", "MAY_DESTROY=1", "DESTROYED_READ_BEFORE_PIN"),
        ("cache", "", "PINS_READ_BEFORE_EPOCH_ENDS"),
        ("cache", "", "EPOCH_ENDS_OVER_OLDER_GARBAGE"),
        ("cache", "", "EPOCH_UNDONE"),
        ("cache", "", "PINS_OF_THE_DEAD_KEPT"),
        ("lease", "", "COUNTED_BEFORE_RETURNED"),
        ("lease", "", "RETURNS_READ_AFTER_SEARCH"),
        ("lease", "", "NO_COUNT_WITHOUT_A_RECORD"),
        ("lease", "", "RETURNED_BEFORE_SETTLING"),
        ("lease", "", "END_IGNORES_LEASES"),
        ("lease", "", "SILENT_ACKNOWLEDGEMENT"),
        ("watch", "", "NO_SECOND_LOOK"),
        ("watch", "", "WATCHED_BEFORE_ENTRY"),
        ("watch", "", "WATCHED_IS_A_FLAG"),
        ("watch", "", "CLEARED_BEFORE_RINGING"),
        ("watch", "", "BELL_OBSERVED_AFTER_LOOK"),
        ("watch", "BY_DESCRIPTOR=1", "BELL_OBSERVED_AFTER_SIGNAL"),
        ("watch", "MAY_KILL=1", "NO_WAKE_AFTER_DEATH"),
    ],
)
def test_a_flaw_is_caught(search, model, scenario, flaw):
    report = search(model, f"{scenario} {flaw}=1")
    assert "pan:1: assertion violated" in report
    assert "invalid array index" not in report
