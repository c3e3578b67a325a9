import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import flexqp
from flexqp._jit import precompile
from flexqp._jit.calls import ENTRIES
from flexqp._jit.decorators import entry


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(flexqp.__file__).parents[1])}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def list_package_entries():
    for module_name in precompile.list_entry_modules():
        importlib.import_module(module_name)
    return [function for function in ENTRIES if function.py_func.__module__.startswith("flexqp.")]


@pytest.fixture(scope="module")
def warmup_output():
    return run_python("-m", "flexqp", "warmup")


def test_warmup_stores_every_entry(warmup_output):
    assert "kernels are ready" in warmup_output
    assert [function.slot_symbol for function in list_package_entries() if function.file_cache.read() is None] == []


def test_no_path_compiles_and_no_solve_loads_after_warmup(warmup_output):
    run_python(Path(__file__).with_name("solver_paths.py"))


def test_entries_can_be_imported_without_optional_packages():
    """The build has only the required dependencies."""
    program = """
import sys
sys.modules.update(dict.fromkeys(["casadi", "jax", "optax", "torch", "cvxpy", "matplotlib"]))
from flexqp._jit import precompile
for module_name in precompile.list_entry_modules():
    precompile._import_module(module_name)
print("flexqp.control.filter_policy" in sys.modules)
"""
    assert run_python("-c", program) == "True\n"


def test_an_entry_without_numba_annotations_is_reported():
    @entry
    def return_argument(value: object) -> object:
        return value

    with pytest.raises(TypeError, match="return_argument needs an annotation"):
        precompile._compile_entry(return_argument, None)
