import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core import config, event

import flexqp
from flexqp._jit import cache, calls, clock, precompile, sources
from flexqp._jit.targets import PORTABLE_TARGETS, list_compatible_targets

SOURCE = """
from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import builder, entry

@builder
def get_first(vector):
    if vector.size == 0:
        raise ValueError("size", vector.size)
    return vector[0]

@entry
def scale_first(vector: Vector, factor: float) -> float:
    return {} * factor * get_first(vector)
"""


def clear_memoized_results():
    for function in (cache.find_bundled_target, cache._list_cache_directories, cache._describe_toolchain):
        function.cache_clear()


@pytest.fixture
def import_entry(tmp_path, monkeypatch):
    """Return a function that imports a module again, as a new process would, and returns its entry."""
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr(calls, "ENTRIES", [])
    monkeypatch.setattr(cache, "BUNDLE_DIRECTORY", tmp_path / "bundle")
    monkeypatch.setattr(cache, "user_cache_dir", lambda *arguments, **keywords: tmp_path / "user")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_entry(coefficient=2):
        (path := tmp_path / "cached_module.py").write_text(SOURCE.format(coefficient))
        for function in (sources.compute_source_digest, sources._scan_module):
            function.cache_clear()
        clear_memoized_results()
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.scale_first

    yield import_entry
    clear_memoized_results()


def call_compiles(function, expected=6.0, factor=3.0):
    """Check the result of a call, and return True if it compiled anything."""
    with event.install_recorder("numba:compile") as recorder:
        assert function(np.ones(1), factor) == expected
    return bool(recorder.buffer)


def reject_writes(monkeypatch):
    def raise_read_only(path, content):
        raise OSError(30, "Read-only file system", str(path))

    monkeypatch.setattr(cache, "write_atomically", raise_read_only)


def test_a_read_only_cache_is_used(import_entry, monkeypatch):
    assert call_compiles(import_entry())
    reject_writes(monkeypatch)
    assert not call_compiles(import_entry())


def test_compiled_and_loaded_code_raise_the_same_exception(import_entry):
    for _ in range(2):
        with pytest.raises(ValueError, match="'size', 0"):
            import_entry()(np.empty(0), 1.0)


def test_an_int_in_place_of_a_float_does_not_compile(import_entry):
    import_entry().link()
    assert not call_compiles(import_entry(), factor=3)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data)), lambda data: data[::-1]],
    ids=["empty", "truncated", "zeroed", "reversed"],
)
def test_a_damaged_file_is_rebuilt(import_entry, tmp_path, damage):
    import_entry().link()
    (path,) = tmp_path.rglob("*.nbi")
    path.write_bytes(damage(path.read_bytes()))
    assert call_compiles(import_entry())
    assert not call_compiles(import_entry())


def test_changed_source_is_recompiled_and_old_versions_are_removed(import_entry, tmp_path):
    for coefficient in range(cache.MAX_VERSION_COUNT + 1):
        assert call_compiles(import_entry(coefficient), 3.0 * coefficient)
    assert len(list(tmp_path.rglob("*.nbi"))) == cache.MAX_VERSION_COUNT
    assert not call_compiles(import_entry(coefficient), 3.0 * coefficient)


@pytest.mark.parametrize("package", [cache.numba, cache.llvmlite], ids=lambda package: package.__name__)
def test_code_from_another_toolchain_is_ignored(import_entry, monkeypatch, package):
    import_entry().link()
    monkeypatch.setattr(package, "__version__", "0.0.1")
    assert call_compiles(import_entry())


def test_the_user_directory_replaces_an_unwritable_one(import_entry, tmp_path):
    (tmp_path / "__pycache__").touch()
    assert call_compiles(import_entry())
    assert not call_compiles(import_entry())
    assert len(list((tmp_path / "user").iterdir())) == 1


def test_no_directory_is_created_without_a_home(import_entry, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "user_cache_dir", lambda *arguments, **keywords: "~/.cache/flexqp")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "__pycache__").touch()
    assert call_compiles(import_entry())
    assert list(tmp_path.rglob("*.nbi")) == []


def test_warmup_fails_if_no_directory_is_writable(import_entry, monkeypatch):
    reject_writes(monkeypatch)
    with pytest.raises(OSError, match="Set NUMBA_CACHE_DIR"):
        precompile._compile_entry(import_entry(), None)


def test_a_bundle_is_used_only_for_a_compatible_target(import_entry, tmp_path):
    precompile._compile_entry(import_entry(), tmp_path / "bundle")
    shutil.rmtree(tmp_path / "__pycache__")
    assert not call_compiles(import_entry())
    (tmp_path / "bundle" / cache.get_host_target()).rename(tmp_path / "bundle" / "other-processor")
    assert call_compiles(import_entry())


def test_a_processor_gets_the_levels_that_it_supports():
    v3_features = PORTABLE_TARGETS["x86-64-v3"]
    assert list_compatible_targets("haswell", v3_features + ",-avx512f")[1:] == ["x86-64-v3", "x86-64-v2"]
    assert list_compatible_targets("knl", v3_features + ",+avx512f,-avx512vl")[1:] == ["x86-64-v3", "x86-64-v2"]
    assert list_compatible_targets("haswell", v3_features.replace("+fma", "-fma"))[1:] == ["x86-64-v2"]
    assert list_compatible_targets("cortex-a72", "+neon")[1:] == []
    assert list_compatible_targets("x86-64-v3", v3_features) == ["x86-64-v3", "x86-64-v2"]


def test_preloading_never_compiles(import_entry):
    (function := import_entry()).preload()
    assert function.signatures == []
    function.link()
    (function := import_entry()).preload()
    assert len(function.signatures) == 1


def test_processes_can_compile_at_the_same_time(import_entry, tmp_path, monkeypatch):
    import_entry()
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(flexqp.__file__).parents[1]))
    command = [sys.executable, "-c", "import cached_module; cached_module.scale_first.link()"]
    processes = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert not call_compiles(import_entry())


def test_linking_does_not_count_against_the_time_limit(monkeypatch):
    """The clock is simulated, and each call of the driver links for longer than the limit."""
    current_time = [0.0]
    monkeypatch.setattr(clock, "perf_counter", lambda: current_time[0])

    def simulate_linking(driver):
        with clock.exclude_from_time_limits(), clock.exclude_from_time_limits():
            current_time[0] += 100.0

    def simulate_solving(driver):
        current_time[0] += 100.0

    for callback, expected_status in ((simulate_linking, "optimal"), (simulate_solving, "time_limit")):
        solver = flexqp.Solver(flexqp.families.svm(0), time_limit=1.0)
        assert solver.solve_with_callback(callback, pauses_each_round=True).status == expected_status
