"""PyTorch data loading through tstage. See docs/pytorch.md."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("tstage.torch needs PyTorch: pip install torch", name="torch")

from tstage.torch._attach import attach
from tstage.torch._loader import DataLoader
from tstage.torch._shared_collate import shared_collate
from tstage.torch._sharing.loader import SharedLoader
from tstage.torch._sharing.server import share
from tstage.torch._stateful import StatefulDataLoader

__all__ = ["DataLoader", "SharedLoader", "StatefulDataLoader", "attach", "share", "shared_collate"]
