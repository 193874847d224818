"""The C library is made to report 300 CPUs, so that a container gets the most lanes."""

import os
import subprocess
import tempfile

import pytest
from support.build import BUILD, TSTAGED
from support.pages import MIB
from support.shell import library_from, needs

import tstage

SYSCONF = """
#include <dlfcn.h>
#include <unistd.h>
long sysconf(int name)
{
    long (*real)(int) = (long (*)(int))dlsym(RTLD_NEXT, "sysconf");
    return name == _SC_NPROCESSORS_ONLN ? 300 : real(name);
}
"""

pytestmark = needs("cc")


@pytest.fixture
def start(tmp_path, spawn):
    library, socket = library_from(SYSCONF, tmp_path), str(tmp_path / "socket")

    def start(*options, many_cpus=True):
        environment = os.environ | {"LD_PRELOAD": library if many_cpus else ""}
        broker = spawn(TSTAGED, "--socket", socket, *options, env=environment)
        return broker, tstage.connect(socket=socket)

    return start


def test_a_container_with_more_lanes_survives_a_storm_and_a_move_to_a_smaller_host(start):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as store:
        options = "--hugetlbfs", store, "--max-memory", "2G"
        broker, client = start(*options)
        assert client.status()["bytes_mapped"] == 6 * MIB
        environment = os.environ | {"TSTAGE_SOCKET": client.socket}
        storm = BUILD / "tests/crash/storm", "processes", "50", "1"
        subprocess.run(storm, env=environment, check=True, stdout=subprocess.DEVNULL)
        client.queue("kept", ["int64"]).put([7])
        client.close()
        broker.terminate()
        broker.wait()
        with start(*options, many_cpus=False)[1] as client:
            assert client.queue("kept").get(timeout=0)[0] == 7
            client.check()


def test_a_small_limit_is_not_spent_on_lanes(start):
    with start("--max-memory", "2M")[1] as client:
        client.queue("fits", ["int64"]).put([7])
