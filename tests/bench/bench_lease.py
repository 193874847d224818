"""A lease and its acknowledgement beside a get, in C and in Python."""

from harness import HERE, Ratio, Table, broker, interleave, python, sample, trials

TUPLES = 256


def measure(quick: bool) -> list[Table]:
    rows = trials("lease", {f"c_{way}": (way, TUPLES) for way in ("get", "lease")}, quick)
    trial = (python("torch"), HERE / "lease_trial.py", TUPLES, 10 if quick else 200)
    with broker():
        contenders = {f"python_{way}": sample(*trial, way) for way in ("get", "lease", "with")}
        rows |= interleave(contenders, rounds=1 if quick else 11)
    ratios = [
        Ratio("Lease and acknowledge against a get, C", "c_lease", "c_get"),
        Ratio("Lease and acknowledge against a get, Python", "python_lease", "python_get"),
        Ratio("The same through `with`", "python_with", "python_get"),
    ]
    return [Table("Taking a tuple from a queue", rows, ratios)]
