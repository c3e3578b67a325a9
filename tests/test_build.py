"""The build backend, on a package whose compiler is a stub. scripts/check-install runs it with the real one."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numba
import pytest

ROOT = Path(__file__).parents[1]
WORKING_COMPILER = """
def build_bundle(directory, is_portable):
    (directory / "target").mkdir()
    (directory / "target" / "kernel.nbi").write_text(str(is_portable))
"""
FAILING_COMPILER = "def build_bundle(directory, is_portable): raise TypeError('invalid kernel')"
KERNEL_PATH = "flexqp/_kernels/target/kernel.nbi"


def run_backend(directory, hook_name, compiler, mode=""):
    for name in ("pyproject.toml", "README.md", "LICENSE", "scripts/build_backend.py"):
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    (directory / "src/flexqp/_jit").mkdir(parents=True, exist_ok=True)
    (directory / "src/flexqp/__init__.py").touch()
    (directory / "src/flexqp/_jit/precompile.py").write_text(compiler)
    command = [sys.executable, "-c", f"import build_backend; print(build_backend.{hook_name}('dist'))"]
    environment = os.environ | {"PYTHONPATH": str(directory / "scripts"), "FLEXQP_KERNELS": mode}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def build_wheel(directory, *arguments):
    process = run_backend(directory, *arguments)
    assert process.returncode == 0, process.stderr
    name = process.stdout.strip()
    with zipfile.ZipFile(directory / "dist" / name) as wheel:
        return name, {path: wheel.read(path).decode() for path in wheel.namelist()}


def test_a_wheel_holds_the_kernels_of_the_host(tmp_path):
    name, files = build_wheel(tmp_path, "build_wheel", WORKING_COMPILER)
    assert files[KERNEL_PATH] == "False" and not name.endswith("any.whl")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="It is built on x86-64 Linux.")
def test_a_portable_wheel_requires_the_numba_that_built_it(tmp_path):
    name, files = build_wheel(tmp_path, "build_wheel", WORKING_COMPILER, "portable")
    assert files[KERNEL_PATH] == "True" and name.endswith("manylinux_2_28_x86_64.whl")
    (metadata,) = (content for path, content in files.items() if path.endswith("/METADATA"))
    assert f"Requires-Dist: numba=={numba.__version__}\n" in metadata


@pytest.mark.parametrize(("hook_name", "mode"), [("build_editable", ""), ("build_wheel", "none")])
def test_other_builds_do_not_compile(tmp_path, hook_name, mode):
    name, files = build_wheel(tmp_path, hook_name, FAILING_COMPILER, mode)
    assert KERNEL_PATH not in files and name.endswith("py3-none-any.whl")


@pytest.mark.parametrize(
    ("mode", "messages"), [("host", ["invalid kernel", "FLEXQP_KERNELS=none"]), ("all", ["must be one of", "'all'"])]
)
def test_a_failed_build_names_the_cause_and_leaves_no_wheel(tmp_path, mode, messages):
    process = run_backend(tmp_path, "build_wheel", FAILING_COMPILER, mode)
    assert process.returncode != 0 and all(message in process.stderr for message in messages)
    assert list(tmp_path.rglob("*.whl")) == []
