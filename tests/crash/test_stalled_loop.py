"""An event loop beside a process that is stopped in the middle of an update."""

import asyncio
import time

import pytest
from crash_scene import Scene, stamp, values

import tstage


def test_tasks_on_a_stalled_map_neither_starve_their_loop_nor_lose_their_turn(broker):
    scene = Scene(broker.socket, "job")

    async def main():
        with scene.stopped_actor(["map-put 1 3"], "update.locked") as pid:
            assert pid
            getters = [asyncio.create_task(scene.map.aget(key)) for key in range(1, 41)]
            started = time.monotonic()
            with pytest.raises(tstage.Timeout, match=rf"pid {pid}\) is in the middle of an update"):
                await scene.map.aget(0, timeout=0.01)
            await scene.queue.aput(values(5))
            assert stamp(await scene.queue.aget()) == 5
            # If each task found the stall for itself, that would take 20 s.
            assert time.monotonic() - started < 10
        for key in range(2, 41):
            await scene.map.aput(key, values(key))
        assert [stamp(await getter) for getter in getters] == list(range(1, 41))

    asyncio.run(main())
    scene.aftermath()
