"""What the kernel says about pages, to hold against what the broker says."""

import json
import os
import re
from pathlib import Path

import numpy
from support.pages import KIB, MIB
from support.shell import run

import tstage

BASE_PAGE = os.sysconf("SC_PAGE_SIZE")


def mappings(smaps, container=""):
    """The fields of each region's entry in a smaps file, in bytes."""
    return [
        {name: int(kib) * KIB for name, kib in re.findall(r"^(\w+): +(\d+) kB$", entry, re.M)}
        for entry in re.split(r"\n(?=[0-9a-f]+-)", smaps)
        if f"memfd:tstage:{container}" in entry
    ]


def pages_of(mapping):
    """The kind and size of a touched mapping's pages, in the words of the status document."""
    if mapping["KernelPageSize"] > BASE_PAGE:
        return "hugetlb", mapping["KernelPageSize"]
    assert mapping["Rss"] > 0
    if mapping["ShmemPmdMapped"] == mapping["Rss"]:
        return "transparent", 2 * MIB
    return "normal", BASE_PAGE


def agreed_pages(done):
    """The pages of the region that a `filler` filled, once status and smaps agree on every one."""
    status, _, smaps = done.stdout.partition("\0")
    regions = json.loads(status)["regions"]
    reported = sorted((each["bytes"], each["pages"], each["page_size"]) for each in regions)
    assert reported == sorted((each["Size"], *pages_of(each)) for each in mappings(smaps))
    return reported[-1][1:]


def fill(size, *broker_options, through=(), **options):
    """Runs `filler` with a broker of its own, both behind the words in `through`."""
    command = [*through, "tstage", "run", *broker_options, "--", "filler", size]
    return run(*command, timeout=60, **options)


def resident_bytes(client):
    """The ordinary pages behind this process's mappings of a container."""
    smaps = Path("/proc/self/smaps").read_text()
    return sum(each["Rss"] for each in mappings(smaps, client.container))


def stamp(tensor, value):
    """Writes a byte in every MiB and at the end, which is where a short region would show."""
    view = numpy.asarray(tensor)
    view[::MIB] = view[-1:] = value
    return tensor


def has_stamp(tensor, value):
    view = numpy.asarray(tensor)
    return (view[::MIB] == value).all() and (view[-1:] == value).all()


def exhaust(client, nbytes):
    """Allocates until memory runs out; returns the tensors and the error's text."""
    held = []
    try:
        while True:
            held.append(stamp(client.empty(nbytes, "uint8"), len(held) % 251))
    except tstage.ResourceExhausted as refusal:
        return held, str(refusal)
