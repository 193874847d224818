"""What only a real GPU can show. tests/gpu/run runs these from a wheel."""

import multiprocessing
import os
import subprocess
import sys
import time

import pytest
import torch
from support.pages import MIB, Pool
from support.processes import until

import tstage
import tstage.torch

# A text, which only pytest evaluates. Spawned workers import this file, and must not start CUDA.
pytestmark = pytest.mark.skipif("not torch.cuda.is_available()", reason="torch finds no CUDA GPU")

STALL_CYCLES = 2_000_000_000  # about a second
SPAWN = multiprocessing.get_context("spawn")


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        with open("/proc/self/maps") as maps:
            started_cuda = "/dev/nvidia" in maps.read()
        return torch.full((1 << 16,), index, dtype=torch.int32), index, started_cuda


def loader(**options):
    return tstage.torch.DataLoader(
        Numbered(), batch_size=4, num_workers=2, pin_memory=True, **options
    )


def mapping_at(address):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < end:
                return line
    return ""


@pytest.mark.filterwarnings("error:.*(pin them|near the GPU)")
def test_batches_are_pinned_with_no_copy_and_workers_never_start_cuda():
    for images, labels, started_cuda in loader(multiprocessing_context="spawn"):
        assert images.is_pinned()
        assert labels.is_pinned()
        assert "tstage" in mapping_at(images.data_ptr())
        assert not started_cuda.any()


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_pinned_buffer_is_not_reused_during_an_asynchronous_copy(side_stream):
    # Allocated beforehand, since cudaMalloc might wait for the stall.
    target = torch.empty((64, 4, 1 << 16), dtype=torch.int32, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for number, batch in enumerate(loader()):
            if number % 16 == 0:
                torch.cuda._sleep(STALL_CYCLES)
            target[number].copy_(batch[0], non_blocking=True)
    torch.cuda.synchronize()
    assert (target.view(256, -1).cpu() == torch.arange(256)[:, None]).all()


def produce(queue):
    tensor = queue.client.empty(1 << 28, "uint8", device="gpu:0")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL_CYCLES)
        torch.from_dlpack(tensor).fill_(7)
    queue.put([tensor], stream=stream)


def consume(queue, results):
    tensor = torch.from_dlpack(queue.get()[0])
    results.put([bool(tensor.is_cuda and (tensor == 7).all())])
    time.sleep(600)


def test_a_tensor_outlives_its_producer_and_returns_when_its_consumer_is_killed(client):
    queue, results = client.queue("q", ["uint8"], device="gpu:0"), client.queue("r", ["bool"])
    producer = SPAWN.Process(target=produce, args=(queue,))
    producer.start()
    producer.join()
    assert producer.exitcode == 0
    free_while_staged = torch.cuda.mem_get_info()[0]
    consumer = SPAWN.Process(target=consume, args=(queue, results))
    consumer.start()
    try:
        assert torch.from_dlpack(results.get(timeout=60)[0]).item()
    finally:
        consumer.kill()
        consumer.join()
    until(lambda: client.status()["bytes_in_use"] == 0)
    until(lambda: torch.cuda.mem_get_info()[0] >= free_while_staged + (1 << 27))


def test_torchs_own_gpu_tensors_are_copied_in_and_variables_start_zeroed(client):
    queue = client.queue("q", ["float32"], device="gpu:0")
    matrix = torch.rand(300, 200, device="cuda")
    for value in (matrix, matrix.T, matrix.cpu()):
        queue.put([value])
        assert torch.equal(torch.from_dlpack(queue.get()[0]), value.cuda())
    assert not torch.from_dlpack(client.variable("v", 1 << 20, "float32", device="gpu:0")).any()


