"""Memory behind a full feed with eight readers, beside that with one."""

from harness import Ratio, Table, trials


def measure(quick: bool) -> list[Table]:
    readers = {"one_reader": ("tstage", 1), "eight_readers": ("tstage", 8)}
    rows = trials("feed", readers, quick, rounds=3)
    ratio = Ratio("Feed memory, 8 readers against 1", "eight_readers", "one_reader")
    return [Table("Peak memory of a feed", rows, [ratio])]
