"""Other processes and threads for the tests, and ways to wait for what they do."""

import contextlib
import inspect
import multiprocessing
import os
import signal
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path

import numpy

# How long a test waits for something that should happen at once.
PATIENCE = 20


class Peer:
    """Runs a function in a forked process. A generator reports each yield and pauses there."""

    def __init__(self, function, *args):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, function, args))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    @staticmethod
    def _serve(pipe, function, args):
        try:
            outcome = function(*args)
            while inspect.isgenerator(outcome):
                try:
                    pipe.send((True, next(outcome)))
                    pipe.recv()
                except StopIteration as stop:
                    outcome = stop.value
            pipe.send((True, outcome))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((False, error))
        except BaseException:
            pipe.send((False, AssertionError(traceback.format_exc())))

    def result(self):
        """What it yields or returns next; raises what it raises."""
        assert self._pipe.poll(PATIENCE), "the peer is stuck"
        succeeded, value = self._pipe.recv()
        if not succeeded:
            raise value
        return value

    def resume(self):
        self._pipe.send(None)

    def step(self):
        self.resume()
        return self.result()

    def finish(self):
        """Its return value, once it has exited."""
        value = self.result()
        self._process.join()
        return value

    def kill(self):
        self._process.kill()
        self._process.join()

    def close(self):
        self.kill()
        self._pipe.close()


def in_thread(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.002)


def names(client):
    return sorted(entry["name"] for entry in client.status()["objects"])


def status_of(client, name):
    (entry,) = (entry for entry in client.status()["objects"] if entry["name"] == name)
    return entry


def until_waiting(client, name, count=1):
    """Returns once exactly `count` calls sleep on the object."""
    until(lambda: len(status_of(client, name)["waiters"]) == count)


def bytes_in_use(client):
    return client.status()["bytes_in_use"]


def until_memory_returns(client):
    until(lambda: bytes_in_use(client) == 0)


def process_stat(pid):
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def has_exited(pid):
    try:
        return process_stat(pid)[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: process_stat(pid)[0] == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def filled(client, value, shape=4, dtype="int64"):
    tensor = client.empty(shape, dtype)
    numpy.asarray(tensor)[...] = value
    return tensor


def plain(tensors):
    """The values of a tuple as Python numbers and lists."""
    return [numpy.asarray(tensor).tolist() for tensor in tensors]


def address(tensor):
    return numpy.asarray(tensor).ctypes.data


def drain(iterator):
    """The first component of each tuple, to the end of the stream."""
    return [plain(values)[0] for values in iterator]


def reader_of(source, **options):
    iterator = source.client.iterator(source.dtypes)
    iterator.make(source, **options)
    return iterator
