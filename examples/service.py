"""An asyncio service answers every request, though a worker is killed with one in hand.

    python service.py

It needs NumPy, and no broker.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal

import numpy as np

import tstage

WORKERS, REQUESTS, FATAL_REQUEST = 2, 20, 7
PATIENCE = 60


def say(line: str) -> None:
    """In one write, so that the lines of different processes never run together."""
    print(f"{line}\n", end="", flush=True)


def work(requests: tstage.Queue, replies: tstage.Map) -> None:
    with contextlib.suppress(tstage.EndOfSequence):
        while True:
            with requests.lease() as job:  # if we die in here, another worker gets the request
                number, image = job.values
                if number == FATAL_REQUEST and job.attempt == 1:
                    say(f"killing the worker that has request {number.item()}")
                    os.kill(os.getpid(), signal.SIGKILL)
                # A worker that died between this put and the end of its lease has replied already.
                with contextlib.suppress(tstage.AlreadyExists):
                    replies.put(number, [np.asarray(image).mean(), job.attempt])


async def serve(requests: tstage.Queue, replies: tstage.Map) -> None:
    async def handle(number: int) -> None:
        image = np.full((3, 224, 224), number, np.float32)
        await requests.aput([number, image], timeout=PATIENCE)
        brightness, attempt = await replies.aget(number, timeout=PATIENCE)
        say(f"request {number}: brightness {brightness.item()}, on attempt {attempt.item()}")

    await asyncio.gather(*map(handle, range(REQUESTS)))


if __name__ == "__main__":
    with tstage.Broker() as broker, broker.connect() as client:
        requests = client.queue("requests", ["int64", "float32"], capacity=4)
        replies = client.map("replies", ["float32", "int64"])
        workers = [
            multiprocessing.Process(target=work, args=(requests, replies), daemon=True)
            for _ in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        asyncio.run(serve(requests, replies))
        requests.finish()
        for worker in workers:
            worker.join()
