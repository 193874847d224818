"""A torchrun job of two ranks checkpoints every step in memory, is killed, and loses one step.

    python checkpoint.py FOLDER

While the job is down, a third process writes the newest step that both ranks have into FOLDER. The
job then restarts from that step, out of memory. It needs torch, and no broker.
"""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist

import tstage

RANKS, STEPS, DIES_AT = 2, 40, 25


def checkpoints_of(rank: int) -> tstage.Snapshot:
    # Ranks are never more than a step apart, so with two versions each they have one in common.
    return tstage.connect().snapshot(f"rank-{rank}", keep=2)


def newest_in_common(versions: Iterable[list[int]]) -> int:
    return max(set.intersection(*map(set, versions)), default=0)


def train() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    checkpoints, versions = checkpoints_of(rank), [[]] * RANKS
    dist.all_gather_object(versions, checkpoints.versions())
    done = newest_in_common(versions)
    checkpoints.rewind(done)  # a rank that was ahead will publish that step again
    if done:
        state = checkpoints.get(done)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["generator"])
        say(f"rank {rank} had steps {versions[rank]} and resumes after {done}")

    for step in range(done + 1, STEPS + 1):
        inputs = torch.randn(32, 16)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step in (DIES_AT, STEPS):
            say(f"loss at step {step}: {loss.item()}")
        if rank == 1 and step == DIES_AT and not done:
            checkpoints_of(0).latest(newer_than=step - 1)  # the worst moment: one rank has saved
            os.kill(os.getpid(), signal.SIGKILL)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        checkpoints.publish(state | {"generator": torch.get_rng_state()}, version=step)
    dist.destroy_process_group()


def write_to_disk(folder: Path) -> None:
    snapshots = [checkpoints_of(rank) for rank in range(RANKS)]
    step = newest_in_common(snapshot.versions() for snapshot in snapshots)
    torch.save([snapshot.get(step, copy=False) for snapshot in snapshots], folder / "new")
    say(f"wrote {(folder / 'new').replace(folder / f'step-{step}.pt')}")  # whole, or not at all


def say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # in one write, so that the ranks' lines do not mix


def supervise() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--run-path", "--start-method=fork", __file__]  # spares each rank importing torch

    with tstage.Broker() as broker:  # which outlives the job, as a standing tstaged would
        os.environ["TSTAGE_SOCKET"] = broker.socket
        status = subprocess.run(torchrun, check=False).returncode
        say(f"the job ended with status {status}")
        writer = multiprocessing.get_context("fork").Process(target=write_to_disk, args=(folder,))
        writer.start()
        writer.join()
        sys.exit(writer.exitcode or subprocess.run(torchrun, check=False).returncode)


if __name__ == "__main__":
    train() if dist.is_torchelastic_launched() else supervise()
