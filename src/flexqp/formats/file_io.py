"""Size-limited input streams, with optional gzip decompression."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

MAX_BYTES = 4 * 2**30  # The limit on decompressed content, and on the float64 arrays that it defines.
CHUNK_SIZE = 2**18  # Bytes or characters per read.
MAX_TOKEN_LENGTH = 2**20  # The limit on an MPS line and on a JSON string or number.


def check_content_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(f"the content is larger than the limit of {MAX_BYTES / 2**30:g} GiB.")


@contextlib.contextmanager
def convert_exceptions(message: str) -> Iterator[None]:
    """Re-raise any exception as a ValueError with `message`. Binary parsers raise many types on corrupt input."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message} ({str(error)[:200] or type(error).__name__}).") from None


class _LimitedReader(io.RawIOBase):
    """Raises a ValueError when the position in `source` exceeds `MAX_BYTES`, or when decompression fails."""

    def __init__(self, source: Any, is_seekable: bool) -> None:
        self._source, self._is_seekable, self._position = source, is_seekable, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_seekable

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            byte_count = self._source.readinto(buffer)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"gzip decompression failed: {error}.") from None
        self._position += byte_count
        check_content_size(self._position)
        return byte_count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and isinstance(self._source, gzip.GzipFile):
            while self.read(CHUNK_SIZE):  # GzipFile.seek would decompress without a limit.
                pass
            whence = io.SEEK_CUR
        self._position = self._source.seek(offset, whence)
        return self._position


@contextlib.contextmanager
def open_stream(path: Path, is_gzipped: bool) -> Iterator[BinaryIO]:
    """Open the decompressed content of `path` for reading. Raise a ValueError if it is empty or too large."""
    check_content_size(path.stat().st_size)
    with path.open("rb") as file, gzip.open(file) if is_gzipped else file as source:
        with io.BufferedReader(_LimitedReader(source, file.seekable())) as stream:
            if not stream.peek(1):
                raise ValueError("the file is empty.")
            yield stream


def make_seekable(stream: BinaryIO) -> BinaryIO:
    """Return `stream`, or an in-memory copy if it is a pipe."""
    return stream if stream.seekable() else io.BytesIO(stream.read())
