"""Turns any picklable object into a few flat buffers, and those back into views.

The first buffer, the head, holds the small tensors, then the manifest, then the trailer. The others
are its parts. The manifest has the pickle, and a slot for each tensor or array that was taken out
of it, which says where the data is and how to view it.
"""

import io
import pickle
import struct
import sys
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

import tstage
from tstage._native import gather
from tstage.torch import _internals
from tstage.torch._stacking import LARGE, is_plain, unsent_buffer_at

Buffer = tstage.Tensor | bytearray

_PROTOCOL = 5
_ALIGNMENT = 64
_WIDEST_ELEMENT = 16

# Keeping one tensor keeps its whole buffer. Tiny ones, such as labels, are what users keep, so
# bigger ones join them in the head only while it stays this small.
_TINY = 4 << 10
_HEAD_LIMIT = 256 << 10

# The manifest's offset, the number of parts, and the map key of the first part.
_TRAILER = struct.Struct("<QQq")

# Protocol 5 leaves an out-of-band buffer out of the pickle, and loads() puts in its place the next
# object of its `buffers` argument, whatever the type. So this stands for "the next slot".
_NEXT_SLOT = pickle.PickleBuffer(bytearray())

# (buffer number, offset, size, dtype, shape, strides, start). With no dtype it is raw bytes.
# Tensors that overlap have the first three in common, and `start` in elements; else it is None.
_Slot = tuple[int, int, int, torch.dtype | None, tuple[int, ...], tuple[int, ...], int | None]


class _Raw(NamedTuple):
    address: int
    size: int
    owner: object


def _same(value: object) -> object:
    return value


def _stays_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _NEXT_SLOT


