"""Trains through a killed worker and a killed trainer, to the loss of an undisturbed run.

    python resume.py

It runs the job below twice. The second time it kills one of the loader's workers, then kills the
trainer, and starts that again. It needs torch, and no broker.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import fashion_mnist
import torch

from tstage.torch import StatefulDataLoader

EPOCHS = 2
IMAGES = 4096
BATCH = 64
CHECKPOINT_EVERY = 10
WORKER_DIES_AT, TRAINER_DIES_AT = 25, 87


class Augmented(torch.utils.data.Dataset):
    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = self.images[index] / 255
        if torch.rand(()) < 0.5:
            image = image.flip(1)
        return image + 0.1 * torch.randn_like(image), self.labels[index]


def train(dataset: Augmented, checkpoint: Path, unlucky: bool) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Dropout(0.1), torch.nn.Linear(28 * 28, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    loader = StatefulDataLoader(dataset, BATCH, shuffle=True, num_workers=2, max_restarts=3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    first_epoch = step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["generator"])  # for dropout, and the order of later epochs
        first_epoch, step = saved["epoch"], saved["step"]
        print(f"resuming after step {step}", flush=True)

    for epoch in range(first_epoch, EPOCHS):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % CHECKPOINT_EVERY == 0:
                saved = {name: part.state_dict() for name, part in parts.items()}
                saved |= {"generator": torch.get_rng_state(), "epoch": epoch, "step": step}
                torch.save(saved, checkpoint.with_suffix(".new"))
                checkpoint.with_suffix(".new").replace(checkpoint)  # whole, or not at all
            if unlucky:
                cause_trouble(step)
    checkpoint.with_suffix(".loss").write_text(repr(loss.item()))


def cause_trouble(step: int) -> None:
    if step == WORKER_DIES_AT:
        print(f"killing a worker at step {step}", flush=True)
        multiprocessing.active_children()[0].kill()
    if step == TRAINER_DIES_AT:
        print(f"killing the trainer at step {step}", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def final_loss(dataset: Augmented, unlucky: bool) -> str:
    """Does what a cluster's scheduler would: starts the trainer again if it is killed."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "checkpoint.pt")
        status = -signal.SIGKILL
        while status == -signal.SIGKILL:
            arguments = (dataset, checkpoint, unlucky)
            trainer = multiprocessing.get_context("fork").Process(target=train, args=arguments)
            trainer.start()
            trainer.join()
            status, unlucky = trainer.exitcode, False
        if status != 0:
            sys.exit(f"error: the trainer ended with status {status}")
        return checkpoint.with_suffix(".loss").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, metavar="DIR")
    folder = parser.parse_args().data
    torch.set_num_threads(1)  # the workers need the other cores
    try:
        images, labels = fashion_mnist.read(folder, "train")
    except fashion_mnist.BadData as error:
        sys.exit(f"error: {error}")
    print(fashion_mnist.CREDIT, flush=True)
    dataset = Augmented(torch.tensor(images[:IMAGES]), torch.tensor(labels[:IMAGES]).long())
    undisturbed = final_loss(dataset, unlucky=False)
    print(f"final loss, undisturbed: {undisturbed}", flush=True)
    disturbed = final_loss(dataset, unlucky=True)
    print(f"final loss, after both kills: {disturbed}")
    sys.exit(disturbed != undisturbed)


if __name__ == "__main__":
    main()
