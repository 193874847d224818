"""Holds the source to the interface of the last release.

Each part of the interface is described as a set of facts, one to a line. The facts are worded so
that an addition only adds lines, while a removal or a change loses one. Run as a program, this
module stores the present facts as the released ones.
"""

import sys
from pathlib import Path

from . import c_library, commands, python_package, status

RELEASED = Path(__file__).with_name("released")
PARTS = {"c": c_library, "python": python_package, "commands": commands, "status": status}


def lost(part, facts, folder=RELEASED):
    """The released facts that no longer hold."""
    return sorted(set((folder / f"{part}.txt").read_text().splitlines()) - facts)


def record(present, folder=RELEASED):
    if broken := [fact for part, facts in present.items() for fact in lost(part, facts, folder)]:
        sys.exit("\n  ".join(["nothing was stored, for these no longer hold:", *broken]))
    for part, facts in present.items():
        (folder / f"{part}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


if __name__ == "__main__":
    record({name: part.describe() for name, part in PARTS.items()})
