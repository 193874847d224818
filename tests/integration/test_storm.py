"""Random SIGKILL and SIGSTOP under load; tests/crash/storm.c checks each tuple as it goes."""

import json
import os
import subprocess

import pytest
from support.build import BUILD, TSTAGED

import tstage


@pytest.mark.parametrize(("workers", "rounds"), [("processes", 300), ("threads", 300)])
def test_a_storm_tears_doubles_and_leaks_nothing(tmp_path, workers, rounds):
    socket = str(tmp_path / "socket")
    with subprocess.Popen([TSTAGED, "--socket", socket]) as broker:
        try:
            with tstage.connect(socket=socket) as client:
                storm = subprocess.run(
                    [BUILD / "tests/crash/storm", workers, str(rounds), "1"],
                    env={**os.environ, "TSTAGE_SOCKET": socket},
                    stdout=subprocess.PIPE,
                    timeout=300,
                    check=True,
                )
                status = client.status()
                client.check()
        finally:
            broker.terminate()
    assert broker.returncode == 0

    figures = json.loads(storm.stdout)
    for activity in (
        "acknowledged",
        "locks",
        "jobs",
        "versions_read",
        "watcher_turns",
        "cache_hits",
    ):
        assert figures[activity] > 0, activity
    assert figures["jobs_lost"] == 0
    # Only a consumer that was killed with a tuple in its hands may take one with it.
    assert figures["undelivered"] <= figures["consumers_killed"]
    assert figures["undelivered"] <= status["containers"][0]["tuples_lost"]
    assert status["bytes_in_use"] == 0
    assert len(status["clients"]) == 1
