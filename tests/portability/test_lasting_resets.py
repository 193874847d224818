"""The C library is made to report every hang-up as a lasting ECONNRESET.

gVisor does so when the peer has left something unread. The kernel is still this one.
"""

import os
import sys

import pytest
from support.seccomp import denying
from support.shell import library_from, needs, run

from . import tour

RECVMSG = """
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    ssize_t length = syscall(SYS_recvmsg, fd, message, flags);
    return length == 0 ? (errno = ECONNRESET, -1) : length;
}
"""

ASK_A_DEAD_BROKER = """
import os, signal, tstage
broker = tstage.Broker()
client = broker.connect()
os.kill(broker.pid, signal.SIGKILL)
try:
    client.status()
except tstage.Unavailable as error:
    print(error)
"""

pytestmark = needs("cc")


@pytest.fixture(scope="module")
def lasting_resets(tmp_path_factory):
    return os.environ | {"LD_PRELOAD": library_from(RECVMSG, tmp_path_factory.mktemp("resets"))}


def test_a_broker_with_no_pidfds_notices_a_dead_client(lasting_resets):
    run(*denying("pidfd_open"), sys.executable, tour.__file__, env=lasting_resets)


def test_a_client_notices_a_dead_broker(lasting_resets):
    assert "has gone" in run(sys.executable, "-c", ASK_A_DEAD_BROKER, env=lasting_resets).stdout
