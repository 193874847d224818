"""Hand tensors between the processes of one Linux host through shared memory."""

from tstage import _native
from tstage._broker import Broker
from tstage._client import Client, connect
from tstage._errors import (
    AlreadyExists,
    ColocationError,
    DataLoss,
    EndOfSequence,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Timeout,
    Unavailable,
)
from tstage._native import Lock, Tensor
from tstage._objects import Feed, Iterator, Map, Mutex, Queue

__version__: str = _native.VERSION

__all__ = [
    "AlreadyExists",
    "Broker",
    "Client",
    "ColocationError",
    "DataLoss",
    "EndOfSequence",
    "Error",
    "FailedPrecondition",
    "Feed",
    "InvalidArgument",
    "Iterator",
    "Lock",
    "Map",
    "Mutex",
    "NotFound",
    "PermissionDenied",
    "Queue",
    "ResourceExhausted",
    "Tensor",
    "Timeout",
    "Unavailable",
    "connect",
]
