"""usage: sweep_trial.py in_step|apart float32|uint8 tstage|torch PHOTOGRAPHS

One round of the sweep benchmark: four trainers, on shared loaders or on loaders of their own. CPU
time is that of all its processes, the broker included, from before the first starts.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import sys

import numpy as np
import photographs
import psutil
import torch
from PIL import Image

import tstage
import tstage.torch

FORK = multiprocessing.get_context("fork")
BATCH, SIDE = 16, 224
WORKER = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
VALIDATIONS_AN_EPOCH = (1, 2, 3, 4)  # of each trainer
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def decode(path):
    with Image.open(path) as image:
        return image.convert("RGB")


class Photographs(torch.utils.data.Dataset):
    """ImageNet's usual recipe: a random crop and flip to train on, and the centre to validate."""

    def __init__(self, files, load, dtype, training):
        self.files, self.load, self.dtype, self.training = files, load, dtype, training

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = self.load(self.files[index])
        area, across, down, flip = torch.rand(4).tolist() if self.training else (0.75, 0.5, 0.5, 1)
        width, height = (int(side * (0.08 + 0.92 * area) ** 0.5) for side in image.size)
        left, top = int(across * (image.width - width)), int(down * (image.height - height))
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        if flip < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image).transpose(2, 0, 1).copy())
        if self.dtype == "float32":
            pixels = pixels.float().div_(255).sub_(MEAN).div_(DEVIATION)
        return pixels, index


def cpu_seconds():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def consume(batch):
    """Reads an element of every page."""
    batch[0].view(-1)[:: 4096 // batch[0].itemsize].sum()


def main():
    schedule, dtype, kind, count = *sys.argv[1:4], int(sys.argv[4])
    apart, shared = schedule == "apart", kind == "tstage"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    files, steps = photographs.files(count + count // 12), count // BATCH
    may_start = [FORK.Event() for _ in range(len(VALIDATIONS_AN_EPOCH) + 1)]
    finished, delivered = FORK.Barrier(len(may_start), timeout=600), FORK.Value("i")

    def new_loaders(new):
        load = tstage.cached(decode) if shared and apart else decode
        validation = Photographs(files[count:], decode, dtype, training=False)
        if shared and apart:
            validation = tstage.CachedDataset(validation)
        training = Photographs(files[:count], load, dtype, training=True)
        return new(training, BATCH, shuffle=True, **WORKER), new(validation, BATCH, **WORKER)

    def train(number):
        if shared:
            loaders = [tstage.torch.SharedLoader(name, whole=True) for name in names]
        else:
            loaders = new_loaders(torch.utils.data.DataLoader)
        if apart and number:
            may_start[number].wait()
        batches = 0
        for _ in range(2 if apart else 1):
            for step, batch in enumerate(loaders[0], 1):
                consume(batch)
                batches += 1
                if step == steps // 3:
                    may_start[number + 1].set()
                if apart and step % (steps // VALIDATIONS_AN_EPOCH[number]) == 0:
                    batches += len([consume(batch) for batch in loaders[1]])
        with delivered.get_lock():
            delivered.value += batches
        finished.wait()
        finished.wait()

    def start(function, *arguments, **options):
        process = FORK.Process(target=function, args=arguments, kwargs=options)
        process.start()
        stack.callback(process.join)
        return process

    names, figures = ["train", "validation"] if apart else ["train"], {}
    gc.collect()
    gc.freeze()
    with contextlib.ExitStack() as stack:
        cpu = cpu_seconds()
        if shared:
            os.environ["TSTAGE_SOCKET"] = stack.enter_context(tstage.Broker()).socket
            gate = {"trainers": 1 if apart else len(VALIDATIONS_AN_EPOCH)}
            for loader, name in zip(new_loaders(tstage.torch.DataLoader), names, strict=False):
                stack.callback(start(tstage.torch.share, loader, name, **gate).terminate)
        for number in range(len(VALIDATIONS_AN_EPOCH)):
            start(train, number)
        finished.wait()
        figures["cpu_ms"] = 1000 * (cpu_seconds() - cpu) / delivered.value
        made = delivered.value
        if shared:
            made = sum(row["made"] for row in tstage.connect().status()["loaders"])
        figures["made_percent"] = 100 * made / delivered.value
        finished.wait()
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
