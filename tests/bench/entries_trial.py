"""usage: entries_trial.py cache|dataset COUNT...

Fills a cache of each size, on a broker of its own, and then reads them in turns at random keys.
"""

import json
import os
import sys
import time

import numpy as np
from harness import interleave

import tstage

IMAGE = np.arange(784).astype("uint8").reshape(28, 28)
HITS, ROUNDS = 100_000, 11


class Digits:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return IMAGE, index % 10


def fill_cache(client, count):
    cache = client.cache("digits", ["uint8"])
    for key in range(count):
        cache.put(key, [IMAGE])
    return cache.size(), lambda key: bytes(cache.get(key)[0])


def fill_dataset(client, count):
    os.environ["TSTAGE_SOCKET"] = client.socket
    data = tstage.CachedDataset(Digits(count))
    return data.cache_fill(progress=False).entries, data.__getitem__


def contender(fill, count):
    client = tstage.Broker(max_memory=2000 * count + (256 << 20)).connect()
    entries, read = fill(client, count)
    if entries != count:
        sys.exit(f"this host has room for only {entries} of {count} entries")
    bytes_each = client.status()["broker"]["bytes_mapped"] / count
    generator = np.random.default_rng(0)

    def hits():
        keys = generator.integers(count, size=HITS).tolist()
        started = time.perf_counter_ns()
        for key in keys:
            read(key)
        return {"ns": (time.perf_counter_ns() - started) / HITS, "bytes_each": bytes_each}

    return hits


def main():
    fill = {"cache": fill_cache, "dataset": fill_dataset}[sys.argv[1]]
    contenders = {count: contender(fill, int(count)) for count in sys.argv[2:]}
    print(json.dumps(interleave(contenders, ROUNDS)))


if __name__ == "__main__":
    main()
