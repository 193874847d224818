"""Differential tests: the same program under torch's loader and under ours."""

import inspect
import itertools
import multiprocessing
import pickle
import random
import re
import traceback
import warnings

import loader_kit as kit
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import default_collate

from tstage.torch import DataLoader, StatefulDataLoader

pytestmark = [
    pytest.mark.usefixtures("observer"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def record_run(make_loader, dataset, options, steps):
    """Everything that a trainer can see. An epoch is left after its number of `steps`."""
    torch.manual_seed(7)
    random.seed(7)
    np.random.seed(7)
    options = dict(options)
    if options.pop("own_generator", False):
        options["generator"] = torch.Generator().manual_seed(3)
    loader = make_loader(dataset, **options)
    seen = []
    for limit in steps:
        batches = iter(loader)
        for _ in itertools.islice(itertools.count(), limit):
            try:
                seen.append(next(batches))
            except StopIteration:
                seen.append("end")
                break
            except KeyError as error:
                lines = str(error).splitlines()
                seen.append([lines[0], lines[-1], "in __getitem__" in str(error)])
                # Torch's iterator takes 5 s a worker to shut down from within a reference cycle.
                traceback.clear_frames(error.__traceback__)
            seen.append(torch.rand(1))
    generator = options.get("generator", torch.default_generator)
    return [seen, torch.get_rng_state(), generator.get_state(), random.random(), np.random.rand()]


def assert_same_run(dataset, options, steps=(None, None), make_loader=DataLoader):
    ours = record_run(make_loader, dataset, options, steps)
    if "multiprocessing_context" in options:
        # Torch's run is the same by every start method, and this one imports nothing anew.
        options = options | {"multiprocessing_context": "fork"}
    kit.assert_same(ours, record_run(TorchLoader, dataset, options, steps))
    assert len(ours[0]) > 1


def random_case(seed):
    choose = random.Random(seed).choice
    dataset = choose(
        [kit.RandomMap(), kit.RandomMap(failing=(2, 13)), kit.BulkMap(), kit.RandomStream()]
    )
    options = {
        "num_workers": seed % 4,
        "batch_size": choose([None, 1, 4, 4, 5]),
        "own_generator": choose([False, True]),
    }
    if not isinstance(dataset, kit.RandomStream):
        options["shuffle"] = choose([False, True])
    if options["batch_size"]:
        options["drop_last"] = choose([False, True])
        options["collate_fn"] = choose([None, kit.boxing_collate, kit.same])
    if options["num_workers"]:
        options["multiprocessing_context"] = "fork"
        options["persistent_workers"] = choose([False, True])
        options["prefetch_factor"] = choose([None, 1, 3])
        options["worker_init_fn"] = choose([None, kit.reseed_python])
    return dataset, options, [choose([None, 2]), None]


@pytest.mark.parametrize("seed", range(32))
def test_a_seeded_run_is_the_same_as_with_torch(seed):
    assert_same_run(*random_case(seed))


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_seeded_run_is_the_same_with_shared_collate(seed):
    assert_same_run(*random_case(seed), make_loader=kit.stock_with_shared_collate)


@pytest.mark.parametrize(
    ("method", "dataset", "persistent", "make_loader"),
    [
        ("spawn", kit.RandomMap(failing=(5,)), True, DataLoader),
        ("forkserver", kit.RandomMap(), False, DataLoader),
        ("forkserver", kit.RandomStream(), True, DataLoader),
        ("forkserver", kit.RandomMap(), True, kit.stock_with_shared_collate),
    ],
)
def test_every_start_method_gives_the_same_run(method, dataset, persistent, make_loader):
    options = {
        "num_workers": 1 if method == "spawn" else 2,  # each takes seconds to import torch
        "batch_size": 4,
        "collate_fn": kit.boxing_collate,
        "multiprocessing_context": method,
        "persistent_workers": persistent,
    }
    assert_same_run(dataset, options, (2, None), make_loader)


def test_a_batch_sampler_may_yield_tensors_and_long_lists():
    batches = [torch.tensor([3, 1]), list(range(40_000)), np.array([2])]
    options = {"batch_sampler": batches, "num_workers": 1}
    assert_same_run(kit.Made(int), options, steps=[None])


def test_a_datapipe_is_shuffled_and_sharded_as_by_torch():
    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
    assert_same_run(pipe, {"num_workers": 2, "batch_size": 3, "shuffle": True})


@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
def test_the_signature_is_torchs_and_max_restarts(loader_class):
    assert issubclass(loader_class, TorchLoader)
    *ours, added = inspect.signature(loader_class.__init__).parameters.values()
    assert ours == list(inspect.signature(TorchLoader.__init__).parameters.values())
    assert (added.name, added.kind, added.default) == ("max_restarts", added.KEYWORD_ONLY, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": None, "drop_last": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "clone", "num_workers": 1},
    ],
    ids=str,
)
def test_bad_arguments_get_torchs_error(options):
    with pytest.raises(ValueError) as theirs:
        TorchLoader([1], **options)
    with pytest.raises(ValueError, match=re.escape(str(theirs.value))):
        DataLoader([1], **options)


def test_attributes_are_read_when_iteration_starts(observer):
    loader = DataLoader(kit.Made(lambda _: random.random(), 2), batch_size=2)
    assert len(observer.status()["clients"]) == 1
    loader.num_workers, loader.prefetch_factor = 1, 2
    loader.collate_fn = tuple
    loader.worker_init_fn = lambda _: random.seed(1)
    expected = random.Random(1)
    assert list(loader) == [(expected.random(), expected.random())]
    assert len(observer.status()["clients"]) > 1


def test_pin_memory_warns_or_pins_as_torch_does():
    def run(loader_class):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            (batch,) = loader_class([torch.ones(2)], num_workers=1, pin_memory=True)
        return batch, batch.is_pinned(), [str(w.message) for w in caught if "pin" in str(w.message)]

    kit.assert_same(run(DataLoader), run(TorchLoader))


@pytest.mark.parametrize("size", [3, 100_000])
def test_default_collate_stacks_awkward_samples_as_torch_does(size):
    def sample(index):
        values = torch.arange(2 * size, dtype=torch.float32) + index
        return {
            "strided": values[::2],
            "mixed dtypes": values if index == 0 else values.int(),
            "channels_last": values.view(1, 2, 1, size).contiguous(
                memory_format=torch.channels_last
            ),
            "subclass": values.as_subclass(kit.Tagged),
            "array": values.numpy(),
            "bfloat16": values.bfloat16(),
            "0-d": values[0],
            "empty": values[:0],
        }

    assert_same_run(kit.Made(sample, 2), {"num_workers": 1, "batch_size": 2}, steps=[None])


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize(
    "make",
    [
        lambda size, index: torch.zeros(size + index),
        lambda size, index: torch.zeros(size, requires_grad=index == 1),
        lambda size, index: torch.zeros(size).to_sparse(),
        lambda size, index: torch.zeros(size) if index == 0 else None,
    ],
    ids=["shapes", "requires_grad", "sparse", "none"],
)
def test_samples_that_cannot_be_stacked_get_torchs_type_of_error(make, size):
    def error_of(loader_class):
        dataset = kit.Made(lambda index: make(size, index), 2)
        with pytest.raises(Exception, match=r"Caught .* in DataLoader worker") as caught:
            list(loader_class(dataset, batch_size=2, num_workers=1, collate_fn=default_collate))
        traceback.clear_frames(caught.tb)
        return caught.type

    if make(1, 1) is None:
        assert error_of(DataLoader) is TypeError  # Torch trips over None.numel() first.
    else:
        assert error_of(DataLoader) is error_of(TorchLoader)


def outcome_of(loader):
    """The batches, then the first and last line of the error that ends them, if one does."""
    seen, batches = [], None
    try:
        batches = iter(loader)
        seen += batches
    except Exception as error:
        lines = str(error).strip().splitlines()
        seen.append((type(error).__name__, lines[0], lines[-1]))
        traceback.clear_frames(error.__traceback__)
    if batches is not None:
        batches._shutdown_workers()
    return seen


def fail(*_):
    raise OSError("on purpose")


class Sized(torch.utils.data.IterableDataset):
    """Each worker gives as many numbers as its entry of `sizes`."""

    def __init__(self, *sizes):
        self.sizes = sizes

    def __len__(self):
        return self.sizes[0]

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(self.sizes[worker.id if worker else 0]))


