"""Runs functions in processes that stand or fall together."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable
from typing import Any


def run_together(jobs: dict[str, tuple[Any, ...]]) -> None:
    """Runs each (function, *arguments) to its end. If one fails, the others are stopped."""
    running = {}
    try:
        for name, job in jobs.items():
            process = multiprocessing.Process(target=_run, args=job, name=name, daemon=True)
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(multiprocessing.connection.wait(running)[0])
            process.join()
            if code := process.exitcode:
                how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                raise ChildProcessError(f"{process.name} ended early: {how}")
    finally:
        # Last first, so that a reader does not live to complain that its writer has gone.
        for process in reversed(running.values()):
            process.kill()
            process.join()


def _run(function: Callable[..., None], *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    function(*arguments)


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)
