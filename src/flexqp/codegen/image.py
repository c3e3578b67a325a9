"""A relocatable copy of a record and of all that it refers to, from which an exported workspace is initialised.

The copies have no reference count, so they are never freed. Arrays that overlap still overlap in the copy.
"""

import bisect
import ctypes
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numba import types

from flexqp._jit.arrays import Int64Vector
from flexqp._jit.decorators import entry
from flexqp._jit.record import Record, RecordType

_ALIGNMENT = 32
_MIN_SKIPPED_WORD_COUNT = 4  # A shorter run of zeros takes less space than a new segment.
_SCALAR_TYPES = {types.int64: ctypes.c_int64, types.float64: ctypes.c_double, types.boolean: ctypes.c_bool}


class Image(NamedTuple):
    """`code` is the argument of `load_image`. The root record is at the start of the `byte_count` loaded bytes."""

    code: Int64Vector
    byte_count: int


@entry
def load_image(memory: Int64Vector, code: Int64Vector) -> int:
    """`code` has the count of pointers, their indices, and then the start, size and words of each nonzero segment."""
    for index in range(memory.size):
        memory[index] = 0
    position = 1 + code[0]
    while position < code.size:
        start, size = code[position], code[position + 1]
        for k in range(size):
            memory[start + k] = code[position + 2 + k]
        position += 2 + size
    for k in range(code[0]):
        memory[code[1 + k]] += np.int64(memory.ctypes.data)
    return 0


@functools.cache
def _get_layout(numba_type: Any) -> Any:
    """Return the ctypes type that has the layout of a field of `numba_type`."""
    word = ctypes.c_int64
    members: dict[str, Any]
    if isinstance(numba_type, RecordType):
        members = {"meminfo": word, "data": word}
    elif isinstance(numba_type, types.Array):
        members = dict.fromkeys(("meminfo", "parent", "size", "itemsize", "data"), word)
        members |= dict.fromkeys(("shape", "strides"), word * numba_type.ndim)
    elif isinstance(numba_type, types.BaseTuple):
        members = {str(index): _get_layout(item) for index, item in enumerate(numba_type)}
    else:
        return _SCALAR_TYPES[numba_type]
    return type("Layout", (ctypes.Structure,), {"_fields_": list(members.items())})


class _Graph:
    """The memory that a record refers to, by its addresses in this process."""

    def __init__(self, omitted_types: Collection[type[Record]]) -> None:
        self.omitted_types = omitted_types
        self.ranges: set[tuple[int, int]] = set()
        self.pointers: dict[int, int] = {}  # The target of the pointer at each address.
        self.null_words: list[int] = []

    def add_record(self, record_type: RecordType, address: int) -> None:
        if record_type.cls is Record:
            raise TypeError("A type-erased record cannot be copied. Omit its owner, and create that in compiled code.")
        extent = address, address + ctypes.sizeof(_get_layout(record_type.payload))
        if extent not in self.ranges:
            self.ranges.add(extent)
            self._add_field(record_type.payload, address)

    def _add_field(self, field_type: Any, address: int) -> None:
        layout = _get_layout(field_type)
        if isinstance(field_type, types.BaseTuple):
            for index, item_type in enumerate(field_type):
                self._add_field(item_type, address + getattr(layout, str(index)).offset)
        elif isinstance(field_type, RecordType | types.Array):
            field, data_address = layout.from_address(address), address + layout.data.offset
            self.null_words += [address, address + 8] if isinstance(field_type, types.Array) else [address]
            if not field.data or getattr(field_type, "cls", None) in self.omitted_types:
                self.null_words.append(data_address)
                return
            self.pointers[data_address] = field.data
            if isinstance(field_type, RecordType):
                self.add_record(field_type, field.data)
            else:
                self.ranges.add((field.data, field.data + field.size * field.itemsize))

    def merge_ranges(self) -> list[list[int]]:
        """Return disjoint address ranges in ascending order. Ranges that only touch stay apart."""
        merged: list[list[int]] = []
        for start, stop in sorted(self.ranges):
            if merged and (start < merged[-1][1] or start == merged[-1][0]):
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        return merged


def _encode_words(words: Int64Vector, pointer_indices: list[int]) -> Int64Vector:
    nonzero = np.flatnonzero(words)
    parts = [np.array([len(pointer_indices), *pointer_indices])]
    for run in np.split(nonzero, np.flatnonzero(np.diff(nonzero) > _MIN_SKIPPED_WORD_COUNT) + 1):
        if run.size:
            parts += [np.array([run[0], run[-1] + 1 - run[0]]), words[run[0] : run[-1] + 1]]
    return np.concatenate(parts)


def create_image(root: Record, omitted_types: Collection[type[Record]] = ()) -> Image:
    """Copy `root`. A field that holds a record of one of the `omitted_types` becomes unassigned."""
    graph, root_address = _Graph(omitted_types), root._meminfo.data  # type: ignore[attr-defined]
    graph.add_record(root._numba_type_, root_address)
    ranges = graph.merge_ranges()
    starts = [start for start, _ in ranges]

    def find_range(address: int) -> int:
        return bisect.bisect_right(starts, address) - 1

    memory, shifts = bytearray(), dict[int, int]()
    for address in (root_address, *graph.pointers.values()):  # Unlike the addresses, this order is reproducible.
        if (index := find_range(address)) not in shifts:
            start, stop = ranges[index]
            shifts[index] = len(memory) - start
            memory += ctypes.string_at(start, stop - start) + bytes((start - stop) % _ALIGNMENT)

    def get_offset(address: int) -> int:
        return address + shifts[find_range(address)]

    words = np.frombuffer(memory, np.int64)
    words[[get_offset(address) // 8 for address in graph.null_words]] = 0
    pointer_indices = [get_offset(address) // 8 for address in graph.pointers]
    words[pointer_indices] = [get_offset(target) for target in graph.pointers.values()]
    return Image(_encode_words(words, pointer_indices), len(memory))
