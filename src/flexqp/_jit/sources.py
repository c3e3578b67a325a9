"""Digests of source files. They key the cache, so that a change in a callee's module invalidates its callers."""

import functools
import hashlib
import re
import sys
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_STATEMENT = re.compile(rb"\nfrom (flexqp[\w.]*) import (\([^)]*\)|.*)")


def _get_source_path(module_name: str) -> Path:
    path = PACKAGE_DIRECTORY.parent / (module_name.replace(".", "/") + ".py")
    if module_name.partition(".")[0] == "flexqp":
        return path
    return Path(getattr(sys.modules.get(module_name), "__file__", None) or path)  # A test or a benchmark.


@functools.cache
def _list_submodules(package_name: str) -> frozenset[str]:
    directory = PACKAGE_DIRECTORY.parent / package_name.replace(".", "/")
    return frozenset(path.stem for path in directory.glob("*.py"))


@functools.cache
def _scan_module(module_name: str) -> tuple[bytes, set[str]]:
    """Return the digest of a module's source, and the flexqp modules that it imports. A package counts as empty."""
    path = _get_source_path(module_name)
    if not path.is_file():
        return b"", set()
    source, imported_modules = path.read_bytes(), set()
    for parent_bytes, names in _IMPORT_STATEMENT.findall(b"\n" + source):
        parent = parent_bytes.decode()
        submodules = _list_submodules(parent).intersection(re.findall(r"\w+", names.decode()))
        imported_modules |= {parent, *(f"{parent}.{name}" for name in submodules)}
    return hashlib.sha256(source).digest(), imported_modules


@functools.cache
def compute_source_digest(module_name: str) -> str:
    """Return a digest of a module and of the flexqp modules that it imports, directly or indirectly."""
    visited: set[str] = set()
    pending = {module_name}
    while pending:
        visited.add(name := pending.pop())
        pending |= _scan_module(name)[1] - visited
    return hashlib.sha256(b"".join(_scan_module(name)[0] for name in sorted(visited))).hexdigest()[:16]
