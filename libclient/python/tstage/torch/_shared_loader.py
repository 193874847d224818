"""A trainer's end of a shared loader."""

import functools
import operator
import os
import pickle
import secrets
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed

import tstage
from tstage._packing import unpack
from tstage.torch import _session
from tstage.torch._holdings import holdings_of
from tstage.torch._session import Kind, Trainer

_APPEARANCE_S = 60.0
_POLL_S = 0.05


def _distributed_job() -> str | None:
    if "MASTER_PORT" in os.environ:
        return f"{os.environ.get('MASTER_ADDR')}:{os.environ['MASTER_PORT']}"
    return "" if torch.distributed.is_available() and torch.distributed.is_initialized() else None


@functools.cache
def _spend_read_only_warning() -> None:
    """Torch warns once in a process about a read-only buffer. With copy=False the user knows."""
    with warnings.catch_warnings(action="ignore"):
        torch.frombuffer(b"\0", dtype=torch.uint8)


class _Server:
    """The session that serves a name, through a client of its own."""

    def __init__(self, name: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        advice = f"start tstage.torch.share(loader, {name!r}) on this host, or raise timeout="
        try:
            self.client = tstage.connect(timeout=timeout)
        except tstage.Unavailable as error:
            raise tstage.Unavailable(
                f"no loader is shared as {name!r}: {advice} ({error})"
            ) from None
        # Batches refer to the client, and must not keep a forgotten trainer among the readers.
        self.close = weakref.finalize(self, self.client.close)
        while not self._find(name):
            if time.monotonic() >= deadline:
                raise tstage.NotFound(
                    f"no loader was shared as {name!r} in {timeout:g} s: {advice}"
                )
            time.sleep(_POLL_S)

    def _find(self, name: str) -> bool:
        try:
            notice = self.client.variable(name)
            if (notice.dtype, notice.shape) != ("int64", (2,)):
                raise tstage.InvalidArgument(f"{name!r} is a variable, not a shared loader")
            session = memoryview(notice)[_session.SESSION_ID]
            self.length = memoryview(notice)[_session.LENGTH]
            self.feed = self.client.feed(_session.feed_name(name, session))
            self.joins = self.client.queue(_session.joins_name(name, session))
        except tstage.NotFound:
            return False
        return True


class _Membership:
    """One trainer's place in a server's stream."""

    def __init__(self, server: _Server, name: str, shard: tuple[int, int]) -> None:
        self._name = name
        self._rank, self._ranks = shard
        self._token = f"tstage.trainer.{os.getpid()}.{secrets.token_hex(4)}"
        self._presence = server.client.temporary_variable(self._token, (), "uint8")
        self._tuples = server.client.iterator(_session.FEED_DTYPES)
        self._tuples.make(server.feed)
        job_shards = min(self._ranks, int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks)))
        server.joins.put(
            [pickle.dumps(Trainer(self._token, shard, _distributed_job(), job_shards))]
        )

        # A trainer of whole batches may start in mid-epoch. A rank waits to be named in a start.
        self._taking = self._ranks == 1
        self._position: int | None = None  # in the epoch; None before it has begun
        self._mine: list[tstage.Tensor] | None = None

    def leave_epoch(self) -> None:
        """Pass over what remains of an epoch that has begun."""
        if self._position is not None:
            self._taking = False

    def _read(self, timeout: float | None) -> tuple[int, list[tstage.Tensor]]:
        loader = f"the loader shared as {self._name!r}"
        try:
            kind, *buffers = self._tuples.get_next(timeout=timeout)
        except tstage.EndOfSequence:
            raise tstage.EndOfSequence(
                f"{loader} has served its last epoch: raise share()'s epochs, or leave it None"
            ) from None
        except tstage.Unavailable:
            raise tstage.Unavailable(f"{loader} has died: see the output of its process") from None
        except tstage.Timeout:
            raise tstage.Timeout(
                f"{loader} sent nothing for {timeout:g} s: it is slow, or waits for other trainers"
            ) from None
        if bytes(kind)[0] == Kind.FAILURE:
            raise tstage.Unavailable(f"{loader} failed with {unpack(buffers)}")
        return bytes(kind)[0], buffers

    def next_batch(self, timeout: float | None) -> list[tstage.Tensor] | None:
        """The buffers of this trainer's next batch, or None at the end of the epoch."""
        while True:
            kind, buffers = self._read(timeout)
            if kind == Kind.EPOCH_START:
                self._taking = self._ranks == 1 or self._token in unpack(buffers)
                self._position = 0 if self._taking else None
            elif not self._taking:
                continue
            elif kind == Kind.EPOCH_END:
                begun, self._position, self._mine = self._position is not None, None, None
                if begun:
                    return None
            else:
                # A rank gets its batch once the last rank's has come, so an uneven tail is dropped
                # without anyone knowing the length, and no rank holds up a step that it waits for.
                position = self._position or 0
                self._position = position + 1
                if position % self._ranks == self._rank:
                    self._mine = buffers
                if self._position % self._ranks == 0:
                    mine, self._mine = self._mine, None
                    return mine


