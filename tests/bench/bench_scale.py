"""What a large container costs the others, as it grows tenfold."""

from harness import HERE, Table, interleave, python, sample


def measure(quick: bool) -> list[Table]:
    def rows(trial: str, unit: str, counts: tuple[int, int]) -> dict[str, dict[str, float]]:
        command = python("torch"), HERE / "scale_trial.py", trial
        counts = (counts[0] // 100,) if quick else counts
        contenders = {f"{count}_{unit}": sample(*command, count) for count in counts}
        return interleave(contenders, 1 if quick else 3)

    tuples = rows("tuples", "tuples", (200_000, 2_000_000))
    waits, times = (
        {
            row: {name: value for name, value in figures.items() if ("beside" in name) == beside}
            for row, figures in tuples.items()
        }
        for beside in (True, False)
    )
    return [
        Table("Longest wait of an open in another container", waits, []),
        Table("Work on a large container", times, []),
        Table("Many objects", rows("objects", "objects", (1000, 10_000)), []),
        Table("Many clients", rows("clients", "clients", (400, 4000)), []),
    ]
