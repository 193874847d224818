"""Four trainers on shared loaders of photographs, beside four with torch's loaders."""

from harness import HERE, Ratio, Table, interleave, python, sample

# For each schedule: its title, the photographs in an epoch, and the rounds.
SCHEDULES = {
    "in_step": ("in step", 768, 3),
    "apart": ("a third of an epoch apart, with the cache", 1536, 1),
}
DTYPES = ("float32", "uint8")


def measure(quick: bool) -> list[Table]:
    tables = []
    for schedule, (title, photographs, rounds) in SCHEDULES.items():
        trial = (python("torch"), HERE / "sweep_trial.py", schedule)
        contenders = {
            f"{schedule}_{dtype}_{kind}": sample(*trial, dtype, kind, 64 if quick else photographs)
            for dtype in DTYPES
            for kind in ("tstage", "torch")
        }
        ratios = [
            Ratio(
                f"Four trainers {schedule.replace('_', ' ')}, {dtype}, CPU",
                f"{schedule}_{dtype}_tstage",
                f"{schedule}_{dtype}_torch",
            )
            for dtype in DTYPES
        ]
        rows = interleave(contenders, rounds=1 if quick else rounds)
        tables.append(Table(f"Four trainers {title}", rows, ratios))
    return tables
