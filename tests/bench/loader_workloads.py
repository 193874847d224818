"""The workloads of the loader benchmark. Each gives a DataLoader's arguments."""

import io

import numpy as np
import torch
from PIL import Image

ENDLESS = 10**9


class Cycle(torch.utils.data.Dataset):
    """Samples that are already in memory, over and over."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        return self.samples[index % len(self.samples)]


class Ragged(Cycle):
    """Fresh tensors, since torch moves a tensor to shared memory only the first time it is sent."""

    def __getitem__(self, index):
        return [boxes.clone() for boxes in super().__getitem__(index)]


class Jpegs(Cycle):
    """Decodes, crops at random, resizes and flips."""

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(super().__getitem__(index)))
        left, top, side, flip = (int(torch.randint(n, ())) for n in (200, 75, 100, 2))
        box = (left, top, left + 200 + side, top + 200 + side)
        image = image.resize((224, 224), Image.Resampling.BILINEAR, box)
        if flip:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image).transpose(2, 0, 1).copy()), index % 1000


def images():
    samples = [(torch.randint(256, (3, 224, 224), dtype=torch.uint8), i) for i in range(1024)]
    return {"dataset": Cycle(samples), "batch_size": 256}


def tokens():
    fields = ("input_ids", "attention_mask", "labels")
    samples = [{field: torch.randint(50_000, (512,)) for field in fields} for _ in range(1024)]
    return {"dataset": Cycle(samples), "batch_size": 8}


def ragged():
    samples = [[torch.rand(n, 4) for n in torch.randint(1, 41, (64,))] for _ in range(64)]
    return {"dataset": Ragged(samples), "batch_size": None}


def jpeg():
    """Synthetic pictures of 500 x 375 pixels, with detail enough to take about 100 kB each."""
    files = []
    for _ in range(64):
        noise = Image.fromarray(torch.randint(256, (125, 166, 3), dtype=torch.uint8).numpy())
        file = io.BytesIO()
        noise.resize((500, 375), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return {"dataset": Jpegs(files), "batch_size": 32}
