"""An uncontended lock and consume, beside a process-shared robust pthread mutex."""

from harness import Ratio, Table, trials


def measure(quick: bool) -> list[Table]:
    rows = trials("mutex", {name: (name, 1) for name in ("pthread", "tstage")}, quick)
    ratio = Ratio("Mutex against a robust pthread mutex", "tstage", "pthread")
    return [Table("Uncontended lock and unlock", rows, [ratio])]
