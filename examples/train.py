"""Trains a linear classifier on Fashion-MNIST, with batches that are written once and never copied.

loader 0 --+                                   +-- trainer 0 --+
           +--> ordered map --> relay --> feed +               +--> temporary variable
loader 1 --+                                   +-- trainer 1 --+    (under a mutex)

It needs a broker. For a private one: tstage run -- python train.py
"""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the processes already fill the cores

import fashion_mnist
import numpy as np
from processes import run_together
from tqdm import tqdm

import tstage

LOADERS = 2
TRAINERS = 2
BATCH = 200
PIXELS = 28 * 28
CLASSES = 10
DTYPES = ["float32", "uint8"]  # a batch is a tuple of images and labels
IMAGES, LABELS = 0, 1


def normalize(images: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    out = np.multiply(images.reshape(-1, PIXELS), np.float32(1 / 255), out=out)
    out -= 0.286  # the mean pixel
    return out


def predict(weights: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Class probabilities. The last row of the weights is the bias."""
    scores = images @ weights[:-1] + weights[-1]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def load(staged: tstage.Map, data: fashion_mnist.Split, steps: range) -> None:
    """Writes batches straight into shared memory and stages them by step number."""
    for step in steps:
        rows = np.random.default_rng(step).integers(len(data.labels), size=BATCH)
        images = staged.client.empty((BATCH, PIXELS), "float32")
        normalize(data.images[rows], out=np.asarray(images))
        staged.put(step, [images], indices=[IMAGES])  # moves the tensor; waits at memory_limit
        staged.put(step, [data.labels[rows]], indices=[LABELS])  # copies an ordinary array


def relay(staged: tstage.Map, feed: tstage.Feed, steps: int) -> None:
    """Moves each batch, once it is complete and its turn has come, from the map to the feed."""
    feed.wait_for_readers(TRAINERS)
    for step in tqdm(range(steps), desc="training", unit="batch"):
        feed.put(staged.get(step))
    feed.finish()


def train(feed: tstage.Feed, rank: int, steps: int) -> None:
    """Learns from its shard of the feed, then adds its share to the merged weights."""
    client = feed.client
    weights = np.zeros((PIXELS + 1, CLASSES), np.float32)
    batches = client.iterator(DTYPES)
    batches.make(feed, shard=(rank, TRAINERS))
    for step, batch in enumerate(batches):
        images, labels = np.asarray(batch[IMAGES]), np.asarray(batch[LABELS])  # views
        error = predict(weights, images)
        error[np.arange(BATCH), labels] -= 1
        error *= 0.4 * (1 - step * TRAINERS / steps) / BATCH  # the learning rate falls to zero
        weights[:-1] -= images.T @ error
        weights[-1] -= error.sum(axis=0)

    merged = np.asarray(client.variable("merged"))
    with client.mutex("merging", ephemeral=True).lock():
        merged += weights / TRAINERS


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, metavar="DIR")
    parser.add_argument("--epochs", type=int, default=10, metavar="N")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")
    training = fashion_mnist.read(options.data, "train")
    test = fashion_mnist.read(options.data, "t10k")
    steps = options.epochs * -(-len(training.labels) // BATCH)
    print(fashion_mnist.CREDIT, flush=True)

    with tstage.connect() as client:
        # Temporary and ephemeral objects go with the job, however it ends.
        merged = client.temporary_variable("merged", (PIXELS + 1, CLASSES), "float32")
        staged = client.map("staged", DTYPES, ordered=True, memory_limit=8 << 20, ephemeral=True)
        feed = client.feed("batches", DTYPES, capacity=8, ephemeral=True)

        jobs = {"relay": (relay, staged, feed, steps)}
        for rank in range(LOADERS):
            jobs[f"loader {rank}"] = (load, staged, training, range(rank, steps, LOADERS))
        for rank in range(TRAINERS):
            jobs[f"trainer {rank}"] = (train, feed, rank, steps)
        started = time.perf_counter()
        run_together(jobs)
        seconds = time.perf_counter() - started

        weights = np.asarray(client.destroy_temporary_variable("merged", ref=merged))
        guesses = predict(weights, normalize(test.images)).argmax(axis=1)
        pages = {f"{r['page_size'] >> 10} KiB ({r['pages']})" for r in client.status()["regions"]}

    print(f"test accuracy: {np.mean(guesses == test.labels):.1%}")
    print(f"batches a second: {steps / seconds:.0f}")
    print(f"page size: {', '.join(sorted(pages))}")


if __name__ == "__main__":
    try:
        main()
    except (fashion_mnist.BadData, ChildProcessError, tstage.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
