"""Naming GPUs, and the colocation rule, against the double of the driver."""

import ctypes
import os
import tempfile
from pathlib import Path

import numpy
import pytest
from support.processes import Peer
from support.tables import status_of

import tstage

from .driver import UUIDS, Foreign, cuda, upload, values, with_double

SEVERAL_NODES = Path("/sys/devices/system/node/node1").exists()


@pytest.mark.parametrize("device", ["gpu:0", "near:gpu:0", f"gpu:{UUIDS[0]}"])
def test_a_gpu_without_a_driver_is_a_clear_error(client, device):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        with pytest.raises(tstage.InvalidArgument, match="there is no CUDA driver"):
            client.empty(4, "uint8", device=device)
    else:
        pytest.skip("this host has a CUDA driver")


@pytest.mark.parametrize("device", ["gpu:", "gpu:-1", "gpu:0@", "gpu:GPU-a0a0", "near:gpu:0x"])
def test_a_malformed_gpu_is_refused_with_an_example(client, device):
    with pytest.raises(tstage.InvalidArgument, match="number or its whole UUID"):
        client.empty(4, "uint8", device=device)


@with_double
def test_a_gpu_has_one_name_however_it_is_typed(broker, client):
    client.empty(4, "uint8")
    assert "libdriver" not in Path("/proc/self/maps").read_text()
    assert "libdriver" not in Path(f"/proc/{broker.pid}/maps").read_text()
    for typed in ("gpu:1", " GPU:1", f"gpu:{UUIDS[1]}", f"gpu:{UUIDS[1][4:].upper()}"):
        assert client.empty(4, "uint8", device=typed).device == f"gpu:{UUIDS[1]}"
    for absent in ("gpu:3", "near:gpu:99999999999999999999", f"gpu:{UUIDS[0][:-1]}f"):
        with pytest.raises(tstage.InvalidArgument, match=r"sees 3 GPUs.*CUDA_VISIBLE_DEVICES"):
            client.empty(4, "uint8", device=absent)
    with pytest.raises(tstage.FailedPrecondition, match="cannot share its memory"):
        client.empty(4, "uint8", device="gpu:2")


@with_double(CUDA_VISIBLE_DEVICES="")
def test_a_driver_with_no_gpu_is_a_clear_error(client):
    with pytest.raises(tstage.InvalidArgument, match="sees 0 GPUs"):
        client.queue("q", ["uint8"], device="gpu:0")


@with_double
def test_reordered_partial_and_uuid_lists_of_visible_gpus_resolve(client):
    queue = client.queue("q", ["int64"])

    def under(visible, function):
        def body():
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
            return function()

        return Peer(body).finish()

    def look():
        (tensor,) = queue.peek(0)
        return tensor.device, tensor.__dlpack_device__(), values(tensor)

    under("1,0", lambda: queue.put([upload(client, [7], "gpu:0")]))
    for visible, ordinal in (("0,1", 1), ("1", 0), (f"{UUIDS[2]},{UUIDS[0]},{UUIDS[1]}", 2)):
        assert under(visible, look) == (f"gpu:{UUIDS[1]}", (2, ordinal), [7])
    with pytest.raises(tstage.FailedPrecondition, match=f"{UUIDS[1]} is not among them"):
        under("0", queue.get)
    assert values(queue.get()[0]) == [7]


@with_double
def test_a_gpu_of_unknown_node_goes_on_the_only_node_or_takes_an_override(client):
    if not SEVERAL_NODES:
        assert client.empty(4, "uint8", device="near:gpu:1").device == f"near:gpu:{UUIDS[1]}@0"
    assert client.empty(4, "uint8", device="near:gpu:1@0").device == f"near:gpu:{UUIDS[1]}@0"
    with pytest.raises(tstage.InvalidArgument, match="no memory on node 1000"):
        client.empty(4, "uint8", device="near:gpu:1@1000")
    assert cuda().double_contexts() == 0


