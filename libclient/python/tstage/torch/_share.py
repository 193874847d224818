"""The serving end of a loader that several trainers share."""

import contextlib
import functools
import numbers
import pickle
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import tstage
from tstage._default_client import connect_where_others_look
from tstage._packing import Packed
from tstage.torch import _session
from tstage.torch._session import Kind, Trainer
from tstage.torch._transport import patiently

# How often a server that is held up looks whether it still has trainers.
_CHECK_S = 0.25


class _Roster:
    """Who takes part in the current epoch, and who waits for the next."""

    def __init__(self, joins: tstage.Queue) -> None:
        self._joins = joins
        self._admitted: list[Trainer] = []
        self._waiting: list[Trainer] = []

    def _is_alive(self, trainer: Trainer) -> bool:
        try:
            self._joins.client.variable(trainer.token)
        except tstage.NotFound:
            return False
        except tstage.Unavailable:
            pass  # Only the broker knows, and hand-offs go on without it.
        return True

    def _update(self, timeout: float | None) -> None:
        with contextlib.suppress(tstage.Timeout):
            while True:
                (request,) = self._joins.get(timeout=timeout)
                trainer = pickle.loads(memoryview(request))
                (self._admitted if trainer.shard[1] == 1 else self._waiting).append(trainer)
                timeout = 0
        self._admitted = list(filter(self._is_alive, self._admitted))
        self._waiting = list(filter(self._is_alive, self._waiting))

    def _job_is_complete(self, rank: Trainer) -> bool:
        """Ranks that began in different epochs would wait for each other for ever."""
        if rank.job is None:
            return True
        peers = (peer for peer in self._admitted + self._waiting if peer.job == rank.job)
        shards = {peer.shard for peer in peers if peer.shard[1] == rank.shard[1]}
        return len(shards) >= rank.job_shards

    def anyone_left(self) -> bool:
        self._update(timeout=0)
        return bool(self._admitted)

    def admit(self, least: int) -> list[str]:
        """Wait until `least` trainers can start an epoch, and return the tokens of all that do."""
        self._update(timeout=0)
        while True:
            ready = list(filter(self._job_is_complete, self._waiting))
            if len(self._admitted) + len(ready) >= least:
                break
            self._update(timeout=None)
        self._admitted += ready
        self._waiting = [trainer for trainer in self._waiting if trainer not in ready]
        return [trainer.token for trainer in self._admitted]


class _Server:
    def __init__(self, client: tstage.Client, name: str, length: int) -> None:
        try:
            self._notice = client.temporary_variable(name, (2,), "int64")
        except tstage.AlreadyExists:
            raise tstage.AlreadyExists(
                f"cannot share a loader as {name!r}: another loader or object has that name"
            ) from None
        session = secrets.randbits(32) + 1
        self._feed = client.feed(
            _session.feed_name(name, session), _session.FEED_DTYPES, ephemeral=True
        )
        self._feed.wait_for_readers(0)  # From here on, trainers learn of this process's death.
        self._roster = _Roster(
            client.queue(_session.joins_name(name, session), ["uint8"], ephemeral=True)
        )
        memoryview(self._notice)[_session.LENGTH] = length
        memoryview(self._notice)[_session.SESSION_ID] = session

    def _build(self, kind: Kind, value: object) -> list[Any]:
        packed = Packed(value)
        client = self._feed.client
        return [kind, *(patiently(self._has_unread, pack.build, client) for pack in packed.packs)]

    def _has_unread(self) -> bool:
        """What a slow trainer has yet to read will be freed, however long that takes."""
        return self._feed.size() > 0

    def _send(self, kind: Kind, value: object = None) -> bool:
        """False if all the trainers have gone."""
        put = functools.partial(self._feed.put, self._build(kind, value), timeout=_CHECK_S)
        while True:
            try:
                patiently(self._has_unread, put)
                return True
            except tstage.Timeout:
                if not self._roster.anyone_left():
                    return False

    def serve_epoch(self, loader: Iterable[Any], trainers: int) -> bool:
        """False if all the trainers left before its last batch."""
        if not self._send(Kind.EPOCH_START, self._roster.admit(trainers)):
            return False
        for batch in loader:
            if not self._send(Kind.BATCH, batch):
                return False
        self._send(Kind.EPOCH_END)
        return True

    def finish(self) -> None:
        self._feed.finish()

    def report(self, error: Exception) -> None:
        with contextlib.suppress(tstage.Error):
            values = self._build(Kind.FAILURE, f"{type(error).__name__}: {error}")
            self._feed.put(values, timeout=_CHECK_S)


def _length_of(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        return _session.NO_LENGTH


def _set_epoch(loader: object, epoch: int) -> None:
    """What a training loop does for DistributedSampler, which else repeats its order."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
    for candidate in (batch_sampler, sampler):
        if candidate is not None and hasattr(candidate, "set_epoch"):
            candidate.set_epoch(epoch)


def _check_count(what: str, count: object) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise tstage.InvalidArgument(f"{what} must be an integer of 1 or more, not {count!r}")


def share(
    loader: Iterable[Any], name: str, *, trainers: int = 1, epochs: int | None = None
) -> None:
    """Serve the batches of `loader` to every SharedLoader(name) on this host.

    The first epoch starts once `trainers` trainers are iterating. Returns after `epochs` epochs, or
    never if that is None. An epoch that all its trainers leave is served anew to the next ones.
    With no broker running, it starts one that exits after its last client.
    """
    _check_count("trainers", trainers)
    if epochs is not None:
        _check_count("epochs", epochs)
    if isinstance(loader, str) or not isinstance(loader, Iterable):
        raise TypeError(f"share() takes a loader and then a name, not {type(loader).__name__}")
    if isinstance(loader, Iterator) and epochs != 1:
        raise tstage.InvalidArgument(
            "an iterator can be read only once: share the loader itself, or pass epochs=1"
        )

    with connect_where_others_look() as client:
        server = _Server(client, name, _length_of(loader))
        epoch = 0
        try:
            while epoch != epochs:
                _set_epoch(loader, epoch)
                epoch += server.serve_epoch(loader, trainers)
                trainers = 1
        except Exception as error:
            server.report(error)
            raise
        server.finish()