class FailsToStart(torch.utils.data.IterableDataset):
    __iter__ = fail


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


class EagerSampler:
    """Draws in __iter__, which torch calls twice before its workers' first batch."""

    def __iter__(self):
        return iter(torch.randperm(9).split(4))


def raising(error):
    def make(index):
        if index == 1:
            raise error
        return index

    return kit.Made(make, 3)


def worker_facts(_):
    worker = torch.utils.data.get_worker_info()
    names = multiprocessing.current_process().daemon, psutil.Process().name()
    seeds = worker.seed, torch.initial_seed(), worker.dataset.marked_by
    return worker.id, worker.num_workers, torch.get_num_threads(), *names, *seeds


def mark_dataset(number):
    torch.utils.data.get_worker_info().dataset.marked_by = number


CASES = {
    "no samples": lambda: ([], {}),
    "fewer batches than workers": lambda: (["only"], {"num_workers": 3}),
    "a worker with no share": lambda: (Sized(0, 4, 20), {"num_workers": 3, "batch_size": 7}),
    "short batches dropped": lambda: (Sized(4, 20), {"batch_size": 7, "drop_last": True}),
    "chained streams": lambda: (Sized(3, 1) + Sized(2, 2), {}),
    "a chain of the wrong kind": lambda: (Sized(3, 1) + kit.Made(int), {}),
    "an error in __iter__": lambda: (FailsToStart(), {}),
    "an error in worker_init_fn": lambda: (range(4), {"worker_init_fn": fail}),
    "an error in collate_fn": lambda: (range(4), {"collate_fn": fail}),
    "an error in the sampler": lambda: (
        range(9),
        {"sampler": map({0: 0, 1: 1}.__getitem__, range(3))},
    ),
    "a plain Exception": lambda: (raising(Exception("plain")), {}),
    "an error with two arguments": lambda: (raising(NeedsTwo(1, 2)), {}),
    "StopIteration from a sample": lambda: (raising(StopIteration()), {"batch_size": None}),
    "a sampler of whole batches": lambda: (
        torch.arange(9),
        {"sampler": EagerSampler(), "batch_size": None},
    ),
    "uneven tuples of indices": lambda: (range(9), {"batch_sampler": [(0, 1), (2, 3, 4), (5,)]}),
    "keys that are no numbers": lambda: ({"a": 1.5, "b": 2.5}, {"sampler": "abba"}),
    "NumPy scalars and strings": lambda: (
        [(np.float16(1), np.int8(2), "s")] * 3,
        {"batch_size": 2},
    ),
    "a subset of a concatenation": lambda: (
        torch.utils.data.Subset(kit.BulkMap(3) + kit.RandomMap(3), [5, 0, 2]),
        {"batch_size": 2},
    ),
    "a map-style DataPipe": lambda: (
        torch.utils.data.datapipes.map.SequenceWrapper(range(6)),
        {"shuffle": True},
    ),
    "what a worker knows": lambda: (
        kit.Made(worker_facts, 2),
        {"worker_init_fn": mark_dataset, "batch_size": None},
    ),
    "a packed sequence": lambda: (
        [torch.ones(3), torch.ones(2)],
        {"batch_size": 2, "collate_fn": torch.nn.utils.rnn.pack_sequence},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_unusual_loader_gives_torchs_batches_and_errors(case):
    def run(loader_class):
        torch.manual_seed(7)
        dataset, options = CASES[case]()
        return outcome_of(loader_class(dataset, **{"num_workers": 2} | options)), torch.rand(1)

    kit.assert_same(run(DataLoader), run(TorchLoader))


@pytest.mark.filterwarnings("ignore:Exception ignored .*_MultiProcessingDataLoaderIter.__del__")
@pytest.mark.parametrize("options", [{"num_workers": 1, "prefetch_factor": 0}, {"timeout": 1}])
@pytest.mark.parametrize("loader_class", [TorchLoader, DataLoader, StatefulDataLoader])
def test_what_torch_refuses_only_when_iteration_starts_is_refused(loader_class, options):
    with pytest.raises(AssertionError):
        iter(loader_class([1], **options))


def test_a_stream_that_outruns_its_length_warns_as_with_torch():
    def run(loader_class):
        loader = loader_class(Sized(2, 2), num_workers=2, persistent_workers=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            counts = [sum(1 for _ in loader), len(loader), sum(1 for _ in loader)]
        pattern = r"reported to be \d+.* but \d+ samples have been fetched\. For multiprocessing"
        return counts, re.findall(pattern, "\n".join(str(each.message) for each in caught))

    assert run(DataLoader) == run(TorchLoader)
    assert len(run(DataLoader)[1]) == 2


def test_persistent_workers_keep_their_dataset_and_their_iterator():
    dataset = kit.Made(lambda _: (seen.append(0), len(seen))[1], 2)
    seen = []
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    assert [list(loader), list(loader)] == [[1, 2], [3, 4]]
    assert iter(loader) is iter(loader)


def test_an_iterator_has_a_length_stays_ended_and_lets_its_workers_exit_cleanly():
    batches = iter(DataLoader(range(5), batch_size=2, num_workers=2))
    assert (len(batches), len(list(batches)), list(batches)) == (3, 3, [])
    assert [worker.exitcode for worker in batches._workers] == [0, 0]
    with pytest.raises(NotImplementedError):
        pickle.dumps(batches)


def test_the_profiler_sees_each_step_under_torchs_name():
    def steps(loader_class):
        batches = iter(loader_class(range(2), num_workers=1))
        with torch.autograd.profiler.profile() as profile:
            list(batches)
        return [event.name for event in profile.function_events if "DataLoader" in event.name]

    assert steps(DataLoader) == steps(TorchLoader) != []


def test_collate_fn_reads_as_the_function_and_may_be_wrapped():
    loader = DataLoader(range(4), batch_size=2, num_workers=1, collate_fn=sum)
    inner = loader.collate_fn
    assert (inner, inner.__name__, inner([1, 2])) == (sum, "sum", 3)
    stock = TorchLoader(range(4), 2, num_workers=1, collate_fn=lambda batch: -inner(batch))
    loader.collate_fn = stock.collate_fn
    assert list(loader) == list(stock) == [-1, -5]
