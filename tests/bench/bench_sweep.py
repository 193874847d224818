"""Four trainers on shared loaders of photographs, beside four with torch's loaders."""

from harness import HERE, Ratio, Table, interleave, python, sample

# For each schedule: its title, the photographs in an epoch, and the rounds.
SCHEDULES = {
    "in_step": ("in step", 768, 3),
    "apart": ("a third of an epoch apart, with the cache", 1536, 1),
}
RECIPES = ("pil", "uint8")


def measure(quick: bool) -> list[Table]:
    tables = []
    for schedule, (title, photographs, rounds) in SCHEDULES.items():
        trial = (python("vision"), HERE / "sweep_trial.py", schedule)
        contenders = {
            f"{schedule}_{recipe}_{kind}": sample(
                *trial, recipe, kind, 64 if quick else photographs
            )
            for recipe in RECIPES
            for kind in ("tstage", "torch")
        }
        ratios = [
            Ratio(
                f"Four trainers {schedule.replace('_', ' ')}, {recipe}, CPU",
                f"{schedule}_{recipe}_tstage",
                f"{schedule}_{recipe}_torch",
            )
            for recipe in RECIPES
        ]
        rows = interleave(contenders, rounds=1 if quick else rounds)
        tables.append(Table(f"Four trainers {title}", rows, ratios))
    return tables
