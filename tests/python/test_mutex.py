"""Mutexes and lock handles, between processes."""

import contextlib
import random
import time

import numpy
import pytest
from support.processes import PATIENCE, in_thread, stopped, until
from support.tables import plain, status_of, until_waiting

import tstage


@pytest.fixture
def mutex(client):
    return client.mutex("x")


@pytest.fixture
def is_free(client, peer):
    """Whether another process, which opens the mutex by name, can lock it at once."""

    def attempt():
        try:
            client.mutex("x").lock(timeout=0).consume()
        except tstage.Timeout:
            return False
        return True

    return lambda: peer(attempt).finish()


def hold(mutex):
    with mutex.lock() as lock:
        yield lock.owner_died


def test_one_name_is_one_mutex_and_it_is_not_re_entrant(mutex, is_free):
    with mutex.lock() as lock:
        assert not lock.owner_died
        assert not is_free()
        with pytest.raises(tstage.Timeout):
            mutex.lock(timeout=0.01)
    assert is_free()


def test_a_mutex_is_no_context_manager_itself(mutex):
    with pytest.raises(TypeError, match=r"mutex\.lock\(\)"), mutex:
        pass


def test_six_waiters_get_the_mutex_in_order_of_arrival(client, peer, mutex):
    order = client.queue("order", ["int64"])

    def wait(number):
        with mutex.lock():
            order.put([number])

    with mutex.lock():
        for number in range(6):
            peer(wait, number)
            until_waiting(client, "x", number + 1)
    assert [plain(order.get(timeout=PATIENCE))[0] for _ in range(6)] == list(range(6))


def test_a_holder_that_locks_again_at_once_cannot_starve_a_waiter(client, peer, mutex):
    turns = numpy.asarray(client.variable("turns", (), "int64"))

    def wait():
        with mutex.lock():
            turns[...] += 1

    for number in range(1, 6):
        lock = mutex.lock()
        peer(wait)
        until_waiting(client, "x")
        lock.consume()
        with mutex.lock():
            assert turns == number


def test_dropping_the_last_reference_unlocks(mutex, is_free):
    lock = mutex.lock()
    other = lock.share()
    del lock
    assert not is_free()
    del other
    assert is_free()


def test_leaving_with_drops_one_reference_also_on_an_exception(mutex, is_free):
    with contextlib.suppress(ZeroDivisionError), mutex.lock() as lock:
        other = lock.share()
        raise ZeroDivisionError
    lock.release()
    assert not is_free()
    other.release()
    assert is_free()


def test_a_lock_outlives_its_mutex_handle_and_its_client(broker, is_free):
    with broker.connect() as client:
        mutex = client.mutex("x")
        lock = mutex.lock()
        mutex.close()
    del client, mutex
    assert not is_free()
    lock.consume()
    assert is_free()


def test_consume_fails_while_another_reference_exists_and_the_lock_stays_held(mutex, is_free):
    lock = mutex.lock()
    other = lock.share()
    for call in (lock.consume, other.consume, lock.transfer):
        with pytest.raises(tstage.FailedPrecondition, match="reference"):
            call()
    assert not is_free()
    lock.release()
    other.consume()
    assert is_free()


def test_a_consumed_lock_refuses_everything_and_disturbs_no_later_holder(mutex, is_free):
    with mutex.lock() as lock:
        lock.consume()
        later = mutex.lock(timeout=0)
        for call in (lock.consume, lock.share, lock.transfer, lock.__enter__):
            with pytest.raises(tstage.FailedPrecondition, match="already"):
                call()
    assert not is_free()
    later.consume()


def test_a_lock_outlives_its_thread_and_is_consumed_on_another(mutex, is_free):
    lock = in_thread(mutex.lock).result(PATIENCE)
    assert not is_free()
    in_thread(lock.consume).result(PATIENCE)
    assert is_free()


@pytest.mark.parametrize("waiting", [False, True])
def test_only_the_next_holder_after_a_death_is_told(client, peer, mutex, waiting):
    holder = peer(hold, mutex)
    assert holder.result() is False
    if not waiting:
        holder.kill()
    successor = peer(hold, mutex)
    if waiting:
        until_waiting(client, "x")
        holder.kill()
    assert successor.result() is True
    successor.step()
    assert not mutex.lock(timeout=PATIENCE).owner_died


def test_a_stopped_holder_keeps_the_lock_and_is_named(peer, mutex):
    holder = peer(hold, mutex)
    holder.result()
    with stopped(holder.pid), pytest.raises(tstage.Timeout, match=str(holder.pid)):
        mutex.lock(timeout=0.3)
    holder.step()
    assert not mutex.lock(timeout=PATIENCE).owner_died


def test_a_killed_waiter_changes_nothing(client, peer, mutex, is_free):
    with mutex.lock():
        first = peer(hold, mutex)
        until_waiting(client, "x")
        second = peer(hold, mutex)
        until_waiting(client, "x", 2)
        first.kill()
        assert not is_free()
    assert second.result() is False


def test_a_stopped_waiter_does_not_block_the_line(client, peer, mutex):
    lock = mutex.lock()
    waiter = peer(hold, mutex)
    until_waiting(client, "x")
    with stopped(waiter.pid):
        lock.consume()
        mutex.lock(timeout=PATIENCE).consume()
    assert waiter.result() is False


