"""Which pages a region gets, and whether the broker tells the truth about them."""

import ctypes
import os
import re
import shlex
from pathlib import Path

import pytest
from support.pages import GIB, MIB
from support.shell import NOBODY, as_user, in_own_mounts, run

import tstage

from .support import BASE_PAGE, agreed_pages, exhaust, fill, has_stamp, stamp

UNPRIVILEGED = as_user(NOBODY) if os.geteuid() == 0 else []
PR_SET_THP_DISABLE = 41


def forbid_transparent_pages():
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def kernel_collapses_shared_memory():
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return release >= (6, 1) and setting.exists() and "[deny]" not in setting.read_text()


def kinds(client):
    return {region["pages"] for region in client.status()["regions"]}


@pytest.mark.parametrize("policy", ["auto", "huge"])
def test_unprivileged_user_gets_reserved_pages(filler, reserve, policy):
    reserve(48)
    done = fill("64M", "--pages", policy, through=UNPRIVILEGED)
    assert agreed_pages(done) == ("hugetlb", 2 * MIB)
    assert done.stderr == ""


def test_one_gigantic_page_holds_a_container_and_its_tensors(filler, reserve):
    reserve(1, GIB)
    done = fill("512M", "--pages", "huge", "--page-size", "1G")
    assert agreed_pages(done) == ("hugetlb", GIB)


@pytest.mark.skipif(not kernel_collapses_shared_memory(), reason="no MADV_COLLAPSE for shmem")
def test_unprivileged_user_gets_huge_pages_with_none_reserved(filler, no_reserved_pages):
    done = fill("64M", through=UNPRIVILEGED)
    assert agreed_pages(done) == ("transparent", 2 * MIB)
    assert done.stderr == ""


def test_base_pages_as_the_last_resort_are_reported_with_one_notice(filler, no_reserved_pages):
    done = fill("64M", through=UNPRIVILEGED, preexec_fn=forbid_transparent_pages)
    assert agreed_pages(done) == ("normal", BASE_PAGE)
    (notice,) = done.stderr.splitlines()
    assert f"using {BASE_PAGE // 1024} KiB pages" in notice and "tstage doctor" in notice


def test_pages_normal_gives_base_pages_without_a_notice(filler):
    done = fill("64M", "--pages", "normal")
    assert agreed_pages(done) == ("normal", BASE_PAGE)
    assert done.stderr == ""


def test_pages_normal_leaves_the_pool_alone(reserve):
    pool = reserve(8)
    available = pool.available()
    with tstage.Broker(pages="normal") as broker, broker.connect() as client:
        held = stamp(client.empty(4 * MIB, "uint8"), 1)
        assert (kinds(client), pool.available()) == ({"normal"}, available)
        assert has_stamp(held, 1)


def test_pages_huge_refuses_to_start_without_a_pool(no_reserved_pages):
    with pytest.raises(tstage.Error, match=r"no hugetlb page of 2 MiB.*`sudo hugeadm .*2M:\+\d+`"):
        tstage.Broker(pages="huge")


def test_pages_huge_refuses_when_the_pool_runs_out_and_its_command_mends_that(
    no_reserved_pages, reserve
):
    reserve(16)
    with tstage.Broker(pages="huge") as broker, broker.connect() as client:
        held, refusal = exhaust(client, 9 * MIB)
        assert len(held) == 3 and kinds(client) == {"hugetlb"}
        assert "needs 5 hugetlb pages of 2 MiB and 0 are free" in refusal
        run(*shlex.split(re.search("`sudo (.*)`", refusal)[1]))
        held.append(stamp(client.empty(9 * MIB, "uint8"), 3))
        assert all(has_stamp(tensor, index) for index, tensor in enumerate(held))
        held.clear()


def test_pages_auto_goes_on_past_the_pool_with_one_notice(no_reserved_pages, reserve, capfd):
    reserve(8)
    with tstage.Broker() as broker, broker.connect() as client:
        held = [stamp(client.empty(9 * MIB, "uint8"), index) for index in range(6)]
        assert "hugetlb" in kinds(client) and len(kinds(client)) > 1
        assert all(has_stamp(tensor, index) for index, tensor in enumerate(held))
        held.clear()
    (notice,) = (line for line in capfd.readouterr().err.splitlines() if "hugetlb" in line)
    assert "sudo hugeadm" in notice


def test_reserved_pages_return_to_the_pool_while_a_client_still_maps_them(reserve):
    pool = reserve(40)
    with tstage.Broker(pages="huge") as broker, broker.connect() as client:
        available = pool.available()
        tensor = stamp(client.empty(63 * MIB, "uint8"), 1)
        assert pool.available() == available - 32
        del tensor
        # A request that cannot be met retires empty regions at once.
        with pytest.raises(tstage.ResourceExhausted):
            client.empty((available + 1) * pool.page_size, "uint8")
        assert pool.available() == available


def test_a_small_dev_shm_does_not_matter(filler):
    done = in_own_mounts(
        "mount -t tmpfs -o size=64m none /dev/shm; tstage run -- filler 256M; ls -A /dev/shm >&2"
    )
    assert max(map(int, re.findall(r'"bytes_in_use": ?(\d+)', done.stdout))) == 256 * MIB
    assert all(line.startswith("tstaged: ") for line in done.stderr.splitlines())
