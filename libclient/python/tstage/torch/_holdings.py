"""Lets users keep any number of batches: near the quota, new ones move to private memory."""

import functools
import time
import warnings
import weakref

import tstage
from tstage.torch._packing import Buffer
from tstage.torch._stacking import NO_MEMORY

# Estimates of what a buffer and a container take beyond the payload that the status counts.
_OVERHEAD = 512
_CONTAINER_OVERHEAD = 2 << 20

_FIRST_ALLOWANCE = 1 << 20
_RECHECK_S = 0.5


class Holdings:
    """The shared buffers that this process has received from one container and still refers to.

    The broker is asked how full the pool is only when they outgrow an allowance, so a loop that
    drops its batches stops asking after the first few.
    """

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[tstage.Tensor], int] = {}
        self._held = 0
        self._allowance = _FIRST_ALLOWANCE
        self._refuse_until = 0.0
        self._warned = False

    def keep(self, client: tstage.Client, buffer: tstage.Tensor, *, copy: bool = False) -> Buffer:
        """Return memory with the contents of `buffer` that may be held for ever."""
        size = buffer.nbytes + _OVERHEAD
        if self._held + size <= self._allowance or self._extend_allowance(client, size):
            try:
                kept = buffer.to(buffer.device) if copy else buffer
            except NO_MEMORY:
                pass
            else:
                self._sizes[weakref.ref(kept, self._forget)] = size
                self._held += size
                return kept
        return self.copy_out(buffer)

    def copy_out(self, buffer: tstage.Tensor) -> Buffer:
        self.warn_once()
        return bytearray(memoryview(buffer))

    def _forget(self, reference: weakref.ref[tstage.Tensor]) -> None:
        size = self._sizes.pop(reference)
        self._held -= size

    def _extend_allowance(self, client: tstage.Client, size: int) -> bool:
        if time.monotonic() < self._refuse_until:
            return False
        try:
            status = client.status()
        except (tstage.Unavailable, tstage.Timeout):
            pass
        else:
            broker, (container,) = status["broker"], status["containers"]
            limit = broker["max_memory"] - (broker["bytes_mapped"] - container["bytes_mapped"])
            limit = min(limit, container["quota"] or limit) - _CONTAINER_OVERHEAD
            if container["bytes_in_use"] + len(self._sizes) * _OVERHEAD < limit * 2 // 3:
                self._allowance = self._held + size + limit // 32
                return True
        self._refuse_until = time.monotonic() + _RECHECK_S
        return False

    def warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "tstage's shared memory is near its quota, so batches are copied to private "
                "memory, which is slower. Keep fewer batches or raise tstaged's --max-memory; "
                "`tstage status` shows who holds what.",
                stacklevel=2,
            )


@functools.cache
def holdings_in(socket: str, container: str) -> Holdings:
    return Holdings()
