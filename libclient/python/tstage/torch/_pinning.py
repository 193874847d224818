"""pin_memory=True without a second copy.

Workers build batches on the NUMA node of the trainer's GPU, and the trainer pins the regions that
they arrive in. Torch's pinning thread then finds each tensor pinned and passes it on; whatever is
not, it copies as ever. The library keeps a dropped batch from reuse until the GPU is done with it.
"""

import warnings
from typing import NamedTuple

import torch

import tstage

# Where this process builds batches, if it is a worker of a pinning loader.
worker_device: str | None = None


class Pinning(NamedTuple):
    gpu: int
    device: str | None  # a canonical name, which a worker can use without starting CUDA

    def pin(self, buffer: tstage.Tensor | bytearray) -> None:
        # What the trainer sends itself is not placed, and has no tensors.
        if isinstance(buffer, bytearray) or (self.device and buffer.device == "host"):
            return
        try:
            buffer._pin(self.gpu)
        except tstage.Error as error:
            warnings.warn(f"torch will copy batches in order to pin them: {error}", stacklevel=1)


def for_this_trainer(client: tstage.Client) -> Pinning | None:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return None
    # This starts torch's own CUDA state, until when it takes nothing to be pinned.
    gpu = torch.cuda.current_device()
    try:
        return Pinning(gpu, client.empty(0, "uint8", device=f"near:gpu:{gpu}").device)
    except tstage.Error as error:
        warnings.warn(f"tstage cannot place batches near the GPU: {error}", stacklevel=2)
        return Pinning(gpu, None)
