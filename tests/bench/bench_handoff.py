"""One-way time between two pinned processes, beside its floors and iceoryx."""

import contextlib
import fcntl
import subprocess
import sys
from collections.abc import Iterator

from harness import HERE, Ratio, Table, server, trials

ROUDI = "/usr/bin/iox-roudi"
CHANNELS = ["cache_line", "rte_ring", "unix_socket", "iceoryx", "queue", "map"]
SIZES = {"4KiB": 4 << 10, "1MiB": 1 << 20, "64MiB": 64 << 20}


@contextlib.contextmanager
def roudi() -> Iterator[None]:
    """Iceoryx's daemon. A host can have only one, so runs take turns, and nobody else's is used."""
    command = [ROUDI, "--config-file", HERE / "roudi.toml", "--monitoring-mode", "off"]
    with open(ROUDI, "rb") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        with server(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            log = ""
            while "RouDi is ready" not in log:
                line = process.stdout.readline()
                if not line:
                    sys.exit(f"{log}iox-roudi did not start. Is another one running?")
                log += line
            yield


def measure(quick: bool) -> list[Table]:
    small = {name: (name, 64) for name in CHANNELS}
    large = {
        f"{name}_{label}": (name, size)
        for name in ("queue", "map")
        for label, size in SIZES.items()
    }
    with roudi():
        rows = trials("handoff", small | large, quick, rounds=21, milliseconds=50)
    ratios = [
        Ratio("Queue hand-off against a bare rte_ring", "queue", "rte_ring", target=1 / 2),
        Ratio("Map hand-off against a bare rte_ring", "map", "rte_ring", target=1 / 3),
        Ratio("Queue hand-off against iceoryx", "queue", "iceoryx", target=3),
        Ratio("Map hand-off against iceoryx", "map", "iceoryx", target=5),
        Ratio("Queue hand-off against a Unix socket", "queue", "unix_socket"),
        Ratio("Queue hand-off, 64 MiB against 64 B", "queue_64MiB", "queue"),
        Ratio("Map hand-off, 64 MiB against 64 B", "map_64MiB", "map"),
    ]
    return [Table("Hand-off, one way", rows, ratios)]
