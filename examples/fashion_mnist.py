"""Reads Fashion-MNIST from its four IDX files."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
CREDIT = "Fashion-MNIST: Han Xiao, Kashif Rasul and Roland Vollgraf, Zalando Research (MIT licence)"


class BadData(Exception):
    """A file is missing, damaged or not what its name says."""


class Split(NamedTuple):
    images: np.ndarray  # uint8 [n, 28, 28]
    labels: np.ndarray  # uint8 [n]


def read(folder: Path, split: str) -> Split:
    """Reads the split named "train" or "t10k"."""
    images = _read_idx(folder.expanduser() / f"{split}-images-idx3-ubyte", rank=3)
    labels = _read_idx(folder.expanduser() / f"{split}-labels-idx1-ubyte", rank=1)
    if images.shape != (len(labels), 28, 28) or len(labels) == 0 or labels.max() > 9:
        raise BadData(
            f"the {split} files in {folder} are not Fashion-MNIST, which has one label from 0 to 9 "
            f"for each 28 x 28 image: they hold {images.shape} pixels, and {len(labels)} labels up "
            f"to {labels.max(initial=0)}"
        )
    return Split(images, labels)


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        if not path.is_file():
            path = path.with_suffix(".gz")
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):  # not by name: browsers unpack files and keep the .gz
            data = gzip.decompress(data)
    except FileNotFoundError:
        raise BadData(
            f"there is no {path.stem} or {path.name} in {path.parent}; "
            "install dataset-fashion-mnist, or name the files' folder with --data"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadData(f"{path} is cut short or damaged: {error}") from None
    except OSError as error:
        raise BadData(f"cannot read {path}: {error.strerror}") from None

    header = 4 + 4 * rank
    if not bytes([0, 0, 8, rank]).startswith(data[:4]):
        raise BadData(f"{path} is not an IDX file of bytes with rank {rank}")
    shape = [int.from_bytes(data[at : at + 4], "big") for at in range(4, header, 4)]
    size = header + math.prod(shape)
    if len(data) != size:
        fault = "cut short" if len(data) < size else "too long"
        raise BadData(f"{path} is {fault}: it has {len(data)} bytes and should have {size}")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
