"""The build backend: Hatchling, and a hook that compiles the kernels into the wheel.

The environment variable FLEXQP_KERNELS selects the processors to compile for. See docs/deployment.md.
"""

import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import hatchling.build
from hatchling.build import *  # noqa: F403
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import sys_tags

KERNEL_MODES = ("host", "portable", "none")
PORTABLE_PLATFORM = "manylinux_2_28_x86_64"  # That of Numba's wheels.

_BUILD_PROGRAM = """
import pathlib, sys
from flexqp._jit.precompile import build_bundle
build_bundle(pathlib.Path(sys.argv[1]), sys.argv[2] == "portable")
"""


def get_kernel_mode() -> str:
    mode = os.environ.get("FLEXQP_KERNELS") or "host"
    if mode not in KERNEL_MODES:
        raise ValueError(f"FLEXQP_KERNELS must be one of {', '.join(KERNEL_MODES)}, got {mode!r}.")
    if mode == "portable" and (host := (sys.platform, platform.machine())) != ("linux", "x86_64"):
        raise ValueError(f"FLEXQP_KERNELS=portable needs Linux on x86_64, got {' on '.join(host)}.")
    return mode


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    """Compiling imports the package, so it needs the run-time dependencies. An editable install does not."""
    requirements = hatchling.build.get_requires_for_build_wheel(config_settings)
    if get_kernel_mode() == "none":
        return requirements
    return requirements + tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["dependencies"]


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or (mode := get_kernel_mode()) == "none":
            return
        self._bundle_directory = tempfile.TemporaryDirectory()  # It is removed with the hook, also after an error.
        command = [sys.executable, "-c", _BUILD_PROGRAM, self._bundle_directory.name, mode]
        if exit_code := subprocess.run(command, cwd=Path(self.root, "src")).returncode:
            raise RuntimeError(
                f"Compiling the kernels failed with exit code {exit_code}; the cause is printed above. "
                "Set FLEXQP_KERNELS=none to install without them, and compile on first use."
            )
        build_data["force_include"][self._bundle_directory.name] = "flexqp/_kernels"
        build_data["pure_python"], build_data["infer_tag"] = False, True
        if mode == "portable":
            tag = next(iter(sys_tags()))
            build_data["tag"] = f"{tag.interpreter}-{tag.abi}-{PORTABLE_PLATFORM}"
            # Other versions ignore the kernels, and a wheel can be installed long after it is built.
            build_data["dependencies"] += [
                f"{name}=={importlib.metadata.version(name)}" for name in ("numba", "llvmlite")
            ]
