"""A broker that a job starts for itself, through signals, kills and the cleaning of /tmp."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.build import BUILD, TSTAGED
from support.processes import PATIENCE, Watched, children_of, until
from support.shell import NOBODY, in_own_mounts, needs_root, run

import tstage

from . import wire
from .support import abstract_socket, assert_works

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


@pytest.fixture
def temporary(folder, monkeypatch):
    """$TMPDIR, short enough for brokers to use it."""
    path = folder / "tmp"
    path.mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    return path


@pytest.fixture
def start_job(spawn, temporary):
    """Returns the job's first process and its broker."""

    def start(kind):
        wrapper, expression = STARTS[kind]
        command = [*wrapper, sys.executable, "-Wignore", "-c", JOB, expression]
        process = spawn(*command, env=os.environ | {"TSTAGE_SOCKET": str(temporary / "absent")})
        return process, Watched(process.stdout.readline())

    return start


@pytest.fixture(params=STARTS)
def job(request, start_job):
    return start_job(request.param)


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


def test_the_one_that_share_starts_stays_for_it_through_signals_and_cleaning(
    peer, folder, monkeypatch
):
    share = pytest.importorskip("tstage.torch", reason="share needs torch").share
    monkeypatch.setenv("TSTAGE_SOCKET", str(folder / "socket"))
    server = peer(share, [1], "train")
    run(TSTAGE, "wait", "--timeout", str(PATIENCE))
    until(lambda: wire.status(folder / "socket")["objects"])
    broker = Watched(wire.status(folder / "socket")["broker"]["pid"])
    for number in WARNINGS:
        os.kill(broker.pid, number)
        assert wire.status(folder / "socket")["broker"]["pid"] == broker.pid
    (folder / "socket").unlink()
    with tstage.connect(timeout=0) as trainer:
        assert trainer.status()["broker"]["pid"] == broker.pid
    server.kill()
    assert broker.ends()


def kill_all(process, broker):
    pids = family(process.pid)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)  # so that none can clean up after another
    for pid in reversed(pids):
        os.kill(pid, signal.SIGKILL)
    assert broker.ends()


def test_its_socket_is_a_file_in_a_folder_of_its_own(temporary):
    with tstage.Broker() as broker:
        (own,) = temporary.iterdir()
        assert broker.socket == str(own / "tstage.sock") and Path(broker.socket).is_socket()
        assert own.stat().st_mode & 0o7777 == 0o700


def test_a_killed_one_leaves_nothing_once_its_owner_exits(job, temporary):
    process, broker = job
    os.kill(broker.pid, signal.SIGKILL)
    assert broker.ends()
    process.stdin.close()
    assert process.wait(PATIENCE) == 0
    assert not list(temporary.iterdir())


def test_one_that_cannot_clean_up_in_time_leaves_nothing_when_its_owner_exits(start_job, temporary):
    """To its owner, a broker that has just been killed looks as alive as this stopped one."""
    process, broker = start_job("Broker")
    os.kill(broker.pid, signal.SIGSTOP)
    process.stdin.close()
    assert process.wait(PATIENCE) == 0
    assert not list(temporary.iterdir())
    assert broker.ends()


def test_a_killed_one_leaves_nothing_once_it_is_closed(temporary):
    with tstage.Broker() as broker:
        os.kill(broker.pid, signal.SIGKILL)
    assert not list(temporary.iterdir())


def test_the_exit_of_a_forked_child_removes_nothing(temporary):
    script = """if True:
        import os, sys, tstage
        broker = tstage.Broker()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(os.path.exists(broker.socket))
    """
    assert run(sys.executable, "-c", script).stdout == "True\n"


def test_a_successor_on_a_killed_ones_socket_keeps_the_folder(temporary, spawn):
    with tstage.Broker() as broker:
        os.kill(broker.pid, signal.SIGKILL)
        os.waitid(os.P_PID, broker.pid, os.WEXITED | os.WNOWAIT)
        successor = spawn(TSTAGED, "--socket", broker.socket)
        assert broker.connect().status()["broker"]["pid"] == successor.pid
    tstage.Broker().close()
    assert wire.status(broker.socket)["broker"]["pid"] == successor.pid


def test_its_owners_exit_spares_a_broker_that_took_its_emptied_path(start_job, temporary, spawn):
    process, broker = start_job("Broker")
    (path,) = temporary.glob("*/tstage.sock")
    shutil.rmtree(path.parent)
    second = spawn(TSTAGED, "--socket", path)
    until(lambda: tstage.connect(path).status()["broker"]["pid"] == second.pid)
    process.stdin.close()
    assert broker.ends()
    assert wire.status(path)["broker"]["pid"] == second.pid