class _Pickler(ForkingPickler):
    """Takes the data of tensors, storages and arrays out of the pickle, into `items`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL, True, _stays_in_band)
        self.items: list[torch.Tensor | _Raw] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            if is_plain(value):
                self.items.append(value)
                return _same, (_NEXT_SLOT,)
            if value.is_conj() or value.is_neg():
                return _same, (value.resolve_conj().resolve_neg(),)
            if value.is_quantized:
                return value.__reduce_ex__(_PROTOCOL)
        elif kind is torch.UntypedStorage:
            if value.device.type == "cpu":
                self.items.append(torch.empty(0, dtype=torch.uint8, device="cpu").set_(value))
                return torch.Tensor.untyped_storage, (_NEXT_SLOT,)
        elif issubclass(kind, torch.Tensor):
            if kind is not torch.nn.Parameter:
                return _internals.reduce_subclass(value, _PROTOCOL)
        elif kind.__name__ == "ndarray" and kind is sys.modules["numpy"].ndarray:
            return self._reduce_array(value)
        # Torch's reducers take sparse and other special tensors apart, down to their storages.
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.hasobject or not array.dtype.isnative or array.nbytes == 0:
            return array.__reduce__()
        if not array.flags.forc:
            array = array.copy()
        self.items.append(_Raw(array.__array_interface__["data"][0], array.nbytes, array))
        order = "C" if array.flags.c_contiguous else "F"
        return type(array), (array.shape, array.dtype, _NEXT_SLOT, 0, None, order)


class Pack:
    """The plan of one buffer: the pieces to copy, or the buffer that has the data already."""

    __slots__ = ("filled", "pieces", "size")

    def __init__(self, filled: tstage.Tensor | None = None) -> None:
        self.filled = filled
        self.size = 0 if filled is None else filled.nbytes
        self.pieces: list[tuple[int, int | bytes, int]] = []

    def add(self, source: int | bytes, size: int) -> int:
        offset = self.size + -self.size % _ALIGNMENT
        self.pieces.append((offset, source, size))
        self.size = offset + size
        return offset

    def build(self, client: tstage.Client, device: str | None = None) -> tstage.Tensor:
        if self.filled is not None:
            return self.filled
        buffer = client.empty((self.size,), "uint8", device=device)
        gather(buffer, self.pieces)
        return buffer


def _extent(tensor: torch.Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


class Packed:
    """A value, planned as `packs`, the head first. It keeps alive what the packs point to.

    The parts will be staged under `key` and the keys after it. With no key there is exactly one.
    """

    def __init__(self, value: object, key: int | None = None) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        body: bytes | None = file.getvalue()
        assert body is not None

        self._items = pickler.items
        self._one_part = key is None
        self.packs = [Pack(), Pack()] if self._one_part else [Pack()]
        self._common_part = len(self.packs) - 1
        self._slots: list[_Slot | None] = [None] * len(self._items)
        if self._items:
            self._place_items()
        if len(body) >= LARGE:
            self._slots.append((*self._place(body, len(body)), len(body), None, (), (), None))
            body = None

        head = self.packs[0]
        manifest = pickle.dumps((self._slots, body), _PROTOCOL)
        manifest_at = head.size + -head.size % _ALIGNMENT
        manifest += _TRAILER.pack(manifest_at, len(self.packs) - 1, key or 0)
        head.add(manifest, len(manifest))

    def _new_part(self, filled: tstage.Tensor | None = None) -> int:
        self.packs.append(Pack(filled))
        return len(self.packs) - 1

    def _place(self, source: int | bytes, size: int) -> tuple[int, int]:
        if size <= _TINY or (size < LARGE and self.packs[0].size + size <= _HEAD_LIMIT):
            number = 0
        elif size < LARGE or self._one_part:
            number = self._common_part = self._common_part or self._new_part()
        else:
            number = self._new_part()
        return number, self.packs[number].add(source, size)

    def _place_items(self) -> None:
        """Copies what the tensors reach, never the rest of a storage, which may be a dataset."""
        spans = []
        for slot, item in enumerate(self._items):
            if isinstance(item, _Raw):
                where = self._place(item.address, item.size)
                self._slots[slot] = (*where, item.size, None, (), (), None)
            elif item.nbytes == 0:
                self._slots[slot] = (0, 0, 0, item.dtype, tuple(item.shape), item.stride(), None)
            else:
                storage, start = item.untyped_storage(), item.data_ptr()
                spans.append((id(storage), start, start + _extent(item), slot, item, storage))

        # Views of one storage that overlap go together, so that they stay aliases. Two storages
        # over the same memory arrive as separate copies, as they do from torch's loader.
        spans.sort()
        block: list[tuple[int, torch.Tensor]] = []
        block_storage, block_start, block_end = None, 0, 0
        for _, start, end, slot, tensor, storage in spans:
            if storage is block_storage and start < block_end:
                block.append((slot, tensor))
                block_end = max(block_end, end)
                continue
            if block:
                self._place_block(block, block_start, block_end)
            block, block_storage, block_start, block_end = [(slot, tensor)], storage, start, end
        if block:
            self._place_block(block, block_start, block_end)

    def _place_block(self, block: list[tuple[int, torch.Tensor]], start: int, end: int) -> None:
        if end - start >= LARGE and end - start > 4 * sum(tensor.nbytes for _, tensor in block):
            # Mostly gaps, like one column of a table.
            for slot, tensor in block:
                dense = self._items[slot] = tensor.clone()
                address = dense.data_ptr()
                self._place_block([(slot, dense)], address, address + dense.nbytes)
            return

        aliased = len(block) > 1
        where = None
        if aliased or end - start >= LARGE:
            base = block[0][1].untyped_storage().data_ptr()
            if aliased:
                start -= (start - base) % _WIDEST_ELEMENT
            if end - start >= LARGE and not self._one_part:
                where = self._find_in_place(base, start)
        number, offset = where or self._place(start, end - start)
        for slot, tensor in block:
            first = (tensor.data_ptr() - start) // tensor.itemsize if aliased else None
            shape, strides = tuple(tensor.shape), tensor.stride()
            self._slots[slot] = (number, offset, end - start, tensor.dtype, shape, strides, first)

    def _find_in_place(self, base: int, start: int) -> tuple[int, int] | None:
        buffer = unsent_buffer_at(base)
        if buffer is None:
            return None
        known = (number for number, pack in enumerate(self.packs) if pack.filled is buffer)
        return next(known, 0) or self._new_part(buffer), start - base


def part_keys(head: Buffer) -> range:
    _, count, key = _TRAILER.unpack_from(memoryview(head), -_TRAILER.size)
    return range(key, key + count)


def unpack(buffers: Sequence[Buffer]) -> Any:
    """Rebuild a value on its buffers. Each tensor keeps its own buffer alive, and no other."""
    views = [memoryview(buffer) for buffer in buffers]
    manifest_at = _TRAILER.unpack_from(views[0], -_TRAILER.size)[0]
    slots, body = pickle.loads(views[0][manifest_at:])

    # A tensor is no view of another and has a storage of its own, as after torch's loader. Else
    # autograd would count a write to one field against all, and torch.save would refuse them.
    items: list[Any] = []
    storages: dict[tuple[int, int], torch.UntypedStorage] = {}
    for number, offset, size, dtype, shape, strides, start in slots:
        view = views[number][offset : offset + size]
        if dtype is None:
            items.append(view)
        elif size == 0:
            items.append(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
        elif start is None:
            items.append(torch.frombuffer(view, dtype=dtype).as_strided_(shape, strides))
        else:
            if (number, offset) not in storages:
                whole = torch.frombuffer(view, dtype=torch.uint8)
                storages[number, offset] = whole.untyped_storage()
            alias = torch.empty(0, dtype=dtype, device="cpu")
            items.append(alias.set_(storages[number, offset], start, shape, strides))
    return pickle.loads(items.pop() if body is None else body, buffers=items)
