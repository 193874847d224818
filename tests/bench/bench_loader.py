"""tstage.torch.DataLoader beside torch's loader."""

from harness import HERE, Ratio, Table, interleave, python, sample

WORKLOADS = ["images", "tokens", "ragged", "jpeg"]


def measure(quick: bool) -> list[Table]:
    def compare(workload: str) -> dict[str, dict[str, float]]:
        trial = (python("torch"), HERE / "loader_trial.py", workload)
        contenders = {
            f"{workload}_{loader}": sample(*trial, loader, 0.2 if quick else 1.5)
            for loader in ("tstage", "torch")
        }
        return interleave(contenders, rounds=1 if quick else 3)

    rows = {name: row for workload in WORKLOADS for name, row in compare(workload).items()}
    ratios = [
        Ratio(f"DataLoader, {workload}", f"{workload}_tstage", f"{workload}_torch")
        for workload in WORKLOADS
    ]
    ratios += [
        Ratio(f"DataLoader, memory on {name}", f"{name}_tstage", f"{name}_torch", "peak_memory_mib")
        for name in WORKLOADS
    ]
    recording = sample(python("torch"), HERE / "loader_recording_trial.py", 0.5 if quick else 20)()
    return [
        Table("One trainer with one persistent worker", rows, ratios),
        Table(
            "Tokens, with and without what restarts and resuming need",
            {name: {"batches_per_s": rate} for name, rate in recording.items()},
            [Ratio("Restarts and state, against neither", "resumable", "plain")],
        ),
    ]
