"""A rank that trains from its own loader, then from the one shared as "line", and reports."""

import json
import os
import sys
from pathlib import Path

import loader_kit as kit
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import tstage
from tstage.torch import DataLoader, SharedLoader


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


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    samples = [(x, 3 * x) for x in torch.linspace(-1, 1, 40).view(-1, 1)]
    own = DataLoader(
        samples,
        batch_size=4,
        sampler=DistributedSampler(samples),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    report = {
        "own": train(model, own, f"tstage.loader.{os.getpid()}."),
        "shared": train(model, SharedLoader("line", shard=(rank, 2)), "tstage.share."),
        "weight": model.module.weight.item(),
    }
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