def test_a_container_sees_nothing_of_what_another_has_freed(broker):
    nbytes = 1 << 28
    with broker.connect(container="first", device="gpu:0") as first:
        secret = first.empty(nbytes, "uint8")
        torch.from_dlpack(secret).fill_(0xA5)
        torch.cuda.synchronize()
        free_while_held = torch.cuda.mem_get_info()[0]
        del secret
    until(lambda: torch.cuda.mem_get_info()[0] >= free_while_held + nbytes // 2)
    with broker.connect(container="second", device="gpu:0") as second:
        assert not torch.from_dlpack(second.empty(nbytes, "uint8")).any()


def test_reordered_partial_and_uuid_lists_of_visible_gpus_resolve(broker):
    count = torch.cuda.device_count()
    uuids = [f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in range(count)]
    numbers = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    code = "import sys, tstage; print(tstage.connect(sys.argv[1], device='gpu:0').device)"
    for visible in (numbers[::-1], numbers[-1:], uuids[::-1]):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
        name = subprocess.check_output([sys.executable, "-c", code, broker.socket], env=environment)
        assert name.decode().strip() == f"gpu:{uuids[-1]}"


def test_memory_near_a_gpu_is_on_the_node_that_sysfs_gives(client):
    gpu = torch.cuda.get_device_properties(0)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    try:
        with open(f"/sys/bus/pci/devices/{address}/numa_node") as file:
            node = int(file.read())
    except FileNotFoundError:
        node = -1
    if node < 0 and os.path.exists("/sys/devices/system/node/node1"):
        pytest.skip("the firmware does not say which of several nodes the GPU is on")
    assert client.empty(8, "uint8", device="near:gpu:0").device.endswith(f"@{max(node, 0)}")


@pytest.mark.parametrize("pages", ["normal", "auto", "huge"])
def test_a_region_of_over_2_gib_is_pinned_on_each_kind_of_page(pages):
    if pages == "huge" and Pool(2 * MIB).available() < 1200:
        pytest.skip("it needs 1200 free hugetlb pages of 2 MiB")
    torch.cuda.init()
    with tstage.Broker(pages=pages) as broker, broker.connect() as client:
        try:
            tensor = client.empty(9 << 28, "uint8")
        except tstage.ResourceExhausted as error:
            pytest.skip(str(error))
        tensor._pin(0)
        assert torch.from_dlpack(tensor).is_pinned()


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_batches_that_arrive_and_are_dropped_leave_a_capture_valid(mode):
    batches, total = iter(loader()), torch.zeros(1, device="cuda")
    next(batches)
    total += 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        for _ in range(8):
            next(batches)
            total += 1
    graph.replay()
    assert total.item() == 9


def test_a_tensor_from_a_queue_near_the_gpu_is_dropped_inside_a_capture(client):
    queue, total = client.queue("q", ["uint8"], device="near:gpu:0"), torch.zeros(1, device="cuda")
    queue.put([bytes(MIB)])
    view = memoryview(queue.get()[0])
    total += 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del view
        total += 1
    graph.replay()
    assert total.item() == 2
    until(lambda: client.status()["bytes_in_use"] == 0)


def test_a_put_waits_for_the_copy_that_fills_a_pinned_array(client):
    queue, stream = client.queue("q", ["uint8"]), torch.cuda.Stream()
    source = torch.full((MIB,), 7, dtype=torch.uint8, device="cuda")
    target = torch.zeros(MIB, dtype=torch.uint8).pin_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL_CYCLES)
        target.copy_(source, non_blocking=True)
    queue.put([target], stream=stream)
    assert (torch.from_dlpack(queue.get()[0]) == 7).all()


def test_a_tensor_on_a_gpu_that_is_not_the_current_one_is_put(client):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    queue = client.queue("q", ["int64"])
    queue.put([torch.arange(5, device="cuda:1")])
    assert torch.from_dlpack(queue.get()[0]).tolist() == list(range(5))


def test_a_cupy_array_is_put(client):
    queue = client.queue("q", ["int64"])
    queue.put([pytest.importorskip("cupy").arange(5)])
    assert torch.from_dlpack(queue.get()[0]).tolist() == list(range(5))


def test_shared_collate_gives_a_stock_loader_pinned_batches():
    collate_fn = tstage.torch.shared_collate(pin_memory=True)
    options = {"num_workers": 2, "pin_memory": True, "collate_fn": collate_fn}
    for images, _, _ in torch.utils.data.DataLoader(Numbered(), batch_size=4, **options):
        assert images.is_pinned()
        assert "tstage" in mapping_at(images.data_ptr())


def test_a_snapshot_of_gpu_weights_is_written_straight_into_pinned_memory(client):
    model = torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16)
    snapshot = client.snapshot("weights")
    snapshot.publish(model.state_dict())
    _, state = snapshot.latest(copy=False)
    assert state["weight"].is_pinned()
    assert all(torch.equal(state[key], value.cpu()) for key, value in model.state_dict().items())
