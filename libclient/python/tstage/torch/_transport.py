"""Carries a value from one of a loader's processes to another.

A sender never waits for the memory of a batch, since later batches might be holding it while the
trainer waits for this one. If the pool has no room, the batch spills: it goes through a nameless
temporary file, and only a note of that goes through the pool.
"""

import ctypes
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any

import tstage
from tstage.torch._holdings import holdings_in
from tstage.torch._packing import Pack, Packed, part_keys, unpack
from tstage.torch._stacking import NO_MEMORY

# How long a pool may be too full for a few hundred bytes before that is an error.
PATIENCE_S = 10.0


def new_key() -> int:
    """The first of a run of map keys that no other sender will use."""
    return int.from_bytes(os.urandom(7)) << 6


def put_patiently(put: Callable[..., None], *arguments: object) -> None:
    """A table may have to grow to take a tuple, and a put does not wait for that memory."""
    deadline = None
    while True:
        try:
            return put(*arguments)
        except tstage.ResourceExhausted:
            deadline = deadline or time.monotonic() + PATIENCE_S
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


class Spilled:
    """Pickles as a descriptor of a file that holds the packs, and unpickles as their value."""

    def __init__(self, client: tstage.Client, packs: list[Pack]) -> None:
        self._container = (client.socket, client.container)
        self._sizes = [pack.size for pack in packs]
        with tempfile.TemporaryFile() as file:
            base = 0
            for pack in packs:
                if pack.filled is not None:
                    file.seek(base)
                    file.write(memoryview(pack.filled))
                for offset, source, size in pack.pieces:
                    file.seek(base + offset)
                    if isinstance(source, int):
                        file.write((ctypes.c_char * size).from_address(source))
                    else:
                        file.write(source)
                base += pack.size
            self._descriptor = DupFd(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_spilled, (self._container, self._descriptor, self._sizes)


def _read_spilled(container: tuple[str, str], descriptor: Any, sizes: list[int]) -> Any:
    buffers = [bytearray(size) for size in sizes]
    with open(descriptor.detach(), "rb") as file:
        file.seek(0)
        for buffer in buffers:
            file.readinto(buffer)
    holdings_in(*container).warn_once()
    return unpack(buffers)


def stage(
    client: tstage.Client, packed: Packed, key: int, parts: Callable[[], tstage.Map]
) -> tstage.Tensor:
    """Put the parts of a value in their map, and return its head for the caller to send."""
    try:
        head, *buffers = [pack.build(client) for pack in packed.packs]
    except NO_MEMORY:
        return Packed(Spilled(client, packed.packs), key).packs[0].build(client, PATIENCE_S)
    for part_key, buffer in enumerate(buffers, key):
        put_patiently(parts().put, part_key, [buffer])
    return head


def collect(client: tstage.Client, head: tstage.Tensor, parts: Callable[[], tstage.Map]) -> Any:
    """The value whose head has arrived."""
    keep = holdings_in(client.socket, client.container).keep
    buffers = [keep(client, parts().get(key)[0]) for key in part_keys(head)]
    return unpack([keep(client, head), *buffers])