def test_a_kill_of_the_whole_job_leaves_nothing_of_the_loaders_broker(start_job, temporary):
    kill_all(*start_job("loaders"))
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(("killed", "following"), [("Broker", "run"), ("run", "loaders")])
def test_the_next_one_removes_the_folder_of_a_killed_job(start_job, temporary, killed, following):
    kill_all(*start_job(killed))
    (left,) = temporary.iterdir()
    start_job(following)
    assert not left.exists()


def test_the_next_one_leaves_every_other_folder_alone(start_job, temporary, folder, spawn):
    def abandoned_folder():
        before = set(temporary.iterdir())
        kill_all(*start_job("Broker"))
        (left,) = set(temporary.iterdir()) - before
        return left.rename(folder / left.name)

    linked, renamed, foreign = (abandoned_folder() for _ in range(3))
    (temporary / "tstage-linked").symlink_to(linked)
    renamed.rename(temporary / "tstage-kept")
    if os.geteuid() == 0:
        os.chown(foreign, NOBODY, NOBODY)
        foreign.rename(temporary / "tstage-others")

    # That of a broker that has yet to lock its file, and a killed standing broker's.
    (temporary / "tstage-starts").mkdir()
    (temporary / "tstage-starts/tstage.sock.lock").touch(0o600)
    standing = spawn(TSTAGED, "--socket", temporary / "tstage-chosen/tstage.sock")
    tstage.connect(temporary / "tstage-chosen/tstage.sock").close()
    standing.kill()
    standing.wait()

    with tstage.Broker():
        before = set(folder.rglob("*"))
        tstage.Broker().close()
        assert set(folder.rglob("*")) == before
    assert len(list(folder.rglob("*.lock"))) == 5


def test_the_next_one_spares_a_file_system_whose_locks_it_does_not_know(temporary):
    script = """
        mount -t "$2" none "$TMPDIR"
        mkdir "$TMPDIR/tstage-abcdef"
        install -m 1600 /dev/null "$TMPDIR/tstage-abcdef/tstage.sock.lock"
        "$1" run true
        ls "$TMPDIR"
    """
    assert in_own_mounts(script, TSTAGE, "tmpfs").stdout == ""
    assert in_own_mounts(script, TSTAGE, "ramfs").stdout == "tstage-abcdef\n"


def test_brokers_that_start_at_once_keep_their_folders(temporary, peer):
    def start_many():
        for _ in range(25):
            with tstage.Broker() as broker:
                assert wire.status(broker.socket)["broker"]["pid"] == broker.pid

    for starter in [peer(start_many) for _ in range(4)]:
        starter.finish()
    assert not list(temporary.iterdir())


def test_new_clients_find_it_after_the_temporary_folder_is_emptied(job, temporary):
    process, broker = job
    shutil.rmtree(temporary)
    assert serving_pid(process) == broker.pid


def test_status_shows_each_one_once_and_no_standing_broker(start_job, daemon, folder, monkeypatch):
    monkeypatch.delenv("TSTAGE_SOCKET", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    pids = [start_job(kind)[1].pid for kind in STARTS]
    shutil.rmtree(folder / "tmp")
    with (
        tstage.Broker(socket=folder / "named") as named,
        tstage.Broker(socket=folder / "tstage/tstage.sock") as usual,
    ):
        first = json.loads(run(TSTAGE, "status", "--json").stdout)
    shown = [each["broker"]["pid"] for each in (first, *first["other_brokers"])]
    assert [shown.count(pid) for pid in (*pids, named.pid, usual.pid)] == [1] * 5
    assert daemon.pid not in shown


def test_a_successor_can_take_an_abstract_socket_once_its_broker_is_dead(spawn):
    with tstage.Broker(socket=abstract_socket()) as broker:
        assert "already running" in run(TSTAGED, "--socket", broker.socket, status=1).stderr
        os.kill(broker.pid, signal.SIGKILL)
    with pytest.raises(tstage.Unavailable, match="has ended, or is in another network namespace"):
        tstage.connect(broker.socket, timeout=0)
    spawn(TSTAGED, "--socket", broker.socket)
    assert_works(tstage.connect(broker.socket))


@needs_root
def test_its_socket_reaches_another_network_namespace(broker):
    if run("unshare", "--net", "true", status=None).returncode:
        pytest.skip("network namespaces cannot be made here")
    run("unshare", "--net", TSTAGE, "create", "mutex", "m", "--socket", broker.socket)
    assert [entry["name"] for entry in broker.connect().status()["objects"]] == ["m"]
