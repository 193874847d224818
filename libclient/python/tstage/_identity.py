"""Tells whether two datasets, functions or calls are the same, in this job or in another."""

import functools
import hashlib
import os
import re
import stat
import types
from collections.abc import Sized
from typing import Any

from tstage import _entries

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_DEEPEST = 8  # a closure may refer to itself
_LONGEST_PATH = 4096
_LONGEST_LABEL = 200  # bytes; with the digest, it has to pass for a name

# What torchvision, MONAI and Hugging Face put into a sample, besides the code of the class.
_SETTINGS = ("transform", "target_transform", "transforms", "loader", "_fingerprint")


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def module_name(name: str | None) -> str | None:
    """A spawned worker knows the main module by another name."""
    return "__main__" if name == "__mp_main__" else name


def _name_of(thing: Any) -> str:
    return f"{module_name(getattr(thing, '__module__', None))}.{thing.__qualname__}"


def _captured_by(function: types.FunctionType) -> tuple[Any, ...]:
    """Without lists, dicts and sets, which a function mostly captures in order to change them."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # It has yet to be assigned.
            continue
    return tuple(value for value in values if not isinstance(value, list | dict | set))


def _parts_of(thing: Any) -> tuple[Any, ...]:
    """What decides the behaviour of something that is not plain."""
    if isinstance(thing, tuple | list):
        return tuple(thing)
    if isinstance(thing, dict):
        return tuple(thing.items())
    if isinstance(thing, set | frozenset):
        return tuple(sorted(map(repr, thing)))
    if isinstance(thing, os.PathLike):
        return (os.fspath(thing),)
    if isinstance(thing, types.CodeType):
        return thing.co_code, thing.co_consts, thing.co_names
    if isinstance(thing, types.FunctionType):
        defaults = thing.__defaults__, thing.__kwdefaults__
        return _name_of(thing), thing.__code__, defaults, _captured_by(thing)
    if isinstance(thing, types.MethodType):
        return thing.__func__, thing.__self__
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, type | types.BuiltinFunctionType):
        return (_name_of(thing),)
    if not callable(thing):
        return (type(thing),)
    if hasattr(thing, "__wrapped__"):
        return (thing.__wrapped__,)
    # A transform shows its settings in its repr, and a Compose has a list of them.
    kind: Any = type(thing)
    shown = None if kind.__repr__ is object.__repr__ else _ADDRESS.sub("", repr(thing))
    return kind, kind.__call__, shown, getattr(thing, "transforms", None)


def _outline(thing: Any, depth: int = 0) -> Any:
    if isinstance(thing, _PLAIN):
        return thing
    return [_outline(part, depth + 1) for part in _parts_of(thing)] if depth < _DEEPEST else None


def length_of(dataset: object) -> int | None:
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _outline_dataset(dataset: Any) -> list[Any]:
    kind = type(dataset)
    attributes = getattr(dataset, "__dict__", {})
    settings = [attributes.get(name) for name in _SETTINGS]
    outline = [length_of(dataset), _outline((kind, kind.__getitem__, *settings))]
    if kind.__module__.startswith("torch."):
        if "indices" in attributes:  # Two splits of one size are two datasets.
            indices = dataset.indices
            outline.append(indices.tolist() if hasattr(indices, "tolist") else list(indices))
        inner = [dataset.dataset] if "dataset" in attributes else attributes.get("datasets", ())
        outline += map(_outline_dataset, inner)
    return outline


def _contents(label: str, outline: Any, version: object) -> str:
    """A text for Cache._bind(): words for the user, and a digest of everything."""
    if version is not None:
        label += f", version {version!r}"
    digest = _digest(ascii((_entries.FORMAT, label, outline)).encode())
    readable = "".join(letter if letter.isprintable() else "?" for letter in label)
    return f"{readable.encode()[:_LONGEST_LABEL].decode(errors='ignore')} ({digest.hex()})"


def of_dataset(dataset: Any, version: object) -> str:
    length = length_of(dataset)
    label = type(dataset).__qualname__ + ("" if length is None else f" of {length}")
    return _contents(label, _outline_dataset(dataset), version)


def of_function(function: Any, version: object) -> str:
    label = getattr(function, "__qualname__", type(function).__qualname__)
    return _contents(f"{label}()", _outline(function), version)


def _file_behind(path: str | bytes) -> tuple[int, ...] | None:
    """The inode tells apart the files that one relative path names in two jobs."""
    try:
        found = os.stat(path) if len(path) < _LONGEST_PATH else None
    except (OSError, ValueError):
        return None
    if found is None or not stat.S_ISREG(found.st_mode):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _outline_argument(argument: Any, check_files: bool) -> Any:
    kind = type(argument)
    if kind is tuple or kind is list:
        return kind.__name__, [_outline_argument(item, check_files) for item in argument]
    if kind is dict:
        return "dict", [_outline_argument(item, check_files) for item in argument.items()]
    is_path = isinstance(argument, str | bytes | os.PathLike)
    file = _file_behind(os.fspath(argument)) if is_path and check_files else None
    if kind in _PLAIN:
        return argument, file
    if kind.__module__.startswith("pathlib"):  # Its pickle varies with what it has been used for.
        return "path", str(argument), file
    return "value", _digest(_entries.encode(argument)), file


def key_of_call(args: tuple[Any, ...], kwargs: dict[str, Any], check_files: bool) -> bytes:
    positional = [_outline_argument(argument, check_files) for argument in args]
    named = [(name, _outline_argument(kwargs[name], check_files)) for name in sorted(kwargs)]
    return _digest(ascii((positional, named)).encode())
