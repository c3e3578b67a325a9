"""The files that hold compiled entries: those that were built with the package, and those compiled on demand.

A file's name is a digest of all that its code depends on, so a file is never updated and needs no lock.
"""

import contextlib
import functools
import hashlib
import importlib.machinery
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import config
from numba.misc.appdirs import user_cache_dir

from flexqp._jit.sources import PACKAGE_DIRECTORY, compute_source_digest
from flexqp._jit.targets import list_host_targets
from flexqp._util.atomic_write import write_atomically

BUNDLE_DIRECTORY = PACKAGE_DIRECTORY / "_kernels"  # The build creates it, with a subdirectory for each target.
MAX_VERSION_COUNT = 3  # Of one entry in one directory. Installations of different releases can share a directory.
_CHECKSUM_SIZE = 4


@functools.cache
def get_host_target() -> str:
    """Return the name of the target that this process compiles for."""
    return list_host_targets()[0]


@functools.cache
def find_bundled_target() -> str | None:
    """Return the best target that the package was built for and that the host can run."""
    return next((target for target in list_host_targets() if (BUNDLE_DIRECTORY / target).is_dir()), None)


@functools.cache
def _describe_toolchain() -> str:
    versions = importlib.machinery.EXTENSION_SUFFIXES[0], numba.__version__, llvmlite.__version__
    return str((versions, int(config.OPT), bool(config.BOUNDSCHECK)))


@functools.cache
def _list_cache_directories(source_path: str) -> tuple[Path, ...]:
    primary = Path(config.CACHE_DIR, "flexqp") if config.CACHE_DIR else Path(source_path).parent / "__pycache__"
    user_directory = Path(user_cache_dir("flexqp", appauthor=False))
    return (primary, user_directory) if user_directory.is_absolute() else (primary,)  # "~" stays if there is no home.


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_SIZE)


def add_checksum(content: bytes) -> bytes:
    """Return the bytes of a file that holds `content`."""
    return _compute_checksum(content) + content


class EntryCache:
    """The files of one function. `variant` is empty for its annotated signature, and otherwise names the signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        self._is_local = "<locals>" in function.__qualname__  # Its name does not determine its code, so it has no file.
        self._source_path = function.__code__.co_filename
        self._source_digest = compute_source_digest(function.__module__)  # Now, because the files can change later.

    def get_file_name(self, target: str, variant: str = "") -> str:
        configuration_digest = hashlib.sha256(f"{_describe_toolchain()}{target}{variant}".encode()).hexdigest()[:12]
        return f"{self._name}-{configuration_digest}-{self._source_digest}.nbi"

    def _generate_cache_paths(self, variant: str) -> Iterator[Path]:
        file_name = self.get_file_name(get_host_target(), variant)
        return (directory / file_name for directory in self.list_directories())

    def _generate_paths(self, variant: str) -> Iterator[Path]:
        if (target := find_bundled_target()) is not None:
            yield BUNDLE_DIRECTORY.joinpath(target, self.get_file_name(target, variant))
        yield from self._generate_cache_paths(variant)

    def read(self, variant: str = "") -> bytes | None:
        """Return the content of the first file that is readable and intact, or None."""
        for path in self._generate_paths(variant):
            with contextlib.suppress(OSError), path.open("rb") as file:
                checksum, content = file.read(_CHECKSUM_SIZE), file.read()
                if content and checksum == _compute_checksum(content):
                    return content
        return None

    def write(self, content: bytes, variant: str = "") -> None:
        """Write to the first directory that accepts the file. If none does, the next process compiles again."""
        for path in self._generate_cache_paths(variant):
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, add_checksum(content))
                _remove_old_versions(path)
                return

    def list_directories(self) -> tuple[Path, ...]:
        """Return the directories that `write` tries."""
        return () if self._is_local else _list_cache_directories(self._source_path)


def _remove_old_versions(path: Path) -> None:
    with contextlib.suppress(OSError):  # Another process can remove them at the same time.
        others = set(path.parent.glob(path.name.rpartition("-")[0] + "-*.nbi")) - {path}
        for other in sorted(others, key=lambda other: -other.stat().st_mtime_ns)[MAX_VERSION_COUNT - 1 :]:
            other.unlink()
