"""Seccomp filters take away what old kernels and sandboxes lack. The kernel is still this one."""

import errno
import os
import re
import sys

import pytest
from cli.fixtures import environment, public  # noqa: F401
from memory.conftest import filler  # noqa: F401
from memory.support import agreed_pages, fill, mappings
from support.build import built
from support.pages import MIB
from support.processes import Peer, Watched
from support.seccomp import deny, denying
from support.shell import NOBODY, in_own_mounts, needs_root, run

import tstage

from . import tour

NEWER = [
    "pidfd_open",
    "pidfd_send_signal",
    "P_PIDFD",
    "clone3",
    "close_range",
    "futex_waitv",
    "MADV_POPULATE_WRITE",
    "MADV_COLLAPSE",
]
NOT_IN_SANDBOXES = ["SO_PEERGROUPS", "fallocate", "move_pages", "mbind", "membarrier"]
ALL = NEWER + NOT_IN_SANDBOXES


def without(names, function, error=None):
    return Peer(lambda: deny(names, error) or function()).finish()


@pytest.mark.parametrize("name", ALL)
def test_all_works_without_any_one_facility(name):
    without([name], tour.main)


@pytest.mark.parametrize("error", [None, errno.EPERM], ids=["lacking", "forbidden"])
def test_all_works_without_any_of_them(error):
    # The C library starts no thread if clone3 is forbidden.
    without([name for name in ALL if name != "clone3" or not error], tour.main, error)


def test_the_storm_passes_without_any_of_them():
    run(*denying(*ALL), "tstage", "run", "--", built("tests/crash/storm"), "processes", "40", "1")


def test_every_page_is_there_before_a_client_touches_it():
    def allocate():
        with tstage.Broker(pages="normal") as broker, broker.connect() as client:
            held = client.empty(20 * MIB, "uint8")
            with open(f"/proc/{broker.pid}/smaps") as smaps:
                return held.nbytes, mappings(smaps.read())

    nbytes, regions = without(ALL, allocate)
    assert sum(each["Rss"] for each in regions) == sum(each["Size"] for each in regions) > nbytes


ALLOCATE = """
import sys, tstage
client = tstage.Broker(hugetlbfs=sys.argv[1]).connect()
memoryview(client.empty(int(sys.argv[2]) << 20, "uint8"))[-1] = 1
"""


def test_a_full_folder_is_an_error_and_not_sigbus(tmp_path):
    script = 'mount -t tmpfs -o size=16M,mode=700 small "$1"; shift; exec "$@"'
    command = [*denying(*ALL), sys.executable, "-c", ALLOCATE, tmp_path]
    assert "folder is full" in in_own_mounts(script, tmp_path, *command, "20", status=1).stderr
    in_own_mounts(script, tmp_path, *command, "8")


@pytest.mark.usefixtures("filler")
def test_hugetlb_pages_are_populated_too(reserve):
    reserve(12)
    assert agreed_pages(fill("8M", "--pages", "huge", through=denying(*ALL))) == (
        "hugetlb",
        2 * MIB,
    )


def test_a_private_broker_keeps_none_of_its_starters_files():
    def start():
        ours, inherited = os.pipe()
        os.set_inheritable(inherited, True)
        with tstage.Broker():
            os.close(inherited)
            os.set_blocking(ours, False)
            return os.read(ours, 1)

    assert without(ALL, start) == b""


@needs_root
def test_a_private_broker_ends_with_a_starter_that_has_given_up_root(spawn):
    code = f"import os, tstage; b = tstage.Broker(); os.setuid({NOBODY}); print(b.pid); input()"
    starter = spawn(sys.executable, "-uc", code)
    broker = Watched(starter.stdout.readline())
    starter.kill()
    assert broker.ends()


@pytest.mark.parametrize(
    ("name", "named", "weaker"),
    [
        ("pidfd_open", "pidfd_open", "socket closes"),
        ("P_PIDFD", "pidfd_open", "socket closes"),
        ("MADV_POPULATE_WRITE", "MADV_POPULATE_WRITE", "more slowly"),
        ("membarrier", "membarrier", "takes a mutex"),
        ("SO_PEERGROUPS", "SO_PEERGROUPS", "primary group"),
    ],
)
def test_the_doctor_says_what_is_weaker(name, named, weaker):
    report = run(*denying(name), "tstage", "doctor", "--timeout=0", status=None).stdout
    assert re.findall(rf"advice +seccomp +(\S+) is denied or missing.*{weaker}", report) == [named]


def test_without_shared_memory_the_error_names_the_call():
    code = "import tstage; tstage.Broker().connect()"
    assert (
        "memfd_create" in run(*denying("memfd_create"), sys.executable, "-c", code, status=1).stderr
    )
