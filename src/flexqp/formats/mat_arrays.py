"""A streaming reader for the real arrays of a MATLAB level 5 file.

SciPy's reader does not validate type codes, so a corrupt file can crash the process, and it has no size limit.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import scipy.sparse as sp

from flexqp.formats.file_io import CHUNK_SIZE, check_content_size, convert_exceptions

_HEADER_BYTES = 128
_MAX_METADATA_BYTES = 1024  # The limit on the flags, the dimensions and the name of a variable.
_BYTE_ORDERS = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}
_MATRIX_TYPE, _COMPRESSED_TYPE = 14, 15
_NUMBER_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8", 16: "u1"}
_SPARSE_CLASS, _LAST_NUMERIC_CLASS, _OPAQUE_CLASS = 5, 15, 17
_CLASS_MASK, _LOGICAL_FLAG, _COMPLEX_FLAG = 0xFF, 0x200, 0x800
_CORRUPT = "the file is corrupt"


class VariableHeader(NamedTuple):
    name: str
    shape: tuple[int, ...]
    flags: int
    max_nonzeros: int  # The capacity of a sparse matrix.
    file_offset: int

    @property
    def is_sparse(self) -> bool:
        return self.flags & _CLASS_MASK == _SPARSE_CLASS

    @property
    def is_real_matrix(self) -> bool:
        is_numeric = _SPARSE_CLASS <= self.flags & _CLASS_MASK <= _LAST_NUMERIC_CLASS
        return is_numeric and not self.flags & _COMPLEX_FLAG and len(self.shape) == 2


class _VariableReader:
    """Reads the top-level element at the position of `stream`, and decompresses only as much as is requested."""

    def __init__(self, stream: BinaryIO, byte_order: str) -> None:
        self._stream, self._byte_order, self._file_offset = stream, byte_order, stream.tell()
        element_type, self._remaining_bytes = struct.unpack(byte_order + "II", stream.read(8))
        self._decompressor = zlib.decompressobj() if element_type == _COMPRESSED_TYPE else None
        self._padding_bytes = 0
        self.end_offset = (
            stream.tell() + self._remaining_bytes + (0 if self._decompressor else -self._remaining_bytes % 8)
        )
        if self._decompressor:
            element_type, _ = struct.unpack(byte_order + "II", self._read_bytes(8))
        if element_type != _MATRIX_TYPE:
            raise ValueError(f"expected a variable, but found an element of type {element_type}")

    def read_header(self) -> VariableHeader:
        flags, max_nonzeros = self._read_numbers(_MAX_METADATA_BYTES).tolist()
        shape = () if flags & _CLASS_MASK == _OPAQUE_CLASS else tuple(self._read_numbers(_MAX_METADATA_BYTES).tolist())
        name = self._read_numbers(_MAX_METADATA_BYTES).tobytes().decode()
        if not all(isinstance(number, int) and number >= 0 for number in (flags, max_nonzeros, *shape)):
            raise ValueError(f"{name!r} has invalid flags or dimensions")
        return VariableHeader(name, shape, flags, max_nonzeros, self._file_offset)

    def read_matrix(self) -> Any:
        header = self.read_header()
        if header.is_sparse:
            matrix = self._read_sparse_matrix(header)
        else:
            values = self._read_numbers(8 * math.prod(header.shape))
            matrix = values.astype(float, copy=False).reshape(header.shape, order="F")
        # zlib verifies the checksum at the end of the compressed data.
        if self._decompressor and (
            len(self._read_bytes(8, is_exact=False)) == 8
            or not self._decompressor.eof
            or self._decompressor.unused_data
            or self._remaining_bytes
        ):
            raise ValueError("a compressed variable has the wrong length")
        return matrix

    def _read_sparse_matrix(self, header: VariableHeader) -> sp.csc_matrix:
        max_bytes = 8 * max(header.max_nonzeros, 1)
        indices = self._read_numbers(max_bytes).astype(np.intp)
        indptr = self._read_numbers(8 * (header.shape[1] + 1)).astype(np.intp)
        if (np.diff(indptr) < 0).any():
            raise ValueError(f"the column pointers of {header.name!r} decrease")
        nonzero_count = indptr[-1]
        dtype, payload = self._read_element(max_bytes)
        if header.flags & _LOGICAL_FLAG and len(payload) < nonzero_count * dtype.itemsize:
            dtype = np.dtype("u1")  # MATLAB tags the one-byte values of a logical matrix as doubles.
        values = np.frombuffer(payload, dtype, nonzero_count).astype(float)
        matrix = sp.csc_matrix((values, indices[:nonzero_count], indptr), header.shape)
        matrix.check_format(full_check=True)
        return matrix

    def _read_numbers(self, max_bytes: int) -> np.ndarray:
        dtype, payload = self._read_element(max_bytes)
        return np.frombuffer(payload, dtype)

    def _read_element(self, max_bytes: int) -> tuple[np.dtype, bytearray]:
        tag = self._read_bytes(self._padding_bytes + 8)[-8:]
        element_type, byte_count = struct.unpack(self._byte_order + "II", tag)
        if element_type >> 16:  # A payload of up to four bytes is stored inside the tag.
            element_type, payload, self._padding_bytes = element_type & 0xFFFF, tag[4 : 4 + (element_type >> 16)], 0
        elif byte_count > max_bytes:
            raise ValueError(f"an element declares {byte_count:,} bytes, but its variable allows {max_bytes:,}")
        else:
            payload, self._padding_bytes = self._read_bytes(byte_count), -byte_count % 8
        if element_type not in _NUMBER_TYPES:
            raise ValueError(f"{element_type} is not a numeric type code")
        return np.dtype(self._byte_order + _NUMBER_TYPES[element_type]), payload

    def _read_bytes(self, byte_count: int, is_exact: bool = True) -> bytearray:
        content = bytearray()
        while len(content) < byte_count and (chunk := self._read_chunk(min(byte_count - len(content), CHUNK_SIZE))):
            content += chunk
        if is_exact and len(content) < byte_count:
            raise ValueError(f"an element declares {byte_count:,} bytes, but only {len(content):,} follow")
        return content

    def _read_chunk(self, max_bytes: int) -> bytes:
        """Return up to `max_bytes` of decompressed content, or b"" at its end."""
        if self._decompressor is None:
            return self._read_stored_bytes(max_bytes)
        while not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._read_stored_bytes(io.DEFAULT_BUFFER_SIZE)
            if (chunk := self._decompressor.decompress(compressed, max_bytes)) or not compressed:
                return chunk
        return b""

    def _read_stored_bytes(self, max_bytes: int) -> bytes:
        content = self._stream.read(min(max_bytes, self._remaining_bytes))
        self._remaining_bytes -= len(content)
        return content


class MATReader:
    """Lists the variables in the seekable `stream`, and reads them individually."""

    def __init__(self, stream: BinaryIO) -> None:
        byte_order = _BYTE_ORDERS.get(stream.read(_HEADER_BYTES)[_HEADER_BYTES - 4 :])
        if byte_order is None:
            raise ValueError("not a MATLAB file of version 5 to 7. Save it with the option -v7, not -v7.3 or as text.")
        self._stream, self._byte_order = stream, byte_order

    def iterate_headers(self) -> Iterator[VariableHeader]:
        offset = _HEADER_BYTES
        while True:
            check_content_size(offset)
            with convert_exceptions(_CORRUPT):
                self._stream.seek(offset - 1)
                if not self._stream.read(1):
                    raise ValueError("the last variable is truncated")
                if not self._stream.read(1):
                    return
                self._stream.seek(offset)
                reader = _VariableReader(self._stream, self._byte_order)
                header, offset = reader.read_header(), reader.end_offset
            yield header

    def read_matrix(self, header: VariableHeader) -> Any:
        """Return the variable as a two-dimensional float64 array or a CSC matrix."""
        with convert_exceptions(_CORRUPT):
            self._stream.seek(header.file_offset)
            return _VariableReader(self._stream, self._byte_order).read_matrix()
