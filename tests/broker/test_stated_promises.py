"""Limits and edge cases that docs/guarantees.md states, and that no other test reaches."""

import asyncio
import os
import time
from pathlib import Path

import pytest
from support.processes import PATIENCE, stopped, until
from support.tables import first, reader_of, status_of

import tstage


def test_a_feed_takes_256_readers_and_a_capacity_of_65535(client):
    with pytest.raises(tstage.InvalidArgument, match="65535"):
        client.feed("feed", ["int64"], capacity=65536)
    assert client.feed("long", ["int64"], capacity=65535).capacity == 65535

    feed = client.feed("feed", ["int64"])
    readers = [reader_of(feed) for _ in range(256)]
    with pytest.raises(tstage.ResourceExhausted, match="at most 256 readers"):
        reader_of(feed)
    feed.put([7])
    assert {first(reader.get_next(timeout=0)) for reader in readers} == {7}
    readers.pop().close()
    reader_of(feed)


def test_8192_calls_can_sleep_in_a_container(client):
    table = client.map("map", ["int64"])

    async def crowd():
        tasks = [asyncio.create_task(table.aget(key, timeout=PATIENCE)) for key in range(8193)]
        (refused,), sleepers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), tstage.ResourceExhausted)
        assert "8192 calls are asleep" in str(refused.exception())
        for key, task in enumerate(tasks):
            if task is not refused:
                table.put(key, [key])
        assert len(set(map(first, await asyncio.gather(*sleepers)))) == 8192

    asyncio.run(crowd())


def test_a_client_stopped_in_an_update_is_named_and_stalls_no_other_object(client, peer):
    def churn():
        table.put(0, [0])
        yield
        while True:
            table.put(0, table.get(0))

    def stalls():
        with stopped(churner.pid):
            if not status_of(client, "stalled")["locked_by"]:
                return False
            began = time.monotonic()
            with pytest.raises(tstage.Timeout, match=rf"'stalled'.*\b{churner.pid}\b"):
                table.put(1, [1], timeout=0)
            assert time.monotonic() - began >= 0.5
            other.put(1, [1], timeout=0)
            assert first(other.get(1, timeout=0)) == 1
        return True

    table, other = client.map("stalled", ["int64"]), client.map("other", ["int64"])
    churner = peer(churn)
    churner.result()
    churner.resume()
    until(stalls)


def sockets():
    return {each.name for each in Path("/proc/self/fd").iterdir() if each.is_socket()}


def test_a_living_process_that_closes_its_socket_counts_as_dead(broker, client, peer):
    def lock_and_close():
        inherited = sockets()
        lock = broker.connect().mutex("mutex").lock()
        for name in sockets() - inherited:
            os.close(int(name))
        yield lock.owner_died

    assert peer(lock_and_close).result() is False
    assert client.mutex("mutex").lock(timeout=PATIENCE).owner_died
