"""Sizes, and the host's pools of hugetlb pages."""

from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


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
