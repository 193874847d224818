"""Hand-off to a consumer that is asleep, beside a bare futex wake, and to one among 64."""

from harness import Ratio, Table, trials

CROWDS = {"queue": "a queue's gets", "pop": "a map's pops", "key": "a map's gets by key"}


def measure(quick: bool) -> list[Table]:
    sizes = {name: (name, 64) for name in ("futex", "queue", "map")}
    ratios = [
        Ratio(f"Waking through a {name} against a bare futex{what}", name, "futex", figure)
        for figure, what in [("ns", ""), ("cpu_ns", ", CPU")]
        for name in ("queue", "map")
    ]
    crowds = {f"{way}_{count}_asleep": (way, count) for way in CROWDS for count in (1, 64)}
    crowd_ratios = [
        Ratio(f"64 sleepers against 1, CPU, {label}", f"{way}_64_asleep", f"{way}_1_asleep")
        for way, label in CROWDS.items()
    ]
    return [
        Table("Hand-off to a sleeping consumer", trials("wake", sizes, quick), ratios),
        Table(
            "A put beside many sleepers", trials("sleepers", crowds, quick, rounds=5), crowd_ratios
        ),
    ]
