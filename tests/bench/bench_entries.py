"""The size of a cache's small entries, and the cost of a hit among millions of them."""

from harness import HERE, Ratio, Table, python, sample

FEW, MANY = 100_000, 2_500_000
LAYERS = {"cache": "Cache.get", "dataset": "CachedDataset"}


def measure(quick: bool) -> list[Table]:
    few, many = (FEW // 100, MANY // 100) if quick else (FEW, MANY)
    rows, ratios = {}, []
    for layer, label in LAYERS.items():
        figures = sample(python("torch"), HERE / "entries_trial.py", layer, few, many)()
        rows |= {f"{layer}_{count}": row for count, row in figures.items()}
        words = f"{label}, {many:,} entries against {few:,}"
        ratios.append(Ratio(words, f"{layer}_{many}", f"{layer}_{few}"))
    return [Table("Entries of 784 bytes", rows, ratios)]
