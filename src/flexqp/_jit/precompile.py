"""The compilation of every entry of the package on all cores, for `flexqp warmup` and for the build."""

import gc
import importlib
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

from flexqp._jit.cache import add_checksum, get_host_target
from flexqp._jit.calls import ENTRIES, Entry
from flexqp._jit.sources import PACKAGE_DIRECTORY
from flexqp._jit.targets import PORTABLE_TARGETS
from flexqp._util.system_memory import get_memory_limit

MAX_WORKER_COUNT = 16  # The slowest module takes about a tenth of the total time.
_BYTES_PER_WORKER = 700e6
_GC_THRESHOLD = 200_000  # With Python's default, garbage collection takes 5% of the time.


def list_entry_modules() -> list[str]:
    """Return the names of the package's modules that define entries, with the largest source file first."""
    paths = [path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")) if b"\n@entry" in path.read_bytes()]
    paths.sort(key=lambda path: -path.stat().st_size)
    names = [".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts) for path in paths]
    return [*names, "flexqp._jit.record"]  # It creates the accessors of the other modules' records.


def _import_module(module_name: str) -> None:
    """Import a module, even if the `__init__` of its subpackage needs an optional dependency that is absent."""
    try:
        importlib.import_module(module_name)
    except ModuleNotFoundError:
        subpackage_name = ".".join(module_name.split(".")[:2])
        if subpackage_name in sys.modules or (spec := importlib.util.find_spec(subpackage_name)) is None:
            raise
        sys.modules[subpackage_name] = importlib.util.module_from_spec(spec)
        importlib.import_module(module_name)


def _initialize_worker() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    sys.stderr = None  # The parent reports the progress and any exception.


def _compile_entry(function: Entry, bundle_directory: Path | None) -> None:
    name = f"{function.py_func.__module__}.{function.__name__}"
    if not function.is_annotated:
        raise TypeError(f"The entry {name} needs an annotation with a Numba type for each parameter and its result.")
    if (content := function.file_cache.read()) is None:
        function.link()
        content = function.file_cache.read()
    if content is None:
        directories = " or ".join(map(str, function.file_cache.list_directories()))
        raise OSError(f"Cannot store {name} in {directories}. Set NUMBA_CACHE_DIR to a writable directory.")
    if bundle_directory is not None:
        path = bundle_directory / get_host_target() / function.file_cache.get_file_name(get_host_target())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(add_checksum(content))


def _compile_module(module_name: str, imported_modules: list[str], bundle_directory: Path | None) -> int:
    for name in imported_modules:
        _import_module(name)
    functions = [function for function in ENTRIES if function.py_func.__module__ == module_name]
    for function in functions:
        _compile_entry(function, bundle_directory)
    return len(functions)


def get_worker_count() -> int:
    memory_limit = get_memory_limit()
    max_count = MAX_WORKER_COUNT if memory_limit is None else int(memory_limit / _BYTES_PER_WORKER)
    return max(1, min(os.process_cpu_count() or 1, max_count, MAX_WORKER_COUNT))


def compile_modules(module_names: list[str], bundle_directory: Path | None = None) -> Iterator[int]:
    """Compile those entries of the modules that no file holds, and yield the number of entries of each module.

    With `bundle_directory`, also copy their files to its subdirectory for the host's target.
    """
    context = multiprocessing.get_context("spawn")  # Numba reads its target from the environment on import.
    with ProcessPoolExecutor(get_worker_count(), context, _initialize_worker) as pool:
        yield from pool.map(_compile_module, module_names, repeat(module_names), repeat(bundle_directory))


def build_bundle(bundle_directory: Path, is_portable: bool) -> None:
    """Write every entry to `bundle_directory`, for each of `PORTABLE_TARGETS` or else for the host."""
    for target in PORTABLE_TARGETS if is_portable else ["this processor"]:
        if is_portable:
            os.environ.update(NUMBA_CPU_NAME=target, NUMBA_CPU_FEATURES=PORTABLE_TARGETS[target])
        print(f"Compiling the kernels of flexqp for {target} in {get_worker_count()} processes.", flush=True)
        sum(compile_modules(list_entry_modules(), bundle_directory))