class _Epoch(Iterator[Any]):
    """Not a generator, which could not go on after a timeout."""

    def __init__(
        self, server: _Server, membership: _Membership, copy: bool, timeout: float | None
    ) -> None:
        self._server, self._membership = server, membership
        self._copy, self._timeout = copy, timeout
        self._ended = False

    def __next__(self) -> Any:
        buffers = None if self._ended else self._membership.next_batch(self._timeout)
        if buffers is None:
            self._ended = True
            raise StopIteration
        client = self._server.client
        keep = holdings_of(client).keep
        return unpack([keep(client, buffer, copy=self._copy) for buffer in buffers])


class SharedLoader:
    """The batches that share(loader, name) serves in another process. Each iteration is an epoch.

    With `shard=(i, n)` it yields batch i of every n and drops an uneven tail. Batches are this
    trainer's own; with `copy=False` they are the memory that all read, and must not be written.
    `timeout` bounds each wait. If it is None, the loader has a minute to appear and then any time.

    The trainer joins when it first iterates. Until close(), its collection or the end of its
    process, the loader waits for it.
    """

    __module__ = "tstage.torch"

    def __init__(
        self,
        name: str,
        *,
        shard: tuple[int, int] = (0, 1),
        copy: bool = True,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"the name must be a str, not {type(name).__name__}")
        try:
            rank, ranks = map(operator.index, shard)
        except (TypeError, ValueError):
            rank = ranks = 0
        if not 0 <= rank < ranks:
            raise tstage.InvalidArgument(f"shard must be (i, n) with 0 <= i < n, not {shard!r}")
        self._name, self._shard, self._copy, self._timeout = name, (rank, ranks), copy, timeout
        self._server: _Server | None = None
        self._membership: _Membership | None = None

    def _find_server(self) -> _Server:
        if self._server is None:
            timeout = _APPEARANCE_S if self._timeout is None else self._timeout
            self._server = _Server(self._name, timeout)
        return self._server

    def __len__(self) -> int:
        length = self._find_server().length
        if length == _session.NO_LENGTH:
            raise TypeError(f"the loader shared as {self._name!r} has no len()")
        return length // self._shard[1]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        server = self._find_server()
        if self._membership is None:
            self._membership = _Membership(server, self._name, self._shard)
        if not self._copy:
            _spend_read_only_warning()
        self._membership.leave_epoch()
        return _Epoch(server, self._membership, self._copy, self._timeout)

    def close(self) -> None:
        """Leave, so that the others no longer wait for this trainer. Its batches stay valid."""
        if self._server is not None:
            self._server.close()
        self._server = self._membership = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_server": None, "_membership": None}
