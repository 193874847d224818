"""Turns measured tables into JSON keys, Markdown and the figures of docs/benchmarks.md."""

import datetime
import json
import os
import platform
import subprocess
from pathlib import Path

import chart
from harness import Figures, Ratio, Table

MARKER = "<!-- tests/bench/run all rewrites everything below this line. -->\n"


def flatten(tables: list[Table]) -> Figures:
    return {
        f"{row}_{figure}": value
        for table in tables
        for row, figures in table.rows.items()
        for figure, value in figures.items()
    }


def _grid(rows: list[list[str]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0]] + ["-" * (width - 1) + ":" for width in widths[1:]]
    return "".join(
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |\n"
        for row in [rows[0], rule, *rows[1:]]
    )


def _verdict(ratio: Ratio, advantage: float) -> list[str]:
    if ratio.target is None:
        return ["", ""]
    return [f"{ratio.target:.2g}", "met" if advantage >= ratio.target else "missed"]


def markdown(tables: list[Table]) -> str:
    parts = []
    for table in tables:
        names = list(dict.fromkeys(name for figures in table.rows.values() for name in figures))
        rows = [
            [row, *(chart.number(figures[name]) if name in figures else "" for name in names)]
            for row, figures in table.rows.items()
        ]
        parts += [f"### {table.title}\n", _grid([["", *names], *rows])]
        ratios = [
            [ratio.label, chart.number(advantage), *_verdict(ratio, advantage)]
            for ratio in table.ratios
            for advantage in [table.advantage(ratio)]
        ]
        if ratios:
            parts.append(_grid([["", "times better", "target", ""], *ratios]))
    return "\n".join(parts)


def describe_machine() -> str:
    fields = json.loads(subprocess.check_output(["lscpu", "--json"], env={"LC_ALL": "C"}))["lscpu"]
    cpu = {field["field"]: field["data"] for field in fields}
    compiler = subprocess.getoutput("${CC:-cc} --version")
    hypervisor = f" under {cpu['Hypervisor vendor:']}" if "Hypervisor vendor:" in cpu else ""
    return (
        f"Measured on {datetime.datetime.now(datetime.UTC):%Y-%m-%d} with {os.cpu_count()} CPUs of "
        f"{cpu['Model name:']}{hypervisor}, Linux {platform.release().split('-')[0]}\n"
        f"and {compiler.splitlines()[0]}. "
        f"Reserved hugepages: {Path('/proc/sys/vm/nr_hugepages').read_text().strip()}. "
        f"Load average at the start: {os.getloadavg()[0]:.2f}."
    )


def update_docs(page: Path, machine: str, tables: list[Table]) -> None:
    picture = page.with_suffix(".svg")
    picture.write_text(chart.draw(tables))
    image = f"![How many times better tstage is than each peer or floor]({picture.name})"
    prose = page.read_text().partition(MARKER)[0]
    page.write_text(f"{prose}{MARKER}\n{machine}\n\n{image}\n\n{markdown(tables)}")
