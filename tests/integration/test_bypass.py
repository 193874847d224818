"""Warm calls of every kind involve neither the kernel, malloc nor the broker."""

import os
import signal
import subprocess

import numpy
import pytest
from support.build import BUILD

WARM = BUILD / "tests/integration/warm"


@pytest.mark.parametrize(("mode", "processes"), [("alone", 1), ("pair", 2)])
def test_warm_hand_offs_make_no_system_call_while_the_broker_is_stopped(
    broker, tmp_path, mode, processes
):
    command = ["strace", "-ff", "-e", "signal=none", "-o", tmp_path / "trace", WARM, mode]
    environment = {**os.environ, "TSTAGE_SOCKET": broker.socket}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as warm:
        assert warm.stdout.readline() == "warm\n"
        os.kill(broker.pid, signal.SIGSTOP)
        assert os.waitid(os.P_PID, broker.pid, os.WSTOPPED).si_status == signal.SIGSTOP
        output, _ = warm.communicate("\n", timeout=120)
    assert (warm.returncode, output) == (0, "0 mallocs\n" * processes)

    traces = [path.read_text() for path in tmp_path.glob("trace.*")]
    assert len(traces) == processes
    for trace in traces:
        lines = trace.splitlines()
        begin, end = (number for number, line in enumerate(lines) if '"/tstage-' in line)
        # Where the vDSO cannot read the clock, a poll that finds nothing has to ask the kernel.
        assert [line for line in lines[begin + 1 : end] if "clock_gettime" not in line] == []
        assert mode == "pair" or end == begin + 1


def test_two_clients_that_take_quick_turns_stop_taking_each_others_buffer(broker):
    def address(client):
        return numpy.asarray(client.empty(16 << 20, "uint8")).ctypes.data

    with broker.connect() as first, broker.connect() as second:
        for _ in range(1000):
            address(first), address(second)
        assert first.status()["bytes_mapped"] > 2 * (16 << 20)
        assert len({(address(first), address(second)) for _ in range(10)}) == 1