def test_a_token_carries_the_lock_to_another_process_and_outlives_its_sender(
    client, peer, mutex, is_free
):
    sender = peer(lambda: mutex.lock().transfer())
    token = sender.finish()
    until(lambda: sender.pid not in [each["pid"] for each in client.status()["clients"]])
    assert isinstance(token, bytes)
    assert status_of(client, "x")["in_transfer"] and not is_free()
    lock = client.adopt_lock(token)
    assert not lock.owner_died and not is_free()
    lock.consume()
    assert is_free()


def test_a_transfer_ends_the_senders_reference_and_a_token_works_once(client, mutex, is_free):
    with mutex.lock() as lock:
        token = lock.transfer()
        with pytest.raises(tstage.FailedPrecondition):
            lock.consume()
    adopted = client.adopt_lock(bytearray(token))
    with pytest.raises(tstage.FailedPrecondition):
        client.adopt_lock(token)
    newer = adopted.transfer()
    with pytest.raises(tstage.FailedPrecondition):
        client.adopt_lock(token)
    client.adopt_lock(newer).consume()
    assert is_free()


def test_a_token_that_nobody_adopts_expires_as_a_death(client, peer, mutex):
    lock = mutex.lock()
    waiter = peer(hold, mutex)
    until_waiting(client, "x")
    started = time.monotonic()
    token = lock.transfer(ttl=0.1)
    assert waiter.result() is True
    assert time.monotonic() - started >= 0.1
    with pytest.raises(tstage.FailedPrecondition, match="expired"):
        client.adopt_lock(token)


def test_the_death_of_an_adopter_frees_the_lock(client, peer, mutex):
    def adopt(token):
        with client.adopt_lock(token):
            yield

    adopter = peer(adopt, mutex.lock().transfer())
    adopter.result()
    adopter.kill()
    assert mutex.lock(timeout=PATIENCE).owner_died


@pytest.mark.parametrize("ttl", [None, float("inf"), -1])
def test_a_token_must_expire(mutex, ttl):
    lock = mutex.lock()
    with pytest.raises(tstage.InvalidArgument, match="ttl"):
        lock.transfer(ttl=ttl)
    lock.consume()


def test_what_is_not_a_token_of_this_container_adopts_nothing(broker, client, mutex):
    token = mutex.lock().transfer()
    for wrong in (b"", token[:-1], token + b"x", bytes(len(token)), token.hex(), None):
        with pytest.raises(tstage.InvalidArgument, match="token"):
            client.adopt_lock(wrong)
    with broker.connect(container="other") as other:
        unrelated = other.mutex("x").lock().transfer()
        with pytest.raises(tstage.InvalidArgument, match="container"):
            other.adopt_lock(token)
        other.adopt_lock(unrelated).consume()
    client.adopt_lock(token).consume()


def test_a_lock_on_a_destroyed_mutex_does_not_touch_its_successor(client, mutex, is_free):
    old = mutex.lock()
    mutex.destroy()
    with client.mutex("x").lock(timeout=0):
        old.release()
        assert not is_free()


@pytest.mark.parametrize("workers", ["processes", "threads"])
def test_eight_workers_add_to_one_counter_exactly(client, peer, mutex, workers):
    counter = numpy.asarray(client.variable("counter", (), "int64"))

    def add():
        for number in range(1000):
            with mutex.lock():
                seen = int(counter)
                if number % 50 == 0:
                    time.sleep(0)
                counter[...] = seen + 1

    for worker in [(peer if workers == "processes" else in_thread)(add) for _ in range(8)]:
        worker.result()
    assert counter == 8000


@pytest.mark.slow
def test_eight_processes_add_to_one_counter_exactly_while_holders_are_killed(client, peer, mutex):
    """Each addition is written twice: to the worker's tally, then to the total.

    A death between the two leaves them apart, which only a holder told of a death may repair.
    """
    tallies = numpy.asarray(client.variable("tallies", 8, "int64"))
    state = numpy.asarray(client.variable("state", 5, "int64"))
    total, inside, repairs, faults, stop = range(5)

    def add(worker):
        while not state[stop]:
            with mutex.lock() as lock:
                if lock.owner_died:
                    state[total] = tallies.sum()
                    state[repairs] += 1
                seen = state[total]
                state[faults] += seen != tallies.sum()
                state[inside] = worker
                tallies[worker] += 1
                time.sleep(0.0005)
                state[total] = seen + 1

    workers = [peer(add, worker) for worker in range(8)]
    generator = random.Random(0)
    deadline = time.monotonic() + PATIENCE
    while state[repairs] < 25 or not tallies.all():
        assert time.monotonic() < deadline
        progress = tallies.sum() + generator.randrange(1, 12)
        until(lambda goal=progress: tallies.sum() >= goal)
        victim = state[inside] if generator.random() < 0.8 else generator.randrange(8)
        workers[victim].kill()
        workers[victim] = peer(add, victim)
    progress = tallies.sum() + 2
    until(lambda: tallies.sum() >= progress)
    state[stop] = 1
    for worker in workers:
        worker.finish()
    assert (state[total], state[faults]) == (tallies.sum(), 0)
