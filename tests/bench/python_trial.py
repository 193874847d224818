"""usage: python_trial.py CONTENDER MILLISECONDS. One round of bench_python.py, as a JSON object."""

import ctypes
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tstage

WORDS = (1 << 20) // 8
STOP = 2**63 - 1
PR_SET_PDEATHSIG = 1
MIN_STEPS = 32  # the first few fault in their buffers, which can outlast a warm-up set by time

# One end of a two-way channel: send(value) and receive() -> value. A value travels as the first
# word of a 1 MiB array.
End = tuple[Callable[[int], None], Callable[[], int]]


def cpu_ns(other_pid: int = 0) -> int:
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(other_pid, ctypes.byref(clock))
    return time.process_time_ns() + (time.clock_gettime_ns(clock.value) if other_pid else 0)


def figures_of(steps: np.ndarray, cpu: int, operations: int = 1) -> dict[str, float]:
    median, p99 = np.percentile(steps, [50, 99])
    figures = {"ns": median, "p99_ns": p99, "cpu_ns": cpu / len(steps)}
    return {name: float(value) / operations for name, value in figures.items()}


def time_steps(step: Callable[[], None], operations: int, other_pid: int = 0) -> dict[str, float]:
    """Figures for one of a step's operations. CPU time includes the other process's."""

    def run_for(nanoseconds: int) -> np.ndarray:
        stamps = [time.perf_counter_ns()]
        end = stamps[0] + nanoseconds
        while stamps[-1] < end or len(stamps) <= MIN_STEPS:
            step()
            stamps.append(time.perf_counter_ns())
        return np.diff(stamps)

    duration = int(sys.argv[2]) * 1_000_000
    run_for(duration // 4)
    before = cpu_ns(other_pid)
    steps = run_for(duration)
    return figures_of(steps, cpu_ns(other_pid) - before, operations)


def time_round_trips(open_end: Callable[[int], End]) -> dict[str, float]:
    cpus = sorted(os.sched_getaffinity(0))
    fork = multiprocessing.get_context("fork")
    both_open = fork.Barrier(2, timeout=60)

    def join(side: int) -> End:
        os.sched_setaffinity(0, {cpus[side]})
        end = open_end(side)
        both_open.wait()
        return end

    def echo() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        send, receive = join(1)
        while (value := receive()) != STOP:
            send(value)

    def round_trip() -> None:
        nonlocal value
        value += 1
        send(value)
        if receive() != value:
            raise RuntimeError("the wrong message came back")

    child = fork.Process(target=echo, daemon=True)
    child.start()
    signal.signal(signal.SIGCHLD, lambda *_: sys.exit("the echoing process died"))
    send, receive = join(0)
    value = 0
    figures = time_steps(round_trip, 2, child.pid)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    send(STOP)
    child.join()
    return figures


def queue(copy: bool) -> dict[str, float]:
    """Writes a new tensor in place, or puts an ordinary array, which is copied."""

    def open_end(side: int) -> End:
        client = tstage.connect()
        lanes = [client.queue(name, ["int64"], ephemeral=True) for name in ("out", "back")]
        out, back, array = lanes[side], lanes[1 - side], np.ones(WORDS, np.int64)

        def send(value: int) -> None:
            tensor = array if copy else client.empty((WORDS,), "int64")
            memoryview(tensor)[0] = value
            out.put([tensor])

        return send, lambda: memoryview(back.get()[0])[0]

    return time_round_trips(open_end)


def multiprocessing_queue() -> dict[str, float]:
    lanes = [multiprocessing.get_context("fork").Queue() for _ in range(2)]

    def open_end(side: int) -> End:
        out, back, array = lanes[side], lanes[1 - side], np.ones(WORDS, np.int64)

        def send(value: int) -> None:
            array[0] = value
            out.put(array)

        return send, lambda: int(back.get()[0])

    return time_round_trips(open_end)


def iceoryx2_publisher() -> dict[str, float]:
    """A fixed-size payload, loaned and written through its address, and a subscriber that polls."""
    import iceoryx2 as iox

    class Payload(ctypes.Structure):
        _fields_ = (("words", ctypes.c_int64 * WORDS),)

    word_at = ctypes.c_int64.from_address

    def open_end(side: int) -> End:
        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(folder)
        config.global_cfg.prefix = iox.FileName.new(os.path.basename(folder))
        builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        node = builder.config(config).create(iox.ServiceType.Ipc)
        lanes = [
            node.service_builder(iox.ServiceName.new(name))
            .publish_subscribe(Payload)
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .open_or_create()
            for name in ("out", "back")
        ]
        publisher = lanes[side].publisher_builder().create()
        subscriber = lanes[1 - side].subscriber_builder().create()

        def send(value: int) -> None:
            loan = publisher.loan_uninit()
            word_at(loan.payload_ptr).value = value
            loan.assume_init().send()

        def receive() -> int:
            while (sample := subscriber.receive()) is None:
                pass
            return word_at(sample.payload_ptr).value

        return send, receive

    with tempfile.TemporaryDirectory(prefix="tstage-bench-") as folder:
        figures = time_round_trips(open_end)
    # Iceoryx2 leaves a management segment behind for each prefix.
    for segment in Path("/dev/shm").glob(f"{os.path.basename(folder)}*"):
        segment.unlink()
    return figures


def tstage_map() -> dict[str, float]:
    values = [np.ones(16, np.float32)]
    with tstage.connect() as client:
        table = client.map("staged", ["float32"], ephemeral=True)

        def step() -> None:
            table.put(7, values)
            table.get(7)

        return time_steps(step, 1)


def tensorflow_map() -> dict[str, float]:
    """The raw eager ops, with every argument already a tensor."""
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
    import tensorflow as tf

    key, indices, values = tf.constant(7, tf.int64), tf.constant([0]), [tf.ones(16)]
    stage, unstage, dtypes = tf.raw_ops.MapStage, tf.raw_ops.MapUnstage, [tf.float32]

    def step() -> None:
        stage(key=key, indices=indices, values=values, dtypes=dtypes, shared_name="staged")
        unstage(key=key, indices=indices, dtypes=dtypes, shared_name="staged")

    return time_steps(step, 1)


CONTENDERS = {
    "queue": lambda: queue(copy=False),
    "queue_copy": lambda: queue(copy=True),
    "multiprocessing": multiprocessing_queue,
    "iceoryx2": iceoryx2_publisher,
    "map": tstage_map,
    "tensorflow_map": tensorflow_map,
}

if __name__ == "__main__":
    print(json.dumps(CONTENDERS[sys.argv[1]]()))