ON_TWO_NODES = """
mount -t tmpfs none /sys/devices/system/node && mount -t tmpfs none /sys/bus/pci/devices || exit 77
cd /sys/devices/system/node
echo 0-1 | tee online >has_memory
mkdir node0 node1 /sys/bus/pci/devices/fedc:a{0,1}:00.0
echo 0-8190 >node0/cpulist
echo 8191 >node1/cpulist
echo 1 >/sys/bus/pci/devices/fedc:a0:00.0/numa_node
echo -1 >/sys/bus/pci/devices/fedc:a1:00.0/numa_node
exec "$@"
"""


@with_double(wrapper=("unshare", "--map-root-user", "--mount", "bash", "-c", ON_TWO_NODES, "-"))
def test_among_several_nodes_a_gpu_is_placed_by_its_address_and_never_by_a_guess(client):
    with pytest.raises(tstage.ColocationError, match=f"is on near:gpu:{UUIDS[0]}@1.*of numa:0"):
        client.queue("q", ["uint8"], device="near:gpu:0")
    with pytest.raises(tstage.InvalidArgument, match=r"unknown.*near:gpu:1@NODE"):
        client.queue("q", ["uint8"], device="near:gpu:1")
    assert client.queue("q", ["uint8"], device="near:gpu:1@0").device.endswith("@0")
    assert values(upload(client, [1], "gpu:1")) == [1]


@with_double
def test_strict_objects_refuse_what_is_on_another_gpu_and_warning_ones_count_it(broker, client):
    queue = client.queue("strict", ["int64"], device="gpu:0")
    elsewhere = upload(client, [1], "gpu:1")
    for value in (elsewhere, Foreign(elsewhere), upload(client, [1], "host")):
        with pytest.raises(tstage.ColocationError, match=f'to\\("gpu:{UUIDS[0]}"\\)'):
            queue.put([value])
    with pytest.raises(tstage.ColocationError, match=UUIDS[1]):
        client.queue("numa", ["int64"], device="numa:0", colocation="strict").put([elsewhere])
    queue.put([elsewhere.to(queue.device)])
    queue.put([numpy.array([2])])
    assert [values(queue.get()[0]) for _ in range(2)] == [[1], [2]]
    assert status_of(client, "strict")["colocation_violations"] == 3

    lenient = client.queue("lenient", ["int64"], colocate_with=queue, colocation="warn")
    lenient.put([elsewhere])
    assert lenient.get()[0].device == f"gpu:{UUIDS[1]}"
    assert status_of(client, "lenient")["colocation_violations"] == 1

    with broker.connect(device="gpu:1") as other, broker.connect(device="gpu:0") as same:
        assert other.empty(1, "uint8").device == f"gpu:{UUIDS[1]}"
        with pytest.raises(tstage.ColocationError, match=f"{UUIDS[0]}.*client is on .*{UUIDS[1]}"):
            other.queue("strict")
        token = same.mutex("m").lock().transfer()
        with pytest.raises(tstage.ColocationError):
            other.adopt_lock(token)
        same.adopt_lock(token).consume()


@with_double
def test_the_status_shows_the_gpu_that_a_client_connected_on(broker, client):
    with broker.connect(device="gpu:1") as on, broker.connect(device="near:gpu:0@0") as near:
        shown = [entry["device"] for entry in client.status()["clients"]]
        assert shown == ["host", on.device, near.device]


@with_double
def test_a_child_forked_after_cuda_started_never_calls_it(client):
    queue = client.queue("q", ["int64"], device="gpu:0")
    queue.put([numpy.array([1])])
    inherited = [upload(client, [2])]

    def child():
        for attempt in (queue.get, lambda: upload(client, [3]), lambda: values(inherited[0])):
            with pytest.raises(tstage.FailedPrecondition, match="spawn"):
                attempt()
        inherited.clear()
        client.close()

    Peer(child).finish()
    assert (values(queue.get()[0]), values(inherited[0])) == ([1], [2])


@with_double
def test_a_broker_that_can_restart_refuses_gpu_memory():
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        tstage.Broker(hugetlbfs=folder) as broker,
        broker.connect() as client,
    ):
        with pytest.raises(tstage.FailedPrecondition, match=r"--hugetlbfs.*near:gpu"):
            client.empty(4, "uint8", device="gpu:0")
        assert client.empty(4, "uint8", device="near:gpu:0@0").nbytes == 4
