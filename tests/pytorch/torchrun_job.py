"""A rank that trains from its own loader, then from the one shared as "line", and reports."""

import json
import os
import sys
from pathlib import Path

import loader_kit as kit
import torch
import torch.distributed as dist
from resume_kit import Noisy
from torch.utils.data import DistributedSampler

import tstage
from tstage.torch import DataLoader, SharedLoader, StatefulDataLoader

ONE_WORKER = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


def train(model, loader, prefix):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    report = {"steps": [], "samples": []}
    for _ in range(3):
        inputs = []
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            inputs.append(x)
        assert len(inputs) == len(loader)
        report["steps"].append(len(inputs))
        report["samples"].append(torch.cat(inputs).flatten().tolist())
    report["puts"] = max(entry["puts"] for entry in kit.objects(tstage.connect(), prefix))
    return report


def resume(folder, rank):
    """Whether this rank's second epoch goes on from its own state, and from the first rank's."""

    def second_epoch(dataset):
        loader = StatefulDataLoader(dataset, 2, sampler=DistributedSampler(dataset), **ONE_WORKER)
        loader.sampler.set_epoch(1)
        return loader

    def goes_on(dataset, saver):
        loader, resumed = second_epoch(dataset), second_epoch(dataset)
        batches = iter(loader)
        next(batches)
        dist.barrier()
        torch.save(loader.state_dict(), folder / f"{rank}.pt")
        dist.barrier()
        try:
            resumed.load_state_dict(torch.load(folder / f"{saver}.pt", weights_only=True))
        except ValueError as error:
            return str(error)
        return torch.cat(list(resumed)).equal(torch.cat(list(batches)))

    return [goes_on(Noisy(), rank), goes_on(range(23), 0), goes_on(Noisy(), 0)]


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    samples = [(x, 3 * x) for x in torch.linspace(-1, 1, 40).view(-1, 1)]
    own = DataLoader(
        samples,
        batch_size=4,
        sampler=DistributedSampler(samples),
        **ONE_WORKER,
    )
    report = {
        "own": train(model, own, f"tstage.loader.{os.getpid()}."),
        "shared": train(model, SharedLoader("line", shard=(rank, 2)), "tstage.share."),
        "weight": model.module.weight.item(),
        "resumed": resume(Path(sys.argv[1]), rank),
    }
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
