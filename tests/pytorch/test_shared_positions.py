"""Each trainer of a shared loader has its own position: joins, schedules, restarts and resuming."""

import copy
import io
import itertools
import multiprocessing
import os
import random
import re
import signal
import time

import loader_kit as kit
import pytest
import sweep_storm
import torch
from sharing_kit import (
    Numbered,
    Samples,
    await_trainers,
    indices,
    results_of,
    row_of,
    shuffled,
    take,
)
from support.processes import stopped
from support.shell import tstage as command

import tstage
from tstage.torch import DataLoader, SharedLoader
from tstage.torch._sharing import plan, protocol
from tstage.torch._sharing.link import Link

FOR_EVER = float("inf")
WORKERS = pytest.mark.parametrize("workers", [0, 2])
pytestmark = pytest.mark.filterwarnings("ignore:.*Replacing it")


class Stream:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def whole(name="train", **options):
    return SharedLoader(name, whole=True, **options)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("source", [range, Stream])
def test_two_trainers_that_check_validation_first_both_train(serve, start_job, source):
    def trainer(pipe):
        train, validation = SharedLoader("train"), SharedLoader("validation")
        checked = list(itertools.islice(validation, 2))
        pipe.send(len(checked))
        pipe.send(list(train))

    serve(source(50), trainers=2, patience=FOR_EVER)
    serve(source(30), "validation", patience=FOR_EVER)
    jobs = []
    for _ in range(2):
        jobs.append(start_job(trainer))
        assert jobs[-1].receive() == 2
    assert results_of(*jobs) == [list(range(50))] * 2


def validating_every(pipe, steps):
    train, validation = SharedLoader("train"), SharedLoader("validation")
    seen, passes = [], []
    try:
        for step, batch in enumerate(train, 1):
            seen.append(batch)
            if step % steps == 0:
                passes.append(list(validation))
    except tstage.FailedPrecondition as error:
        pipe.send(str(error))
    else:
        pipe.send((seen, passes))


