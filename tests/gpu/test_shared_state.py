"""GPU tensors in snapshots, leases and asyncio calls, against the double of the driver."""

import asyncio

import numpy
import pytest
from support.pages import MIB
from support.processes import in_thread
from support.tables import address

import tstage

from .driver import Foreign, Stream, cuda, distinct, is_pinned, upload, values, with_double


@with_double
def test_a_gpu_tensor_is_copied_out_after_its_work_and_comes_back_on_the_host(client):
    snapshot, stream = client.snapshot("s"), Stream()
    large, small = client.empty(MIB, "uint8", device="gpu:0"), upload(client, [[1, 2], [3, 4]])
    stream.stall()
    stream.fill(large, 7)
    publisher = in_thread(snapshot.publish, {"large": large, "tied": large, "small": small})
    with pytest.raises(tstage.Timeout):
        snapshot.latest(timeout=0.05)
    stream.resume()
    _, state = snapshot.latest(copy=False)
    assert publisher.result() == 1
    assert (numpy.unique(state["large"]).tolist(), state["small"].tolist()) == ([7], values(small))
    assert is_pinned(address(state["large"])) and cuda().double_pins_made() == 1
    assert state["tied"] is state["large"] and not large.spent


@with_double
def test_a_gpu_tensor_is_published_even_if_the_driver_will_not_pin(client):
    weights = numpy.arange(MIB).reshape(2, -1)
    cuda().double_refuse_pins()
    client.snapshot("s").publish(upload(client, weights))
    assert (client.snapshot("s").get(1) == weights).all()


@with_double
def test_a_snapshot_may_be_near_a_gpu_but_not_on_one(broker, client):
    for refused in (
        lambda: client.snapshot("s", device="gpu:0"),
        lambda: broker.connect(device="gpu:0").snapshot("s"),
    ):
        with pytest.raises(tstage.InvalidArgument, match="give device='host'"):
            refused()
    near = client.snapshot("s", device="near:gpu:0")
    near.publish(numpy.arange(3))
    assert near.get(1).tolist() == [0, 1, 2]


@with_double
def test_a_gpu_array_goes_through_aput_and_alease(client):
    queue = client.queue("q", ["uint8"], device="gpu:0", capacity=1)

    async def main():
        arrays = [Foreign(upload(client, numpy.full(MIB, n, "uint8"))) for n in (1, 2)]
        puts = asyncio.gather(*(queue.aput([array], stream=Stream()) for array in arrays))
        for number in (1, 2):
            with await queue.alease() as job:
                assert (job.values[0].device, distinct(job.values[0])) == (queue.device, [number])
        await puts

    asyncio.run(main())
