"""Decodes a folder of pictures once, under torchvision, Hugging Face and MONAI.

    python cache.py FOLDER

FOLDER has a subfolder of pictures for each class, such as /usr/share/backgrounds/mate in Debian's
mate-backgrounds. The program times three epochs under each library that is installed. It needs
torch and Pillow, and no broker.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image

import tstage
from tstage.torch import DataLoader

SIZE, CROP = 256, 224
SUFFIXES = {".jpg", ".jpeg", ".png"}


def with_torchvision(files: list[Path]) -> tuple[Any, Any]:
    """ImageFolder decodes in `loader` and augments in `transform`, so the cache goes between."""
    from torchvision import datasets, transforms

    augment = transforms.Compose([transforms.RandomResizedCrop(CROP), transforms.ToTensor()])
    load = tstage.cached(datasets.folder.default_loader)
    return datasets.ImageFolder(files[0].parents[1], augment, loader=load, allow_empty=True), load


def crop_at_random(row: dict[str, Any]) -> torch.Tensor:
    image: Image.Image = row["image"]
    left, top = (int(torch.randint(side // 2 + 1, ())) for side in image.size)
    crop = image.crop((left, top, left + CROP, top + CROP)).convert("RGB")
    return torch.from_numpy(numpy.array(crop))


def with_datasets(files: list[Path]) -> tuple[Any, Any]:
    """Reading a row decodes its image. The random part moves from set_transform() to ours."""
    import datasets

    rows = datasets.Dataset.from_dict({"image": [str(file) for file in files]})
    data = tstage.CachedDataset(
        rows.cast_column("image", datasets.Image()), transform=crop_at_random
    )
    return data, data


def read_rgb(path: Path) -> numpy.ndarray:
    return numpy.array(Image.open(path).convert("RGB")).transpose(2, 0, 1)


def with_monai(files: list[Path]) -> tuple[Any, Any]:
    """CacheDataset reads the results of its fixed transforms from `runtime_cache`, by index."""
    from monai import data, transforms

    fixed = [transforms.Lambda(read_rgb), transforms.Resize((SIZE, SIZE))]
    random = [transforms.RandSpatialCrop(CROP), transforms.ToTensor(track_meta=False)]
    cache = tstage.CachedDataset(data.Dataset(files, transforms.Compose(fixed)))
    everything = transforms.Compose(fixed + random)
    return data.CacheDataset(files, everything, runtime_cache=cache, copy_cache=False), cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    files = sorted(file for file in folder.glob("*/*") if file.suffix.lower() in SUFFIXES)
    if not files:
        sys.exit(f"error: there are no JPEG or PNG files in the subfolders of {folder}")

    libraries = {"torchvision": with_torchvision, "datasets": with_datasets, "monai": with_monai}
    for library, build in libraries.items():
        if not importlib.util.find_spec(library):
            print(f"{library}: not installed")
            continue
        dataset, cache = build(files)
        loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2)
        for epoch in range(1, 4):
            started = time.perf_counter()
            for _ in loader:
                pass
            rate = len(dataset) / (time.perf_counter() - started)
            print(f"{library}, epoch {epoch}: {rate:.0f} pictures a second, {cache.cache_info()}")


if __name__ == "__main__":
    main()