@pytest.mark.parametrize(("source", "rarely"), [(range, 20), (range, 100), (Stream, 20)])
def test_trainers_with_different_validation_schedules_both_finish(serve, start_job, source, rarely):
    length = 100 if source is range else 40
    serve(source(length), trainers=2, patience=FOR_EVER)
    serve(source(6), "validation", trainers=2, patience=FOR_EVER)
    jobs = {steps: start_job(validating_every, steps) for steps in (10, rarely)}
    for steps, job in jobs.items():
        assert job.receive() == (list(range(length)), [list(range(6))] * (length // steps))


def test_a_cycle_of_waits_between_streams_is_an_error_that_names_it(serve, start_job):
    def trainer(pipe, first, second):
        loaders = {name: iter(SharedLoader(name)) for name in (first, second)}
        next(loaders[first])
        with pytest.raises(tstage.FailedPrecondition) as raised:
            list(loaders[second])
            pipe.send("finished")  # because the other has left
        pipe.send(str(raised.value))

    for name in "ab":
        serve(Stream(100), name, trainers=2)
    jobs = {"b": start_job(trainer, "a", "b"), "a": start_job(trainer, "b", "a")}
    errors = [result for result in results_of(*jobs.values()) if result != "finished"]
    assert errors
    for name, other in ("ab", "ba"):
        pid, holder = jobs[name].process.pid, jobs[other].process.pid
        assert f"pid {pid} waits on '{name}' for pid {holder}" in errors[0]


def test_trainers_that_come_to_two_gates_in_opposite_order_pass_both(serve, start_job):
    def trainer(pipe, names):
        pipe.send([list(loader) for loader in [whole(name) for name in names]])

    for name in "ab":
        serve(range(9), name, trainers=2)
    jobs = [start_job(trainer, names) for names in ("ab", "ba")]
    assert results_of(*jobs) == [[list(range(9))] * 2] * 2


def test_a_waiting_trainers_unused_loaders_do_not_count_as_trainers(serve):
    serve(range(9), trainers=2)
    loaders = [SharedLoader("train", timeout=1) for _ in range(2)]
    with pytest.raises(tstage.Timeout, match="starts with trainers=2, and has 1"):
        list(loaders[0])


@WORKERS
def test_a_late_pass_is_whole_if_asked_and_else_short_with_a_warning(serve, observer, workers):
    serve(shuffled(Samples(60), num_workers=workers))
    first = iter(SharedLoader("train"))
    epoch = take(first, 14)
    with pytest.warns(UserWarning, match="'train' late, so this pass lacks the first 14 batches"):
        short = take(SharedLoader("train"))
    late = take(whole())
    epoch += take(first)
    assert sorted(indices(epoch)) == list(range(60))
    assert short == epoch[14:]
    assert late == epoch  # with the same draws, though the first 14 were made again
    row = row_of(observer)
    assert (row["made"], row["made_again"]) == (44, 14)


@pytest.mark.parametrize("source", [range, Stream])
@pytest.mark.filterwarnings("error")
def test_the_next_trainer_after_one_that_closed_gets_a_whole_epoch(serve, source):
    serve(source(10))
    for _ in range(20):
        with SharedLoader("train") as loader:
            batches = iter(loader)
            assert list(itertools.islice(batches, 4)) == [0, 1, 2, 3]
        assert list(SharedLoader("train")) == list(range(10))
    with pytest.raises(tstage.FailedPrecondition, match="has been closed"):
        next(batches)


def test_an_epoch_that_starts_anew_is_shuffled_anew(serve):
    serve(shuffled(Samples(100)))
    assert len({str(indices(take(SharedLoader("train"), 5))) for _ in range(3)}) == 3


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("generator", [None, 5])
def test_the_orders_are_those_of_the_loader_by_itself(serve, options, generator):
    def new_loader(kind):
        own = generator and torch.Generator().manual_seed(generator)
        return kind(range(100), 2, shuffle=True, generator=own, **options)

    torch.manual_seed(1)
    stock = new_loader(torch.utils.data.DataLoader)
    expected = [torch.cat(list(stock)).tolist() for _ in range(3)]
    serve(new_loader(DataLoader), seed=1)
    for loader in (SharedLoader("train"), whole()):
        assert [torch.cat(list(loader)).tolist() for _ in range(3)] == expected


@WORKERS
def test_trainers_in_step_have_each_batch_made_once_and_draws_never_repeat(
    serve, start_job, workers
):
    def trainer(pipe):
        loader = whole()
        pipe.send([take(loader) for _ in range(3)])

    dataset = Samples(120)
    server = serve(shuffled(dataset, num_workers=workers), trainers=3, epochs=3)
    first, *others = results_of(*[start_job(trainer) for _ in range(3)])
    assert others == [first, first]
    assert list(dataset.made) == [3] * 120
    draws = [tuple(sample) for epoch in first for batch in epoch for sample in batch[1]]
    assert len(set(draws)) == 360
    assert all(len(set(sample)) == 3 for sample in draws)
    assert server.wait() == 0


@pytest.mark.parametrize("patience", [FOR_EVER, 0.2])
def test_a_trainer_that_pauses_holds_another_back_until_patience_runs_out(
    serve, start_job, observer, patience
):
    serve(range(200), trainers=2, patience=patience)
    paused = iter(whole())
    runner = start_job(lambda pipe: pipe.send(list(whole())))
    if patience == FOR_EVER:
        kit.eventually(lambda: "held" in [t["state"] for t in row_of(observer)["trainers"]])
        await_trainers(observer, 0, 8)
        assert list(paused) == runner.receive() == list(range(200))
        assert row_of(observer)["made_again"] == 0
    else:
        assert runner.receive() == list(paused) == list(range(200))
        # The runner's last few may still have been there when the other made room for them.
        assert 0 <= 200 - 8 - 32 - row_of(observer)["made_again"] <= 4


def test_a_trainer_that_waits_for_another_loader_to_appear_holds_nobody_back(serve, start_job):
    def waiter(pipe):
        batches = iter(whole())
        pipe.send(next(batches))
        len(whole("validation"))

    serve(range(50), patience=FOR_EVER)
    assert start_job(waiter).receive() == 0
    assert list(whole(timeout=20)) == list(range(50))


def test_a_trainer_that_is_stopped_inside_the_shelf_is_waited_for(serve, start_job, observer):
    def busybody(pipe):
        link = Link("train", 20)
        pipe.send("looking")
        while True:
            link.shelf.keys()

    def is_stopped_inside():
        os.kill(job.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, job.process.pid, os.WSTOPPED)
        if any(entry.get("locked_by") for entry in kit.objects(observer, "tstage.share")):
            return True
        os.kill(job.process.pid, signal.SIGCONT)

    serve(range(3))
    batches = iter(whole(timeout=0.8))
    assert next(batches) == 0
    inbox = batches._cursor.link()._inbox
    kit.eventually(lambda: inbox.size() == 3)  # two batches and the end
    job = start_job(busybody)
    job.receive()
    kit.eventually(is_stopped_inside)
    began = time.monotonic()
    with pytest.raises(tstage.Timeout, match=str(job.process.pid)):
        next(batches)
    assert time.monotonic() - began >= 0.8  # The engine's own least is half a second.
    job.kill_group()
    assert list(batches) == [1, 2]


def test_a_batch_is_delivered_even_if_the_server_cannot_be_told(serve, monkeypatch):
    def fail(link, message):
        if type(message) is protocol.Took:
            raise tstage.ResourceExhausted("no room for a message")

    serve(range(9))
    batches = iter(whole())
    assert next(batches) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Link, "send", fail)
        assert next(batches) == 1
        with pytest.raises(tstage.ResourceExhausted):
            next(batches)
    assert list(batches) == list(range(2, 9))


def test_a_trainer_far_behind_holds_nobody_back(serve, start_job, observer):
    def leader(pipe):
        batches = iter(whole())
        pipe.send(list(itertools.islice(batches, 50)))
        pipe.recv()
        pipe.send(list(batches))

    serve(range(200), patience=FOR_EVER)
    job = start_job(leader)
    job.receive()
    late = iter(whole())
    assert next(late) == 0
    job.send()
    assert job.receive() == list(range(50, 200))


@pytest.mark.parametrize("fault", ["killed", "stopped"])
def test_a_worker_that_fails_is_replaced(serve, observer, fault):
    options = {"max_restarts": 2, "timeout": 1 if fault == "stopped" else 0}
    server = serve(shuffled(Samples(60), num_workers=2, **options))
    expected, batches = take(whole()), iter(whole())
    seen = take(batches, 3)
    server.descendants()[0].send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    assert seen + take(batches) == expected
    assert row_of(observer)["restarts"] >= 1


def test_each_epoch_has_its_restarts_though_the_server_has_been_further(serve, observer):
    server = serve(shuffled(Samples(40), num_workers=1, persistent_workers=True, max_restarts=1))
    with whole() as earlier:
        expected = [take(earlier) for _ in range(3)]
    later = whole()
    for epoch in expected[:2]:
        server.descendants()[0].kill()
        assert take(later) == epoch
    assert row_of(observer)["restarts"] == 2


def test_a_sample_that_kills_every_worker_is_named(serve):
    dataset = kit.Made(lambda index: os._exit(3) if index == 5 else index, 9)
    server = serve(DataLoader(dataset, num_workers=1, max_restarts=1))
    seen = []
    with pytest.raises(tstage.Unavailable, match=r"status 3 while loading indices \[5\]. The 1 re"):
        seen += (batch.item() for batch in SharedLoader("train"))
    assert seen == [0, 1, 2, 3, 4]
    assert server.wait() == 1


def test_a_workers_exception_comes_after_the_batches_before_it(serve):
    serve(DataLoader(kit.RandomMap(failing=(7,)), num_workers=2))
    batches = iter(whole())
    assert [next(batches)["index"].item() for _ in range(7)] == list(range(7))
    with pytest.raises(tstage.Unavailable, match=r"(?s)failed with KeyError.*no sample 7"):
        next(batches)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_server_that_is_started_again_gives_the_batches_of_an_undisturbed_run(serve, is_whole):
    def start(seed, trainers=1):
        return serve(shuffled(Samples(40), num_workers=2), seed=seed, trainers=trainers)

    server, undisturbed = start(seed=0), whole()
    expected = [take(undisturbed) for _ in range(3)]
    server.kill_group()

    server, loader = start(seed=0), SharedLoader("train", whole=is_whole, reconnect=30)
    batches = iter(loader)
    seen = [take(batches, 7)]
    for seed in (1, 2):  # in mid-epoch, and then between two
        server.kill_group()
        server = start(seed, trainers=3)
        seen[-1] += take(batches if seed == 1 else ())
    assert [*seen, take(loader), take(loader)] == expected


def test_the_order_after_a_very_long_epoch_is_the_same_on_another_server(serve, monkeypatch):
    def start():
        return serve(DataLoader(range(100), shuffle=True, generator=torch.Generator()))

    monkeypatch.setattr(plan, "_MOST_SAMPLES_AHEAD", 10)
    server, loader = start(), whole(reconnect=30)
    list(loader)
    other = copy.copy(loader)
    expected = torch.cat(list(other))
    server.kill_group()
    start()
    assert torch.cat(list(loader)).equal(expected)


def test_a_rank_that_comes_after_a_restart_gets_its_jobs_order(serve, start_job, monkeypatch):
    def rank(pipe, number):
        batches = iter(whole(shard=(number, 2), reconnect=30))
        pipe.send("asked")
        pipe.recv()
        pipe.send(indices(take(batches)))

    monkeypatch.setenv("MASTER_PORT", "1")
    server = serve(shuffled(Samples(40)))
    first, unlucky = (start_job(rank, number) for number in range(2))
    results_of(first, unlucky)
    kit.eventually(lambda: row_of(tstage.connect()).get("made"))
    unlucky.kill_group()  # as if the server had died just before it told this rank of its place
    server.kill_group()
    serve(shuffled(Samples(40)))
    second = start_job(rank, 1)
    second.receive()
    for job in (second, first):
        job.send()
    assert sorted(itertools.chain(*results_of(first, second))) == list(range(40))


def test_reconnect_outlasts_the_broker_too(no_broker, start_job):
    def start():
        return start_job(lambda _: tstage.torch.share(range(30), "train"))

    server, batches = start(), iter(whole(reconnect=30))
    assert next(batches) == 0
    with tstage.connect() as client:
        broker = kit.psutil.Process(client.status()["broker"]["pid"])
    broker.kill()
    server.kill_group()
    kit.eventually(lambda: kit.has_ended(broker))
    start()
    assert list(batches) == list(range(1, 30))


def test_reconnect_has_a_limit_and_can_be_tried_again(serve):
    server, batches, seen = serve(range(30)), iter(whole(reconnect=0.3)), []
    seen.append(next(batches))
    server.kill_group()
    with pytest.raises(tstage.Unavailable, match=r"(?s)has died.*not started again within 0.3 s"):
        seen += batches
    serve(range(30))
    len(whole())
    assert seen + list(batches) == list(range(30))


def test_a_stream_that_is_started_again_goes_on_at_the_same_step_and_warns(serve):
    server, batches = serve(Stream(30)), iter(SharedLoader("train", reconnect=30))
    assert next(batches) == 0
    server.kill_group()
    serve(Stream(30))
    with pytest.warns(UserWarning, match="may repeat or lack samples"):
        assert list(batches) == list(range(1, 30))


@pytest.mark.parametrize("options", [{"whole": True}, {"reconnect": 5, "shard": (0, 2)}])
def test_a_stream_refuses_what_it_cannot_keep_and_serves_on(serve, options):
    serve(Numbered(3))
    with pytest.raises(tstage.InvalidArgument, match="needs batches that can be made again"):
        list(SharedLoader("train", **options))
    assert list(SharedLoader("train")) == [0, 1, 2]


def test_a_subclass_that_changes_the_batches_is_read_as_it_is(serve):
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    serve(Doubling(range(3)))
    assert torch.cat(list(SharedLoader("train"))).tolist() == [0, 2, 4]


def test_a_state_resumes_at_every_step_on_another_server_and_loads_nothing_twice(serve, observer):
    server, loader = serve(shuffled(Samples(10))), whole()
    states, expected = [(0, loader.state_dict())], []
    for _ in range(3):
        for batch in loader:
            expected += take([batch])
            states.append((len(expected), through_a_file(loader.state_dict())))
        states.append((len(expected), through_a_file(loader.state_dict())))
    server.kill_group()

    dataset = Samples(10)
    serve(shuffled(dataset, num_workers=1))
    for count, state in states[1:]:
        made, resumed = sum(dataset.made), whole()
        resumed.load_state_dict(state)
        rest = take(resumed)
        assert len(rest) == (5 if state["finished"] else -count % 5)
        assert sum(dataset.made) - made == 2 * len(rest)
        assert (rest + take(resumed))[: 15 - count] == expected[count : count + len(rest) + 5]
        resumed.close()
        await_trainers(observer)  # Until then, the server keeps batches that the next could use.


class OwnShuffle(torch.utils.data.Sampler):
    def __len__(self):
        return 40

    def __iter__(self):
        return iter(random.Random().sample(range(40), 40))


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (lambda: shuffled(Samples(41)), r"len\(dataset\) was 40 and is 41"),
        (lambda: DataLoader(Samples(40), 4, sampler=OwnShuffle()), "batch_size was 2 and is 4"),
        (lambda: DataLoader(Samples(40), 2, sampler=OwnShuffle()), "gives other indices"),
    ],
)
def test_a_state_that_does_not_fit_the_server_is_an_error(serve, second, text):
    server, loader = serve(DataLoader(Samples(40), 2, sampler=OwnShuffle())), whole()
    take(loader, 5)
    server.kill_group()
    serve(second())
    resumed = whole()
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=text):
        take(resumed)
    assert len(take(whole())) > 0


