"""Lack of memory is an error with numbers in it, whoever sets the limit."""

import os
import re

import pytest
from support.pages import MIB
from support.processes import Peer, in_thread, until
from support.shell import library_from, needs, run

import tstage

from .support import exhaust, fill, has_stamp, stamp


@pytest.fixture
def broker():
    with tstage.Broker(max_memory=64 * MIB) as private:
        yield private


def test_running_out_names_the_numbers_and_the_holders_and_changes_nothing(client):
    queue = client.queue("backlog", ["uint8"])
    queue.put([stamp(client.empty(31 * MIB, "uint8"), 1)])
    mine = stamp(client.empty(15 * MIB, "uint8"), 2)
    before = client.status()

    for attempt in (lambda: client.empty(20 * MIB, "uint8"), lambda: queue.put([bytes(20 * MIB)])):
        with pytest.raises(tstage.ResourceExhausted) as refusal:
            attempt()
        for part in (
            f"{20 * MIB} bytes",
            "--max-memory is 64 MiB",
            "50 MiB is mapped",
            f"46 MiB in use: 31 MiB by queue 'backlog', 15 MiB by pid {os.getpid()}",
        ):
            assert part in str(refusal.value)

    after = client.status()
    assert all(after[key] == before[key] for key in ("bytes_in_use", "regions"))
    assert queue.size() == 1 and has_stamp(queue.get()[0], 1) and has_stamp(mine, 2)
    assert client.empty(20 * MIB, "uint8").nbytes == 20 * MIB
    client.check()


def test_a_refusal_says_when_other_containers_have_the_memory(broker, client):
    with broker.connect(container="private-name") as other:
        held = other.empty(55 * MIB, "uint8")
        with pytest.raises(tstage.ResourceExhausted, match="58 MiB of it by other") as refusal:
            client.empty(20 * MIB, "uint8")
        assert "private-name" not in str(refusal.value) and held.nbytes


@pytest.mark.parametrize("container", [None, "other"])
@pytest.mark.parametrize("ending", ["releases", "is killed"])
def test_waiting_allocation_succeeds_once_the_holder_lets_go(broker, client, container, ending):
    def hold():
        held = [broker.connect(container=container).empty(50 * MIB, "uint8")]
        yield
        held.clear()
        yield

    holder = Peer(hold)
    try:
        holder.result()
        waiting = in_thread(client.empty, 40 * MIB, "uint8", timeout=20)
        until(lambda: any(each["waiting_for_memory"] for each in client.status()["clients"]))
        holder.step() if ending == "releases" else holder.kill()
        assert has_stamp(stamp(waiting.result(), 1), 1)
    finally:
        holder.close()


def test_a_wait_for_memory_ends_with_the_same_error(client):
    held = client.empty(50 * MIB, "uint8")
    with pytest.raises(tstage.ResourceExhausted, match="50 MiB by pid"):
        client.empty(held.nbytes, "uint8", timeout=0.05)


def test_what_could_never_fit_is_refused_without_waiting(client):
    with pytest.raises(tstage.ResourceExhausted, match="--max-memory is 64 MiB"):
        client.empty(63 * MIB, "uint8", timeout=None)


def test_a_quota_stops_its_own_container_alone(broker, client):
    run("tstage", "create", "container", "small", "--quota", "16M", "--socket", broker.socket)
    with broker.connect(container="small") as limited:
        held, refusal = exhaust(limited, MIB)
        assert 10 <= len(held) < 16 and limited.status()["bytes_mapped"] <= 16 * MIB
        assert "its quota is 16 MiB" in refusal
        assert client.empty(40 * MIB, "uint8").nbytes == 40 * MIB


@pytest.mark.parametrize("pages", ["auto", "normal"])
def test_a_cgroups_limit_is_an_error_and_not_a_kill(
    filler, in_small_cgroup, no_reserved_pages, pages
):
    options = ["--max-memory", "4G", "--pages", pages]
    refused = fill("124M", *options, through=in_small_cgroup, status=1)
    assert re.search(r"memory cgroup has only 1\d\d(\.\d)? MiB to spare", refused.stderr)
    fill("100M", *options, through=in_small_cgroup)


def test_page_cache_in_the_cgroup_counts_as_free(
    filler, in_small_cgroup, no_reserved_pages, tmp_path
):
    if run("stat", "--file-system", "--format=%T", tmp_path).stdout.strip() == "tmpfs":
        pytest.skip("the temporary folder is in memory, and has no cache to reclaim")
    cached = tmp_path / "cached"
    run(*in_small_cgroup, "dd", "if=/dev/zero", f"of={cached}", "bs=1M", "count=64", "conv=fsync")
    fill("90M", "--max-memory", "4G", through=in_small_cgroup)
    cached.unlink()


def test_default_limit_is_half_of_the_cgroups(filler, in_small_cgroup, no_reserved_pages):
    assert "--max-memory is 64 MiB" in fill("80M", through=in_small_cgroup, status=1).stderr


SLOW_TRUNCATE = """
#include <sys/syscall.h>
#include <unistd.h>
int ftruncate64(int fd, off_t bytes)
{
    usleep(3000); /* longer than a slice of the broker's loop */
    return syscall(SYS_ftruncate, fd, bytes);
}
"""


@needs("cc")
def test_a_slow_brokers_vain_try_for_hugetlb_pages_takes_nothing_from_the_limit(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("LD_PRELOAD", library_from(SLOW_TRUNCATE, tmp_path))
    with tstage.Broker(max_memory=64 * MIB) as broker, broker.connect() as client:
        assert client.empty(40 * MIB, "uint8").nbytes == 40 * MIB
