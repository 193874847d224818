"""Differential tests of the unusual: odd datasets and samplers, errors, and the iterator itself."""

import multiprocessing
import pickle
import re
import traceback
import warnings

import loader_kit as kit
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader as TorchLoader

from tstage.torch import DataLoader, StatefulDataLoader

pytestmark = [
    pytest.mark.usefixtures("observer"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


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
