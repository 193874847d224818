"""The scripts that install packages, add up test results and run benchmarks."""

import importlib
import json
import os
import shutil
import sys

import pytest
from support.build import ROOT
from support.shell import run


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def install(tmp_path):
    """Runs install-dependencies with stand-ins for dpkg, apt and sudo, which log their calls."""
    for tool in ("bash", "env", "grep", "sort"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    write_script(
        tmp_path / "dpkg-query", 'case " $MISSING " in *" $3 "*) exit 1; esac; echo installed'
    )
    write_script(tmp_path / "apt-get", 'echo "called: apt-get $*"')
    write_script(tmp_path / "sudo", 'echo "called: sudo"; exec "$@"')

    def install(*groups, missing="", uid=0):
        # Bash takes EUID from the environment if it is there.
        environment = {"PATH": str(tmp_path), "MISSING": missing, "EUID": str(uid)}
        return run(ROOT / "deploy/install-dependencies", *groups, env=environment, status=None)

    return install


def test_nothing_is_installed_or_said_when_nothing_is_missing(install):
    done = install("build", "python", uid=1000)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("uid", [0, 1000])
def test_only_missing_packages_are_installed_and_sudo_is_for_users(install, uid):
    done = install("build", "python", missing="meson python3-venv strace", uid=uid)
    assert done.returncode == 0
    assert "installing meson python3-venv (" in done.stderr
    assert done.stderr.endswith("--no-install-recommends meson python3-venv\n")
    assert ("called: sudo" in done.stderr) == (uid != 0)


def test_a_user_without_sudo_gets_the_command_for_root(install, tmp_path):
    (tmp_path / "sudo").unlink()
    done = install("build", missing="meson", uid=1000)
    assert done.returncode == 1
    assert "apt-get install --no-install-recommends meson" in done.stderr
    assert "called:" not in done.stderr


def test_an_unknown_group_is_refused_before_anything_is_installed(install):
    done = install("build", "biuld", missing="meson")
    assert done.returncode == 2
    assert "'biuld'" in done.stderr
    assert "called:" not in done.stderr


def test_an_old_python_is_refused_with_the_remedy(tmp_path):
    write_script(tmp_path / "old", '[ "$1" = -V ] && echo Python 3.10.12')
    environment = os.environ | {"PYTHON": str(tmp_path / "old")}
    done = run(ROOT / "deploy/python-environment", tmp_path / "env", env=environment, status=None)
    assert done.returncode == 1
    assert "3.11 or later" in done.stderr
    assert "Python 3.10.12" in done.stderr
    assert not (tmp_path / "env").exists()


def test_a_folder_of_other_files_is_never_cleared_for_an_environment(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    done = run(ROOT / "deploy/python-environment", tmp_path, status=None)
    assert done.returncode == 1
    assert "is not empty" in done.stderr
    assert (tmp_path / "thesis.tex").read_text() == "precious"


PASS, SKIP = "<testcase/>", "<testcase><skipped/></testcase>"
FAIL, ERROR = "<testcase><failure/></testcase>", "<testcase><error/></testcase>"


@pytest.mark.parametrize(
    ("runs", "summary"),
    [
        ([(PASS + SKIP, 0), (PASS * 2, 0)], "3 passed, 0 failed, 1 skipped"),
        ([(PASS + FAIL + ERROR, 1), (PASS, 0)], "2 passed, 2 failed, 0 skipped"),
        ([(PASS, 0), (PASS, 2)], "2 passed, 1 failed, 0 skipped"),
        ([(PASS, 0), (None, 139)], "1 passed, 1 failed, 0 skipped"),
        ([("<testca", 0)], "0 passed, 1 failed, 0 skipped"),
    ],
    ids=["clean", "failures", "interrupted", "crashed", "torn-report"],
)
def test_the_summary_adds_up_runners_and_counts_a_broken_one_as_a_failure(tmp_path, runs, summary):
    arguments = []
    for number, (cases, status) in enumerate(runs):
        report = tmp_path / f"{number}.xml"
        if cases:
            report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
        arguments += [report, str(status)]
    done = run(sys.executable, ROOT / "tests/summarize.py", *arguments, status=None)
    assert done.stdout.splitlines()[-1] == summary
    assert (done.returncode == 0) == (" 0 failed" in summary)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the benchmark pins two processes")
def test_the_handoff_benchmark_prints_every_figure_as_json():
    done = run(ROOT / "tests/bench/run", "handoff", "--json", "--quick", status=None, timeout=120)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    for row in ("cache_line", "rte_ring", "unix_socket", "iceoryx", "queue", "map", "map_64MiB"):
        assert figures[f"{row}_ns"] > 0
        assert figures[f"{row}_p99_ns"] > 0


def test_handoff_rounds_are_compared_only_within_one_placement(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/bench")
    by_placement = importlib.import_module("bench_handoff").by_placement

    def rounds(count, before, after):
        return [
            {"ns": before + after, "line_before_ns": before, "line_after_ns": after}
            for _ in range(count)
        ]

    def contender(near, far):
        return rounds(near, 70, 70) + rounds(far, 270, 270) + rounds(9, 70, 270)

    parts = by_placement({"ring": contender(5, 8), "queue": contender(20, 6)})
    assert list(parts) == ["separate caches", "shared cache"]
    assert parts["separate caches"] == {"ring": [{"ns": 540}] * 8, "queue": [{"ns": 540}] * 6}
    assert list(by_placement({"ring": contender(4, 8), "queue": contender(20, 6)})) == [
        "separate caches"
    ]


def test_a_newer_python_beside_an_old_default_is_found(tmp_path):
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    write_script(tmp_path / "python3", "exit 1")
    write_script(tmp_path / "python3.12", "exit 0")
    assert run(ROOT / "deploy/find-python", env={"PATH": str(tmp_path)}).stdout == "python3.12\n"


@pytest.mark.parametrize("known", [True, False])
def test_a_package_that_only_some_releases_have_is_left_out_on_others(install, tmp_path, known):
    write_script(tmp_path / "apt-cache", "true" if known else "false")
    done = install("build", "bench", missing="meson iceoryx")
    assert done.stderr.endswith("meson iceoryx\n" if known else "recommends meson\n")


def test_a_build_without_its_libraries_names_the_command_that_installs_them(tmp_path):
    environment = os.environ | {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""}
    done = run("meson", "setup", tmp_path / "build", ROOT, env=environment, status=1)
    assert "sudo apt install" in done.stdout and "libdpdk-dev" in done.stdout
