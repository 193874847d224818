"""Values for tables, and what the status says about a container."""

import numpy

from .processes import until

NUMPY_DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]


def filled(client, value, shape=4, dtype="int64"):
    tensor = client.empty(shape, dtype)
    numpy.asarray(tensor)[...] = value
    return tensor


def plain(tensors):
    """The values of a tuple as Python numbers and lists."""
    return [numpy.asarray(tensor).tolist() for tensor in tensors]


def first(values):
    return plain(values)[0]


def address(tensor):
    return numpy.asarray(tensor).ctypes.data


def drain(iterator):
    """The first component of each tuple, to the end of the stream."""
    return [plain(values)[0] for values in iterator]


def reader_of(source, **options):
    iterator = source.client.iterator(source.dtypes)
    iterator.make(source, **options)
    return iterator


def names(client):
    return sorted(entry["name"] for entry in client.status()["objects"])


def status_of(client, name):
    (entry,) = (entry for entry in client.status()["objects"] if entry["name"] == name)
    return entry


def until_waiting(client, name, count=1):
    """Returns once exactly `count` calls sleep on the object."""
    until(lambda: len(status_of(client, name)["waiters"]) == count)


def bytes_in_use(client):
    return client.status()["bytes_in_use"]


def until_memory_returns(client):
    until(lambda: bytes_in_use(client) == 0)