@pytest.mark.parametrize("origin", [{}, {"torch": b"short"}])
def test_a_damaged_state_is_an_error_for_that_trainer_alone(serve, origin):
    serve(shuffled(Samples(8)))
    loader, resumed = whole(), whole()
    take(loader, 1)
    state = loader.state_dict()
    state["place"]["origin"] = origin
    resumed.load_state_dict(state)
    with pytest.raises(ValueError, match="generators cannot be restored"):
        take(resumed)
    assert len(take(loader)) == 4


def test_a_state_of_another_kind_or_shard_count_is_refused_at_once():
    with pytest.raises(ValueError, match="number of shards was 1 and is 2"):
        whole(shard=(0, 2)).load_state_dict(whole().state_dict())
    with pytest.raises(ValueError, match=r"not the state_dict\(\) of a tstage.torch.SharedLoader"):
        whole().load_state_dict({"position": 3})


def test_set_epoch_chooses_the_epoch_and_a_copy_is_another_trainer(serve):
    serve(shuffled(Samples(20)))
    loader = whole()
    epochs = [take(loader) for _ in range(4)]
    for number in (2, 2, 3, 0):
        loader.set_epoch(number)
        assert take(loader) == epochs[number]
    other = copy.copy(loader)
    assert other.state_dict() == loader.state_dict()
    assert take(other) == take(loader) == epochs[1]
    loader.set_epoch(10**9)
    with pytest.raises(ValueError, match="skips more than 1024 epochs"):
        take(loader)


