"""Everything that depends on what PyTorch does not document.

Torch's own iterator and worker loop run the loader, so order, seeds and errors are those of the
installed version. They reach their queues through the multiprocessing context, which is ours.
"""

import os
import signal
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._tensor import _rebuild_from_type_v2
from torch._utils import ExceptionWrapper, _rebuild_tensor_v2, _rebuild_tensor_v3
from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL, collate
from torch.utils.data.dataloader import DataLoader, _MultiProcessingDataLoaderIter

_WORKER_CHECK_S = 0.2

torch_collate_tensors: Callable[..., torch.Tensor] = collate.collate_tensor_fn


def redirect_collation(
    collate_tensors: Callable[..., torch.Tensor], new_bytes: Callable[[int], torch.Tensor]
) -> None:
    """Keep default_collate, and the many copies of it in other libraries, out of /dev/shm."""
    if collate.default_collate_fn_map[torch.Tensor] is torch_collate_tensors:
        collate.default_collate_fn_map[torch.Tensor] = collate_tensors

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type == "cpu":
            return new_bytes(size).untyped_storage()
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]


def reduce_subclass(tensor: torch.Tensor, protocol: int) -> Any:
    """Pickle a tensor subclass around a plain tensor, not around the whole of its storage."""
    reduced: Any = tensor.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
    if reduced[0] is not _rebuild_from_type_v2:
        return reduced
    rebuild, subclass, _, state = reduced[1]
    if rebuild not in (_rebuild_tensor_v2, _rebuild_tensor_v3) or tensor.requires_grad:
        return reduced
    plain = tensor.as_subclass(torch.Tensor)
    return _rebuild_from_type_v2, (torch.detach, subclass, (plain,), state)


def failure_in_place_of(result: tuple[int, object]) -> tuple[int, object]:
    """A worker's result that raises the exception being handled, at the position of `result`."""
    where = "while a DataLoader worker pickled a batch"
    return result[0], ExceptionWrapper(where=where)  # type: ignore[no-untyped-call]


class WorkerIterator(_MultiProcessingDataLoaderIter):
    """Torch's iterator, but it notices a dead worker at once and says which one and why."""

    _workers: list[Any]
    _workers_done_event: Any

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._next_worker_check = 0.0
        self._trainer_pid = os.getpid()
        super().__init__(loader)

    def _try_get_data(self, timeout: float = MP_STATUS_CHECK_INTERVAL) -> tuple[bool, Any]:
        now = time.monotonic()
        deadline = now + timeout
        while now < deadline:
            if now >= self._next_worker_check:
                self._next_worker_check = now + _WORKER_CHECK_S
                self._raise_for_dead_workers(self._workers_status)
            working = self._workers_status.copy()
            try:
                arrived, data = super()._try_get_data(min(deadline - now, _WORKER_CHECK_S))  # type: ignore[no-untyped-call]
            except RuntimeError:
                self._raise_for_dead_workers(working)
                raise
            if arrived:
                return True, data
            now = time.monotonic()
        if self._timeout > 0:
            late = sorted({task[0] for task in self._task_info.values() if len(task) == 1})
            names = ", ".join(map(self._describe, late)) or "its workers to start an epoch"
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds, waiting for {names}")
        return False, None

    def _raise_for_dead_workers(self, working: list[bool]) -> None:
        dead = [i for i, w in enumerate(self._workers) if working[i] and w.exitcode is not None]
        if not dead:
            return
        for i in dead:
            self._workers_status[i] = False
        pids = ", ".join(str(self._workers[i].pid) for i in dead)
        causes = "; ".join(f"worker {i} {_fate(self._workers[i].exitcode)}" for i in dead)
        raise RuntimeError(f"DataLoader worker (pid(s) {pids}) exited unexpectedly: {causes}")

    def _describe(self, worker: int) -> str:
        return f"worker {worker} (pid {self._workers[worker].pid})"

    def _shutdown_workers(self) -> None:
        # A forked child's copy owns no workers, and the constructor may have failed half way.
        if self._trainer_pid == os.getpid() and hasattr(self, "_workers_status"):
            super()._shutdown_workers()
            self._worker_result_queue.close()
            self._workers_done_event.close()


def _fate(exitcode: int) -> str:
    if exitcode >= 0:
        return f"ended with status {exitcode}"
    names = {known.value: known.name for known in signal.Signals}
    return (
        f"was killed by signal: {signal.strsignal(-exitcode)} ({names.get(-exitcode, -exitcode)})"
    )
