"""One container with an object of each kind, an actor that dies in it, and what is left."""

import contextlib
import os
import select
import signal
import subprocess

import numpy
from support.build import BUILD
from support.processes import PATIENCE, process_stat, until

import tstage

PROGRAMS = BUILD / "tests/crash"
DTYPES = ["int64", "int64"]


def values(number):
    return [numpy.full(4, number), numpy.full(4, number)]


def stamp(tensors):
    """The number that fills a tuple, which has to be the same throughout."""
    (number,) = {int(element) for tensor in tensors for element in numpy.asarray(tensor)}
    return number


def drain(take):
    taken = []
    try:
        while True:
            taken.append(take())
    except (tstage.Timeout, tstage.Unavailable):
        return taken
    except tstage.EndOfSequence:
        return [*taken, "end"]


def start_broker(program, socket, *options, crash_at=0):
    """Returns once it listens, or has died trying."""
    process = subprocess.Popen(
        [program, "--socket", socket, *options],
        env={**os.environ, "TSTAGE_CRASH_AT": str(crash_at)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert select.select([process.stderr], [], [], PATIENCE)[0]
    return process


class Scene:
    def __init__(self, socket, container, slow="block"):
        self.client = client = tstage.connect(socket=socket, container=container)
        self.map = client.map("map", DTYPES, ordered=True, capacity=100)
        self.queue = client.queue("queue", DTYPES, capacity=1000)
        self.feed = client.feed("feed", DTYPES, capacity=2, slow=slow)
        self.mutex = client.mutex("mutex")
        self.readers = [client.iterator(DTYPES) for _ in range(2)]
        for reader in self.readers:
            reader.make(self.feed)

    def _environment(self, crash_at):
        return {
            "TSTAGE_SOCKET": self.client.socket,
            "TSTAGE_CONTAINER": self.client.container,
            "TSTAGE_CRASH_AT": str(crash_at),
        }

    @contextlib.contextmanager
    def stopped_actor(self, commands, stop_at):
        """Yields its pid, or None if it passed no such point. Afterwards it does all the rest."""
        environment = self._environment(stop_at) | {"TSTAGE_CRASH_STOPS": "1"}
        command = [PROGRAMS / "actor", *commands]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as actor:
            try:
                until(lambda: process_stat(actor.pid)[0] in "TZ")
                yield actor.pid if process_stat(actor.pid)[0] == "T" else None
                # A named point stops it every time that it passes.
                until(lambda: actor.send_signal(signal.SIGCONT) or actor.poll() is not None)
            finally:
                actor.kill()
            assert actor.stdout.read().splitlines().count("done") == len(commands)

    def act(self, commands, crash_at=0):
        """Returns how many commands were done, and the crash point's name if one was reached."""
        actor = subprocess.run(
            [PROGRAMS / "actor", *commands],
            env=self._environment(crash_at),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert actor.returncode == -signal.SIGKILL, actor.stderr
        lines = actor.stdout.splitlines()
        return lines.count("done"), actor.stdout.partition("crash ")[2].strip()

    def take_from_map(self):
        """Component by component, so that a tuple that was partly taken shows as such."""
        for index in (0, 1):
            try:
                key, tensors = self.map.pop(indices=[index], timeout=0)
            except tstage.InvalidArgument:
                continue
            assert stamp(tensors) == key
            return key, index
        raise AssertionError("a ready tuple has no component left")

    def aftermath(self):
        """Takes out all that is left, having checked the invariants, and proves nothing leaked."""
        until(lambda: len(self.client.status()["clients"]) == 1)
        self.client.check()
        with tstage.connect(socket=self.client.socket, container=self.client.container) as fresh:
            with fresh.mutex("mutex").lock(timeout=PATIENCE) as lock:
                owner_died = lock.owner_died
            queue = fresh.queue("queue")
            assert (size := queue.size()) <= 1000
            queued = drain(lambda: stamp(queue.get(timeout=0)))
            assert len([number for number in queued if number != "end"]) == size
        left = {
            "map": drain(self.take_from_map),
            "incomplete": self.map.incomplete_size(),
            "queue": queued,
            "feed": [drain(lambda it=it: stamp(it.get_next(timeout=0))) for it in self.readers],
            "owner_died": owner_died,
            "names": sorted(entry["name"] for entry in self.client.status()["objects"]),
        }
        self.map.clear()
        if "variable" in left["names"]:
            self.client.remove("variable")
        until(lambda: self.client.status()["bytes_in_use"] == 0)
        self.client.check()
        self.client.close()
        return left