@pytest.mark.parametrize("is_whole", [True, False])
def test_ranks_keep_equal_steps_through_a_join_a_restart_and_a_resume(
    serve, start_job, monkeypatch, is_whole
):
    step = multiprocessing.Barrier(3)

    def rank(pipe, number, state):
        loader = SharedLoader("train", shard=(number, 3), whole=is_whole, reconnect=30)
        if state:
            loader.load_state_dict(state)
        seen = []
        for batch in loader:
            step.wait()
            seen += take([batch])
            if len(seen) == 4 and not state:
                pipe.send(is_whole and loader.state_dict())
                pipe.recv()
        pipe.send([seen, take(loader)])

    server, earlier = serve(shuffled(Samples(64))), iter(SharedLoader("train"))
    take(earlier, 25)
    monkeypatch.setenv("MASTER_PORT", "1")
    ranks = [start_job(rank, number, None) for number in range(3)]
    state, *_ = results_of(*ranks)
    server.kill_group()
    serve(shuffled(Samples(64), num_workers=1), patience=0.2)
    for job in ranks:
        job.send()
    results = results_of(*ranks)
    for epoch in zip(*results, strict=True):
        assert [len(batches) for batches in epoch] == [10, 10, 10]
        assert len({index for batches in epoch for index in indices(batches)}) == 60
    if is_whole:
        resumed = results_of(*[start_job(rank, number, state) for number in range(3)])
        assert resumed == [[first[4:], second] for first, second in results]


