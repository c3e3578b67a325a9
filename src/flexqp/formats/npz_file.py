"""Problems as NumPy archives, in our schema or that of qpsolvers. Nothing is ever unpickled."""

import io
import math
import pickletools
import zipfile
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from flexqp.formats import fields
from flexqp.formats.file_io import CHUNK_SIZE, check_content_size, convert_exceptions, make_seekable
from flexqp.problem import Problem

_PICKLED_NONE = ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]
_MAX_HEADER_BYTES = 2**14
_ARCHIVE_ERROR = "not an .npz archive, or a corrupt one"


class _ArrayHeader(NamedTuple):
    member: zipfile.ZipInfo
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype
    data_offset: int


def _is_pickled_none(pickled: bytes) -> bool:
    """Return True for an object array of one None, as qpsolvers saves an absent block. The pickle is not executed."""
    if len(pickled) > 1000:
        return False
    opcodes = [opcode.name for opcode, _, _ in pickletools.genops(pickled)]
    return [name for name in opcodes if name not in ("PUT", "BINPUT", "MEMOIZE")][-6:] == _PICKLED_NONE


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo, key: str) -> _ArrayHeader | None:
    """Return the header of the array in `member`, or None if the array stands for an absent block."""
    with convert_exceptions(f"{key} is corrupt, or is not a NumPy array"):
        # zipfile bounds the output of each read only for these two methods, which are the two that NumPy writes.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("its compression method is not deflate")
        with archive.open(member) as file:
            prefix = io.BytesIO(file.read(_MAX_HEADER_BYTES))
        read_array_header = npy.read_array_header_1_0 if npy.read_magic(prefix) == (1, 0) else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_array_header(prefix)
        if dtype.hasobject and _is_pickled_none(prefix.read()):
            return None
    if dtype.hasobject:
        raise ValueError(
            f"{key} is a pickled object, which is unsafe to load. "
            "Save it as a dense array, or save the problem with flexqp.write, which keeps sparse matrices."
        )
    if dtype.kind not in "biuf" and not key.startswith("names"):
        raise fields.create_number_error(key, f"its type is {dtype}")
    byte_count = member.file_size - prefix.tell()
    if math.prod(shape) * max(dtype.itemsize, 1) != byte_count:
        raise ValueError(f"{key} declares the shape {shape}, but holds {byte_count} bytes.")
    return _ArrayHeader(member, shape, is_column_major, dtype, prefix.tell())


def _read_array(archive: zipfile.ZipFile, header: _ArrayHeader, key: str) -> np.ndarray:
    with convert_exceptions(f"{key} is corrupt"), archive.open(header.member) as file:
        file.read(header.data_offset)
        content = bytearray()
        while chunk := file.read(CHUNK_SIZE):
            content += chunk
        return np.frombuffer(content, header.dtype).reshape(header.shape, order="F" if header.is_column_major else "C")


def read_problem(stream: io.BufferedReader) -> Problem:
    """Validate the keys and shapes of all arrays, and only then decompress their data."""
    if not stream.peek(2).startswith(b"PK"):
        raise ValueError(f"{_ARCHIVE_ERROR}.")
    with convert_exceptions(_ARCHIVE_ERROR):
        archive = zipfile.ZipFile(make_seekable(stream))
    check_content_size(sum(member.file_size for member in archive.infolist()))
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        if member.comment:  # NumPy writes none, and a corrupt comment length hides the subsequent members.
            raise ValueError(f"{_ARCHIVE_ERROR} (its central directory has an unexpected comment).")
        if (key := member.filename.removesuffix(".npy")) in members:
            raise ValueError(f"the key {key!r} is given twice.")
        members[key] = member

    if version_member := members.pop(fields.VERSION_KEY, None):
        header = _read_header(archive, version_member, fields.VERSION_KEY)
        fields.check_version(_read_array(archive, header, fields.VERSION_KEY) if header and not header.shape else None)
    headers = {}
    for key, member in members.items():
        parent, dot, child = key.partition(".")
        if dot and parent in members:
            raise ValueError(f"the key {parent!r} is given twice.")
        if fields.is_data_key(parent) and (not dot or fields.is_data_key(child, parent)):
            if header := _read_header(archive, member, key):
                headers[key] = header
        else:
            with convert_exceptions(f"{key} is corrupt"):
                archive.open(member).close()  # Compares the two stored copies of the name, which have no checksum.
    fields.check_shapes({key: header.shape for key, header in headers.items()})

    tree: dict[str, Any] = {}
    for key, header in headers.items():
        parent, dot, child = key.rpartition(".")
        (tree.setdefault(parent, {}) if dot else tree)[child] = _read_array(archive, header, key)
    return fields.build_problem(tree)


def encode_problem(problem: Problem) -> bytes:
    arrays: dict[str, Any] = {}
    for key, value in fields.convert_to_tree(problem).items():
        arrays |= {f"{key}.{part}": item for part, item in value.items()} if isinstance(value, dict) else {key: value}
        if key == "names" and any(name.endswith("\0") for names in value.values() for name in names):
            raise fields.UnsupportedFieldError(
                "an .npz file cannot hold a name that ends in a NUL character. Write .json instead."
            )
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
