import os
import pty
import signal
import sys
from pathlib import Path

import pytest
from support.processes import Watched, children_of, until
from support.shell import document, objects, run, tstage

WRAPPERS = pytest.mark.parametrize("wrapper", [["run"], ["lock", "m"]], ids=["run", "lock"])
# Prints its own pid and that of a grandchild in another session, once both exist.
TREE = ["sh", "-c", "echo $$; (setsid sh -c 'echo $$; exec sleep 600' &); exec sleep 600"]
HOLD = ["sh", "-c", "echo held; read line || true"]
SHOW_OWNER_DIED = ["lock", "m", "--", "printenv", "TSTAGE_OWNER_DIED"]

pytestmark = pytest.mark.usefixtures("served")


def start_tree(spawn, wrapper):
    front = spawn("tstage", *wrapper, "--", *TREE)
    return front, [Watched(front.stdout.readline()) for _ in range(2)]


@WRAPPERS
@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill -KILL $$"], 137),
        (["/dev/null"], 126),
        (["no-such-command"], 127),
    ],
)
def test_status_is_the_commands_as_a_shell_gives_it(wrapper, command, status):
    tstage(*wrapper, "--", *command, status=status)


@WRAPPERS
def test_command_gets_its_words_streams_and_signal_state_unchanged(wrapper):
    words = ["--help", "--", "", "a b", "$HOME"]
    script = 'cat; printf "<%s>" "$@"; grep -E "^Sig(Blk|Ign)" /proc/self/status; ls /proc/self/fd'
    command = ["sh", "-c", script, "sh", *words]
    assert tstage(*wrapper, "--", *command, input="in").stdout == run(*command, input="in").stdout


@WRAPPERS
def test_status_is_kept_when_sigchld_was_ignored(wrapper):
    run("env", "--ignore-signal=CHLD", "tstage", *wrapper, "--", "sh", "-c", "exit 9", status=9)


@WRAPPERS
@pytest.mark.parametrize("name", ["HUP", "INT", "TERM", "USR1"])
def test_signal_reaches_the_command_which_can_still_use_the_broker(spawn, wrapper, name):
    script = f"trap 'kill $!; tstage create mutex late; exit 7$?' {name}; sleep 600 & echo; wait"
    front = spawn("env", "--default-signal", "tstage", *wrapper, "--", "sh", "-c", script)
    front.stdout.readline()
    front.send_signal(signal.Signals[f"SIG{name}"])
    assert front.wait() == 70


def type_ctrl_c(spawn, *command):
    terminal, device = pty.openpty()
    with open(terminal, "wb", buffering=0) as keyboard:
        session = ["env", "--default-signal", "setsid", "--wait", "--ctty"]
        process = spawn(*session, *command, stdin=device)
        os.close(device)
        assert process.stdout.readline() == "ready\n"
        keyboard.write(b"\x03")
        return process.stdout.read()


@WRAPPERS
def test_ctrl_c_reaches_the_command_once(spawn, wrapper):
    # TERM travels the same way as a relayed INT would, so it arrives after that.
    program = """if True:
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        print("ready", flush=True)
        print(signal.sigwaitinfo({signal.SIGINT}).si_pid)
        os.kill(os.getsid(0), signal.SIGTERM)
        print(signal.sigwait({signal.SIGINT, signal.SIGTERM}).name)
    """
    output = type_ctrl_c(spawn, "tstage", *wrapper, "--", sys.executable, "-c", program)
    assert output.split() == ["0", "SIGTERM"]


@WRAPPERS
def test_ctrl_c_stops_the_calling_script(spawn, wrapper):
    script = "tstage \"$@\" -- sh -c 'echo ready; exec sleep 600'; echo went on"
    assert type_ctrl_c(spawn, "bash", "-c", script, "bash", *wrapper) == ""


@WRAPPERS
@pytest.mark.parametrize("victim", ["tstage", "keeper", "group", "command"])
def test_no_part_of_the_command_outlives_a_kill(spawn, wrapper, victim):
    front, tree = start_tree(spawn, wrapper)
    (keeper,) = (pid for pid in children_of(front.pid) if tree[0].pid in children_of(pid))
    target = {"tstage": front.pid, "keeper": keeper, "group": -front.pid, "command": tree[0].pid}
    os.kill(target[victim], signal.SIGKILL)
    assert all(process.ends() for process in tree)
    assert front.wait() in (137, -signal.SIGKILL)


