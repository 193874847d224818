"""A cgroup that counts hugetlb pages, made of mock files: it tests the reading of them."""

import pytest
from broker.support import Daemon
from support.build import TSTAGED
from support.pages import MIB
from support.shell import needs_root

import tstage

MOCK = """
mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup
echo 0::/ >own && mount --bind own /proc/$$/cgroup
echo "cgroup2 /sys/fs/cgroup cgroup2 $0 0 0" >mounts && mount --bind mounts /proc/$$/mounts
echo $((32 << 20)) >memory.max
exec "$@"
"""


@needs_root
@pytest.mark.parametrize("options", ["rw,nsdelegate", "rw,memory_hugetlb_accounting"])
def test_hugetlb_pages_are_held_against_a_memory_limit_only_if_it_counts_them(
    reserve, folder, options
):
    reserve(30)
    program = ("unshare", "--mount", "bash", "-ec", MOCK, options, TSTAGED)
    daemon = Daemon(folder, "--pages=huge", "--max-memory=1G", program=program).start()
    try:
        with daemon.connect() as client:
            if "accounting" in options:
                with pytest.raises(tstage.ResourceExhausted, match="counts hugetlb pages too"):
                    client.empty(40 * MIB, "uint8")
            else:
                assert client.empty(40 * MIB, "uint8").nbytes == 40 * MIB
    finally:
        daemon.kill()
