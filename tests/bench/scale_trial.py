"""One round of bench_scale.py, on a broker of its own: scale_trial.py TRIAL COUNT."""

import contextlib
import json
import multiprocessing
import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy

import tstage

MIB = 2**20
FORK = multiprocessing.get_context("fork")
Figures = dict[str, float]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def typical(work: Callable[[], object], times: int) -> float:
    return statistics.median(seconds(work) for _ in range(times))


@contextlib.contextmanager
def probed(probe: Callable[[], object], figures: Figures, name: str) -> Iterator[None]:
    """Another process times `probe` twice a millisecond; its worst becomes a figure."""
    ours, theirs = FORK.Pipe()

    def keep_probing() -> None:
        worst = 0.0
        probe()
        theirs.send(None)
        while not theirs.poll(0):
            worst = max(worst, seconds(probe))
            time.sleep(0.0005)
        theirs.send(worst)

    process = FORK.Process(target=keep_probing)
    process.start()
    ours.recv()
    yield
    ours.send(None)
    figures[name] = 1e3 * ours.recv()
    process.join()


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def tuples(broker: tstage.Broker, count: int) -> Figures:
    client, other = broker.connect(container="large"), broker.connect(container="other")
    other.mutex("probe").close()
    table = client.map("map", ["int64", "uint8"])
    payload = numpy.zeros(100, "uint8")
    for key in range(count):
        table.put(key, [key, payload])
    queue = client.queue("queue", ["int64"])
    figures: Figures = {}

    def beside(name: str) -> contextlib.AbstractContextManager[None]:
        return probed(lambda: other.mutex("probe").close(), figures, f"beside_{name}_ms")

    def mapped() -> int:
        return other.status()["broker"]["bytes_mapped"]

    def until_mapped(most: int) -> None:
        while mapped() > most:
            time.sleep(0.02)

    def die() -> None:
        victim = FORK.Process(
            target=lambda: (client.empty(4, "int64"), signal.raise_signal(signal.SIGKILL))
        )
        victim.start()
        victim.join()
        client.status()

    def be_refused() -> None:
        room = other.status()["broker"]["max_memory"] - mapped()
        with contextlib.suppress(tstage.ResourceExhausted):
            client.empty(room + 32 * MIB, "uint8", timeout=4)
            raise AssertionError("the allocation was not refused")

    with beside("nothing"):
        time.sleep(4)
    with beside("status"):
        figures["status_ms"] = 1e3 * typical(client.status, 3)
    with beside("death"):
        die()
    with beside("refusal"):
        be_refused()
    figures["refusal_cpu_ms"] = -1e3 * cpu_seconds(broker.pid)
    be_refused()
    figures["refusal_cpu_ms"] += 1e3 * cpu_seconds(broker.pid)
    with beside("growth_and_trim"):
        before = mapped()
        client.empty(512 * MIB, "uint8")
        figures["tensor_returns_s"] = seconds(lambda: until_mapped(before))
    with probed(lambda: (queue.put([1]), queue.get()), figures, "check_pause_ms"):
        client.check()
    figures["check_ms"] = 1e3 * seconds(client.check)
    with beside("destroy"):
        figures["map_returns_s"] = seconds(lambda: (table.destroy(), until_mapped(before // 4)))
    return figures


def private_kib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])


def objects(broker: tstage.Broker, count: int) -> Figures:
    client = broker.connect()
    before = private_kib(broker.pid)
    queues = [client.queue(str(number), ["int64"]) for number in range(count)]
    figures = {"broker_kib_each": (private_kib(broker.pid) - before) / count}
    figures["status_ms"] = 1e3 * typical(client.status, 9)
    figures["connect_us"] = 1e6 * typical(lambda: broker.connect().close(), 201)
    figures["close_all_ms"] = 1e3 * seconds(lambda: [queue.close() for queue in queues])
    return figures


def clients(broker: tstage.Broker, count: int) -> Figures:
    connected = [broker.connect()]
    attach = seconds(lambda: connected.extend(broker.connect() for _ in range(count - 1)))
    return {
        "attach_all_ms": 1e3 * attach,
        "status_ms": 1e3 * typical(connected[0].status, 9),
        "connect_us": 1e6 * typical(lambda: broker.connect().close(), 201),
    }


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tstage.Broker(max_memory="4G") as private:
        trial = {"tuples": tuples, "objects": objects, "clients": clients}[sys.argv[1]]
        print(json.dumps(trial(private, int(sys.argv[2]))))
