"""What the kernel says about pages, to hold against what the broker says."""

import json
import os
import re
from pathlib import Path

import numpy
from cli.shell import run

import tstage

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BASE_PAGE = os.sysconf("SC_PAGE_SIZE")


class Pool:
    """The host's pool of hugetlb pages of one size."""

    def __init__(self, page_size):
        self.page_size = page_size
        self.folder = Path(f"/sys/kernel/mm/hugepages/hugepages-{page_size // KIB}kB")

    def read(self, name):
        return int((self.folder / f"{name}_hugepages").read_text())

    def available(self):
        return self.read("free") - self.read("resv") if self.folder.exists() else 0

    def offers_pages(self):
        return self.folder.exists() and (self.available() or self.read("nr_overcommit"))

    def settings(self):
        """The reserved pages and the allowed surplus. nr_hugepages counts the surplus in use."""
        return self.read("nr") - self.read("surplus"), self.read("nr_overcommit")

    def restore(self, settings):
        """Not with hugeadm, which would turn the pages that it frees into allowed surplus."""
        for name, value in zip(("nr", "nr_overcommit"), settings, strict=True):
            if self.read(name) != value:
                (self.folder / f"{name}_hugepages").write_text(str(value))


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
