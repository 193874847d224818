"""Hand-off to a consumer that is asleep, beside a bare futex wake."""

from harness import Ratio, Table, trials


def measure(quick: bool) -> list[Table]:
    sizes = {name: (name, 64) for name in ("futex", "queue", "map")}
    ratios = [
        Ratio("Waking through a queue against a bare futex", "queue", "futex", target=1 / 1.2),
        Ratio("Waking through a map against a bare futex", "map", "futex", target=1 / 1.2),
    ]
    return [Table("Hand-off to a sleeping consumer", trials("wake", sizes, quick), ratios)]
