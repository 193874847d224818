"""tstage.torch.DataLoader and SharedLoader beside torch's loader."""

from harness import HERE, Ratio, Table, interleave, python, sample

TARGETS = {"images": 6, "tokens": 18, "ragged": 25, "jpeg": None}


def measure(quick: bool) -> list[Table]:
    def compare(workload: str) -> dict[str, dict[str, float]]:
        trial = (python("torch"), HERE / "loader_trial.py", workload)
        contenders = {
            f"{workload}_{loader}": sample(*trial, loader, 0.2 if quick else 1.5)
            for loader in ("tstage", *(["resumable"] if workload == "tokens" else []), "torch")
        }
        return interleave(contenders, rounds=1 if quick else 3)

    rows = {name: row for workload in TARGETS for name, row in compare(workload).items()}
    ratios = [
        Ratio(f"DataLoader, {workload}", f"{workload}_tstage", f"{workload}_torch", target)
        for workload, target in TARGETS.items()
    ]
    ratios.append(
        Ratio("Restarts and state, against neither", "tokens_resumable", "tokens_tstage", 0.9)
    )
    ratios += [
        Ratio(
            f"DataLoader, memory on {name}",
            f"{name}_tstage",
            f"{name}_torch",
            0.95,
            "peak_memory_mib",
        )
        for name in ("images", "tokens")
    ]
    sharing = Ratio("Four trainers on JPEGs, CPU", "sweep_tstage", "sweep_torch", 3, "cpu_ms")
    return [
        Table("One trainer with one persistent worker", rows, ratios),
        Table(
            "Four trainers, on one shared loader or on a loader each", compare("sweep"), [sharing]
        ),
    ]
