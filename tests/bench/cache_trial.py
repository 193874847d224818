"""usage: cache_trial.py pil|uint8|validation|trainers FILES ROUNDS

One part of the cache benchmark. The contenders take turns in this process, each with workers of its
own, and each epoch reads every file once.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import photographs
import stocaching
import torch
from harness import interleave
from PIL import Image
from torchvision import transforms
from torchvision.datasets.folder import ImageFolder, default_loader
from torchvision.io import decode_image
from torchvision.transforms import v2

import tstage
from tstage.torch import DataLoader

FORK = multiprocessing.get_context("fork")
OPTIONS = {"batch_size": 32, "shuffle": True, "num_workers": 2, "multiprocessing_context": FORK}
SHORTEST_TURN_S = 0.5
TRAINERS = 4

TO_FLOATS = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
VALIDATE = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *TO_FLOATS])


@dataclass
class Recipe:
    load: Callable  # a path to what is cached
    augment: Callable | None
    to_array: Callable  # for the peers that hold arrays
    from_array: Callable


RECIPES = {
    "pil": Recipe(
        default_loader,
        transforms.Compose(
            [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *TO_FLOATS]
        ),
        np.array,
        Image.fromarray,
    ),
    "uint8": Recipe(
        lambda path: v2.functional.pil_to_tensor(default_loader(path)),
        v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]),
        lambda image: image.permute(1, 2, 0).numpy(),
        lambda array: torch.from_numpy(array).permute(2, 0, 1),
    ),
    "validation": Recipe(
        lambda path: VALIDATE(default_loader(path)), None, torch.Tensor.numpy, torch.from_numpy
    ),
}


def uncached(root, recipe):
    return ImageFolder(root, recipe.augment, loader=recipe.load)


def cached(root, recipe):
    if recipe.augment is None:
        return tstage.CachedDataset(uncached(root, recipe))
    return ImageFolder(root, recipe.augment, loader=tstage.cached(recipe.load))


def filled_peers(root, recipe, stack):
    """Datasets on other caches. All but the manager's hand out their own memory, and no copy."""
    paths = [path for path, _ in ImageFolder(root).samples]
    numbers = {path: number for number, path in enumerate(paths)}
    decoded = [recipe.load(path) for path in paths]
    first = torch.from_numpy(recipe.to_array(decoded[0]))

    shared = stocaching.SharedCache(4, len(paths), tuple(first.shape), first.dtype)
    managed = stack.enter_context(FORK.Manager()).dict()
    file = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")) + "/samples"
    mapped = np.memmap(file, first.numpy().dtype, "w+", shape=(len(paths), *first.shape))
    for number, array in enumerate(map(recipe.to_array, decoded)):
        managed[number] = mapped[number] = array
        shared.set_slot(number, torch.from_numpy(array))

    readers = {
        "list": decoded.__getitem__,
        "stocaching": lambda number: recipe.from_array(shared.get_slot(number).numpy()),
        "manager": lambda number: recipe.from_array(managed[number]),
        "memmap": lambda number: recipe.from_array(np.asarray(mapped[number])),
    }
    return {
        name: ImageFolder(root, recipe.augment, loader=lambda path, read=read: read(numbers[path]))
        for name, read in readers.items()
    }


def speed(loader, shortest=0.0):
    """Over whole epochs. The trainer reads a word of every page."""
    samples, started = 0, time.perf_counter()
    while not samples or time.perf_counter() - started < shortest:
        for images, _ in loader:
            images.view(-1)[:: 4096 // images.itemsize].sum()
            samples += len(images)
    return {"samples_per_s": samples / (time.perf_counter() - started)}


@contextlib.contextmanager
def new_broker():
    with tstage.Broker() as broker:
        os.environ["TSTAGE_SOCKET"] = broker.socket
        yield


def first_epochs(root, recipe, rounds):
    """Each on a broker of its own, and with the start of its workers."""

    def first_epoch(make_dataset):
        with new_broker():
            return speed(DataLoader(make_dataset(root, recipe), **OPTIONS))

    def refill():
        """The broker has its pages already, which leaves the cost of storing the samples."""
        with new_broker():
            dataset = cached(root, recipe)
            cache = dataset.loader if recipe.augment else dataset
            speed(DataLoader(dataset, **OPTIONS))
            cache.cache_clear()
            return speed(DataLoader(dataset, **OPTIONS))

    contenders = {
        "first_cached": lambda: first_epoch(cached),
        "first_refilled": refill,
        "first_uncached": lambda: first_epoch(uncached),
    }
    return interleave(contenders, rounds)


def later_epochs(root, recipe, rounds):
    with new_broker(), contextlib.ExitStack() as stack:
        options = OPTIONS | {"persistent_workers": True}
        ours = cached(root, recipe)
        loaders = {
            "torch": torch.utils.data.DataLoader(uncached(root, recipe), **options),
            "cached": DataLoader(ours, **options),
            "cached_under_torch": torch.utils.data.DataLoader(ours, **options),
        }
        if recipe is RECIPES["uint8"]:
            quicker = ImageFolder(root, recipe.augment, loader=decode_image)
            loaders["torch_decode_image"] = torch.utils.data.DataLoader(quicker, **options)
        for name, dataset in filled_peers(root, recipe, stack).items():
            loaders[name] = DataLoader(dataset, **options)
        for loader in loaders.values():
            speed(loader)
        turns = {
            name: lambda loader=loader: speed(loader, SHORTEST_TURN_S)
            for name, loader in loaders.items()
        }
        return interleave(turns, rounds)


def four_trainers(root, same_order):
    """They share only a name, and find no broker. They are forked to spare four imports."""
    decodes, barrier = FORK.Value("q"), FORK.Barrier(TRAINERS + 1, timeout=120)

    def decode(path):
        with decodes.get_lock():
            decodes.value += 1
        return default_loader(path)

    def train(seed):
        torch.manual_seed(seed)
        load = tstage.cached(decode, "photographs")
        dataset = ImageFolder(root, v2.Compose([v2.RandomCrop(32), v2.PILToTensor()]), loader=load)
        loader = DataLoader(dataset, **OPTIONS)
        speed(loader), speed(loader)
        barrier.wait()
        barrier.wait()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TSTAGE_SOCKET"] = f"{folder}/socket"
        seeds = [0] * TRAINERS if same_order else range(TRAINERS)
        trainers = [FORK.Process(target=train, args=(seed,)) for seed in seeds]
        for trainer in trainers:
            trainer.start()
        barrier.wait()
        with tstage.connect() as client:
            mapped = client.status()["broker"]["bytes_mapped"]
        barrier.wait()
        for trainer in trainers:
            trainer.join()
    files = len(ImageFolder(root))
    pixels = files * photographs.WIDTH * photographs.HEIGHT * 3
    return {"decodes_per_file": decodes.value / files, "copies_in_memory": mapped / pixels}


def main():
    what, root, rounds = sys.argv[1], photographs.folder(int(sys.argv[2])), int(sys.argv[3])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.collect()
    gc.freeze()
    if what == "trainers":
        rows = {"shuffled": four_trainers(root, False), "in_one_order": four_trainers(root, True)}
    else:
        first = first_epochs(root, RECIPES[what], rounds)
        rows = later_epochs(root, RECIPES[what], rounds) | first
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
