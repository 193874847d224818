"""Copying samples into a batch, beside a bare streaming-store loop and memcpy."""

import platform

from harness import Ratio, Table, trials


def measure(quick: bool) -> list[Table]:
    ratios = [Ratio("Filling a batch against memcpy", "tstage", "memcpy")]
    if platform.machine() == "x86_64":
        label = "Filling a batch against bare streaming stores"
        ratios.append(Ratio(label, "tstage", "streaming_stores"))
    names = [*(ratio.theirs for ratio in ratios), "tstage"]
    samples = 64 if quick else 3584  # of 147 KiB each
    rows = trials("write", {name: (name, samples) for name in names}, quick, rounds=7)
    return [Table("Copying samples into a batch", rows, ratios)]
