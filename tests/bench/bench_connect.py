"""Connecting to a warm 1 GiB container and a first hand-off, beside rte_eal_init."""

from harness import Ratio, Table, trials


def measure(quick: bool) -> list[Table]:
    staged_mib = 16 if quick else 1024
    rows = trials(
        "connect", {n: (n, staged_mib) for n in ("rte_eal_init", "tstage")}, quick, rounds=5
    )
    ratio = Ratio("Connecting against rte_eal_init", "tstage", "rte_eal_init")
    return [Table("Connect and first hand-off", rows, [ratio])]
