"""Reads the frames that dpdk_ingest.c stages, in the memory into which the port received them.

Run the two on one broker, in either order. This prints each frame's length and SHA-256.
"""

import hashlib
from collections.abc import Iterator

import tstage

BUFFER_BYTES = 2176  # DPDK's default: 128 bytes of headroom and 2,048 of data
BACKLOG = 4096
PATIENCE = 60


def frames(queue: tstage.Queue) -> Iterator[list[memoryview]]:
    """Yields each frame as views of its parts. A buffer is reused once its view has gone."""
    parts = []
    while True:
        try:
            buffer, span = queue.get(timeout=PATIENCE)
        except tstage.EndOfSequence:
            return
        start, end, ends_frame = memoryview(span)
        parts.append(memoryview(buffer)[start:end])
        if ends_frame:
            yield parts
            parts = []


def main() -> None:
    client = tstage.connect()
    queue = client.queue("frames", ["uint8", "int32"], shapes=[BUFFER_BYTES, 3], capacity=BACKLOG)
    for parts in frames(queue):
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        print(sum(map(len, parts)), digest.hexdigest())
    queue.destroy()


if __name__ == "__main__":
    main()