@pytest.mark.parametrize("source", ["map", "stream"])
@pytest.mark.parametrize("copy", [True, False])
def test_a_batch_goes_from_the_worker_to_a_trainer_with_one_copy_at_most(serve, source, copy):
    """Neither the worker nor the server packs it, and with copy=False nobody copies it."""

    class Streamed(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    data = [torch.zeros(1 << 18)] * 2
    dataset = data if source == "map" else Streamed()
    allocated = multiprocessing.RawValue("q")
    build = tstage._packing.Pack.build

    def counting(pack, *arguments):
        allocated.value += pack.size * (pack.filled is None)
        return build(pack, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tstage._packing.Pack, "build", counting)
        serve(DataLoader(dataset, 2, num_workers=1), trainers=2)
    passes = [iter(SharedLoader("train", copy=copy)) for _ in range(2)]
    mine, theirs = map(next, passes)
    assert allocated.value < 1 << 16
    assert kit.in_region(mine)
    mine += 1
    assert theirs.max() == (0 if copy else 1)


def test_status_has_one_row_with_the_trainers_and_the_share_made_again(serve, observer):
    server = serve(DataLoader(range(100), num_workers=1), "données")
    first, second = iter(whole("données")), iter(SharedLoader("données", shard=(1, 2)))
    assert len(list(itertools.islice(first, 60))) == 60
    assert len(list(itertools.islice(second, 30))) == 30
    await_trainers(observer, 60, 30, name="données")
    with stopped(server.process.pid):
        (row,) = observer.status()["loaders"]
        page, metrics = command("status").stdout, command("metrics").stdout
    pid = os.getpid()
    assert row["trainers"] == [
        {"pid": pid, "epoch": 0, "step": 60, "shard": [0, 1], "state": "away"},
        {"pid": pid, "epoch": 0, "step": 30, "shard": [1, 2], "state": "reading"},
    ]
    assert (row["pid"], row["workers"], row["length"]) == (server.process.pid, 1, 100)
    assert row["made_again"] == 0
    assert re.search(rf" 0% +{pid} at 0:60 away, {pid} at 0:30$", page, re.M)
    assert page.count("donn") == 1
    assert "tstage." not in page.replace(observer.socket, "")
    assert re.search(r'^tstage_loader_trainers\{.*loader="données"\} 2$', metrics, re.M)

    del first, second
    assert len(list(whole("données"))) == 100
    (row,) = observer.status()["loaders"]
    assert row["made_again_share"] == pytest.approx(row["made_again"] / row["made"])
    assert row["made"] - row["made_again"] == 100
    assert f" {row['made_again_share']:.0%} " in command("status").stdout


def test_any_figures_that_a_client_writes_for_a_shared_loader_leave_the_status_sound(observer):
    chance = random.Random(0)
    for name in ("short", "00000001.odd"):
        cells = memoryview(observer.variable(f"tstage.figures.{name}", 40, "int64"))
        cells[0] = 2
    for _ in range(50):
        for cell in range(1, 40):
            cells[cell] = chance.choice([0, 1, 5, -1, 2**63 - 1, -(2**63)])
        (row,) = observer.status()["loaders"]
        assert len(row["trainers"]) <= 3
        assert 0 <= row["made_again_share"] <= 1
    assert "odd" in command("status").stdout


def test_a_storm_of_joins_breaks_stalls_and_kills(observer):
    totals = sweep_storm.run(events=40, seed=0)
    assert totals["training passes"] >= 4
    assert totals["killed servers"] and totals["killed jobs"] and totals["validation passes"]
    kit.assert_all_returned(observer)
