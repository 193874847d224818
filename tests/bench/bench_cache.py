"""Cached photographs beside torch's loader, a list and other caches."""

from harness import HERE, Ratio, Table, python, sample

RECIPES = {
    "pil": "Crop, flip and normalise on PIL images",
    "uint8": "Crop and flip on uint8 tensors",
    "validation": "A validation set, cached after its transform",
}
PEERS = {"stocaching": "stocaching", "manager": "a manager's dict", "memmap": "a memmap"}


def measure(quick: bool) -> list[Table]:
    def trial(what: str) -> dict[str, dict[str, float]]:
        files, rounds = (64, 1) if quick else (512, 11)
        rows = sample(python("vision"), HERE / "cache_trial.py", what, files, rounds)()
        return {f"{what}_{name}": figures for name, figures in rows.items()}

    def table(recipe: str) -> Table:
        def ratio(label: str, ours: str, theirs: str) -> Ratio:
            return Ratio(f"{label} ({recipe})", f"{recipe}_{ours}", f"{recipe}_{theirs}")

        ratios = [
            ratio("Cache against torch's loader", "cached", "torch"),
            ratio("Cache against a list", "cached", "list"),
            *(ratio(f"Cache against {label}", "cached", peer) for peer, label in PEERS.items()),
            ratio("First epoch against no cache", "first_cached", "first_uncached"),
            ratio("Refilling against no cache", "first_refilled", "first_uncached"),
        ]
        if recipe == "uint8":
            ratios.append(ratio("Cache against decode_image", "cached", "torch_decode_image"))
        return Table(RECIPES[recipe], trial(recipe), ratios)

    return [*map(table, RECIPES), Table("Four trainers on one named cache", trial("trainers"), [])]