def test_run_gives_its_options_to_a_broker_of_its_own():
    command = ["run", "--max-memory", "1.5G", "--pages=normal", "tstage", "status", "--json"]
    output = tstage(*command).stdout
    assert f'"max_memory": {3 << 29}' in output
    assert '"pages": "normal"' in output
    assert os.environ["TSTAGE_SOCKET"] not in output


def test_run_listens_where_it_is_told(public):
    socket = public / "a b.sock"
    script = "tstage wait && printenv TSTAGE_SOCKET"
    assert tstage("run", "--socket", socket, "--", "sh", "-c", script).stdout == f"{socket}\n"
    assert not socket.exists()


def test_run_finds_the_broker_beside_it_without_path(public):
    run(public / "bin/tstage", "run", "/bin/true", env={"PATH": "/nonexistent"})


def test_run_does_not_start_the_command_without_a_broker():
    done = tstage("run", "--max-memory", "lots", "--", "echo", "started", status=125)
    assert "lots" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_run_leaves_no_broker_and_no_file(spawn, ending):
    front = spawn("tstage", "run", "--", "sh", "-c", "echo $TSTAGE_SOCKET; read line")
    socket = Path(front.stdout.readline().strip())
    broker = Watched(document("--socket", socket)["broker"]["pid"])
    if ending:
        front.send_signal(ending)
        front.wait()
    front.communicate()
    assert broker.ends() if ending == signal.SIGKILL else broker.ends(within=0)
    assert not socket.parent.exists()


def test_lock_lets_one_command_run_at_a_time(spawn, tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")
    add = 'n=$(cat "$0"); echo $((n + 1)) >"$0"'
    loop = 'for i in $(seq 10); do tstage lock m -- sh -c "$0" "$1" || exit; done'
    adders = [spawn("sh", "-c", loop, add, counter) for _ in range(6)]
    assert [adder.wait() for adder in adders] == [0] * 6
    assert counter.read_text() == "60\n"


def test_lock_times_out_with_124_and_runs_nothing(spawn):
    holder = spawn("tstage", "lock", "m", "--", *HOLD)
    holder.stdout.readline()
    for timeout in ("0", "50ms"):
        done = tstage("lock", "m", "--timeout", timeout, "--", "echo", "ran", status=124)
        assert done.stdout == ""
        assert "'m'" in done.stderr
    holder.communicate()
    tstage("lock", "--timeout=0", "m", "--", "true")


def test_lock_waiter_that_is_ended_changes_nothing(spawn):
    holder = spawn("tstage", "lock", "m", "--", *HOLD)
    holder.stdout.readline()
    waiter = spawn("tstage", "lock", "m", "--", "echo", "ran")
    until(lambda: objects()["m"]["waiters"])
    waiter.terminate()
    assert (waiter.wait(), waiter.stdout.read()) == (143, "")
    holder.communicate()
    assert tstage(*SHOW_OWNER_DIED).stdout == "0\n"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_mutex_passes_on_only_after_a_killed_commands_processes_are_gone(spawn, ending):
    front, tree = start_tree(spawn, ["lock", "m"])
    script = f"ls -d /proc/{tree[0].pid} /proc/{tree[1].pid} 2>/dev/null; echo $TSTAGE_OWNER_DIED"
    successor = spawn("tstage", "lock", "m", "--", "sh", "-c", script)
    until(lambda: objects()["m"]["waiters"])
    front.send_signal(ending)
    assert successor.communicate()[0] == "1\n"
    assert all(process.ends(within=0) for process in tree)


def test_command_that_merely_fails_is_no_death():
    tstage("lock", "m", "--", "false", status=1)
    assert tstage(*SHOW_OWNER_DIED).stdout == "0\n"


def test_message_to_a_closed_stderr_does_not_reach_the_broker():
    tstage("lock", "m", "--", "sh", "-c", "kill -KILL $$", status=137)
    run("sh", "-c", "tstage lock m -- test ! -e /proc/self/fd/2 2>&-")
    assert document()["containers"][0]["clients_died"] == 1


def test_lock_excludes_python_clients(client):
    with client.mutex("m").lock():
        tstage("lock", "m", "--timeout=0", "--", "true", status=124)


def test_lock_on_another_kind_of_object_exits_with_125():
    tstage("create", "queue", "m", "uint8")
    assert "queue" in tstage("lock", "m", "--", "true", status=125).stderr
