"""A broker that a job starts for itself, through signals, kills and the cleaning of /tmp."""

import os
import shutil
import signal
import sys

import pytest
from support.build import BUILD, TSTAGED
from support.processes import PATIENCE, Watched, children_of, until
from support.shell import needs_root, run

import tstage

from . import wire
from .support import assert_works

TSTAGE = BUILD / "cli/tstage"
ENDING = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
WARNINGS = [*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT]
OTHERS = [signal.SIGALRM, signal.SIGXCPU, signal.SIGRTMIN]

# Starts a broker as its argument says, and for each line tells whether a new client is served.
JOB = f"""
import signal, sys, tstage
from tstage._default_client import with_default_client
for number in {[int(number) for number in WARNINGS]}:
    signal.signal(number, lambda *_: None)
client = eval(sys.argv[1])
while True:
    with tstage.connect(client.socket, timeout=0) as fresh:
        print(fresh.status()["broker"]["pid"], flush=True)
    if not sys.stdin.readline():
        break
"""
STARTS = {
    "Broker": ([], "tstage.Broker().connect()"),
    "loaders": ([], "with_default_client(lambda client: client)"),
    "run": ([TSTAGE, "run", "--"], "tstage.connect()"),
}


@pytest.fixture(params=STARTS)
def job(request, spawn, tmp_path):
    """The job's first process and its broker. Its temporary files would go to `tmp_path`."""
    wrapper, start = STARTS[request.param]
    settings = {"TMPDIR": str(tmp_path), "TSTAGE_SOCKET": str(tmp_path / "absent")}
    command = [*wrapper, sys.executable, "-Wignore", "-c", JOB, start]
    process = spawn(*command, env=os.environ | settings)
    return process, Watched(process.stdout.readline())


def serving_pid(process):
    print(file=process.stdin, flush=True)
    return int(process.stdout.readline())


def family(pid):
    return [pid, *(each for child in children_of(pid) for each in family(child))]


def test_it_lasts_as_long_as_its_owner_when_the_whole_job_is_signalled(job):
    process, broker = job
    assert broker.pid in family(process.pid)
    for number in WARNINGS + OTHERS:
        for pid in family(process.pid) if number in WARNINGS else [broker.pid]:
            os.kill(pid, number)
        assert serving_pid(process) == broker.pid, number
    process.stdin.close()
    assert (process.wait(PATIENCE), broker.ends()) == (0, True)


@pytest.mark.parametrize("number", ENDING, ids=lambda number: number.name)
def test_a_signal_from_its_owner_ends_it(peer, number):
    def own():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
        broker = tstage.Broker()
        os.kill(broker.pid, number)
        return os.waitpid(broker.pid, 0)[1]

    assert peer(own).finish() == 0


def test_close_ends_it_cleanly_while_a_signal_of_the_jobs_is_pending(peer, folder):
    """The kernel merges two pending signals of one number, and keeps the first one's sender."""
    broker = tstage.Broker(socket=folder / "socket")
    os.kill(broker.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, broker.pid, os.WSTOPPED)
    peer(os.kill, broker.pid, signal.SIGTERM).finish()
    broker.close()
    assert not list(folder.iterdir()), "it was killed before it could remove its files"


def test_one_that_stays_for_its_clients_heeds_signals_only_without_any(daemons):
    daemon = daemons("--stay-for-clients").start()
    with daemon.connect():
        for number in WARNINGS + OTHERS:
            daemon.process.send_signal(number)
            with daemon.settled():
                assert daemon.process.poll() is None, number
    daemon.until_clients(0)
    assert daemon.end() == 0


def test_the_one_that_share_starts_stays_for_it(peer, folder, monkeypatch):
    share = pytest.importorskip("tstage.torch", reason="share needs torch").share
    monkeypatch.setenv("TSTAGE_SOCKET", str(folder / "socket"))
    server = peer(share, [1], "train")
    run(TSTAGE, "wait", "--timeout", str(PATIENCE))
    until(lambda: wire.status(folder / "socket")["objects"])
    broker = Watched(wire.status(folder / "socket")["broker"]["pid"])
    for number in WARNINGS:
        os.kill(broker.pid, number)
        assert wire.status(folder / "socket")["broker"]["pid"] == broker.pid
    server.kill()
    assert broker.ends()


@pytest.mark.parametrize("victims", ["the broker", "the whole job"])
def test_a_kill_leaves_nothing(job, tmp_path, victims):
    process, broker = job
    pids = [broker.pid] if victims == "the broker" else family(process.pid)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)  # so that none can clean up after another
    for pid in reversed(pids):
        os.kill(pid, signal.SIGKILL)
    assert broker.ends()
    assert not list(tmp_path.iterdir())


def test_new_clients_find_it_after_the_temporary_folder_is_emptied(job, tmp_path):
    process, broker = job
    shutil.rmtree(tmp_path)
    assert serving_pid(process) == broker.pid


def test_a_successor_can_take_its_socket_once_it_is_dead(spawn):
    with tstage.Broker() as broker:
        assert "already running" in run(TSTAGED, "--socket", broker.socket, status=1).stderr
        os.kill(broker.pid, signal.SIGKILL)
    with pytest.raises(tstage.Unavailable, match="has ended, or is in another network namespace"):
        tstage.connect(broker.socket, timeout=0)
    spawn(TSTAGED, "--socket", broker.socket)
    assert_works(tstage.connect(broker.socket))


@needs_root
def test_a_socket_file_reaches_another_network_namespace(folder):
    if run("unshare", "--net", "true", status=None).returncode:
        pytest.skip("network namespaces cannot be made here")
    with tstage.Broker(socket=folder / "socket") as broker:
        run("unshare", "--net", TSTAGE, "create", "mutex", "m", "--socket", broker.socket)
        assert [entry["name"] for entry in broker.connect().status()["objects"]] == ["m"]
    assert not list(folder.iterdir())
