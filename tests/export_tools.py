"""Building and running C programs against an export, which is always named `solver`."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import flexqp

TESTS = Path(__file__).parent
STRICT_FLAGS = ("-Wall", "-Wextra", "-pedantic", "-Werror")
VALGRIND = ("valgrind", "--quiet", "--error-exitcode=99")
BASELINE_TARGET = f"{platform.machine()}-linux"  # Valgrind does not emulate every host instruction.
TARGETS = {"native": (BASELINE_TARGET,), "aarch64": ("aarch64-linux", "cortex-a72")}  # With the CPU for QEMU.


def require_tools(*names):
    if missing := [name for name in names if shutil.which(name) is None]:
        pytest.skip(f"{', '.join(missing)} is not installed")


def run_command(*command, **options):
    require_tools(*[command[0]] * isinstance(command[0], str))
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process.stdout


def build_program(directory, source, *flags, is_cross=False):
    """Compile `source` with the export in `directory`, and return the command that runs it."""
    program = directory / Path(source).stem
    compiler = ("aarch64-linux-gnu-gcc", "-static") if is_cross else ("gcc",)
    arguments = source, directory / "solver.o", "-I", directory, "-o", program, "-lm", "-pthread"
    run_command(*compiler, "-std=c99", *STRICT_FLAGS, *flags, *arguments)
    return ("qemu-aarch64", program) if is_cross else (program,)


def run_script(command, script, directory, thread_count=1):
    """Run the lines of `script` in a program that is built on replay.h. Return the replies of each thread."""
    (script_path := directory / "script.txt").write_text("\n".join(script) + "\n")
    reply_paths = [directory / f"replies{k}.jsonl" for k in range(thread_count)]
    run_command(*command, script_path, *reply_paths)
    return [[json.loads(line) for line in path.read_text().splitlines()] for path in reply_paths]


def format_arrays(arrays):
    """Return the script text for a sequence of arrays, in which None is a NULL pointer."""
    vectors = [np.empty(0) if array is None else np.ravel(array).astype(float) for array in arrays]
    return " ".join(" ".join([str(vector.size), *map(repr, vector.tolist())]) for vector in vectors)


def get_results(replies):
    assert [reply["message"] for reply in replies if reply["error"]] == []
    return [reply for reply in replies if "status" in reply]


class Export:
    """An export of `subject`, linked with the replay program in `source`."""

    def __init__(self, subject, directory, source, **keywords):
        is_cross = keywords.get("cpu") == TARGETS["aarch64"][1]
        require_tools(*(("aarch64-linux-gnu-gcc", "qemu-aarch64") if is_cross else ("gcc",)))
        flexqp.export(subject, directory, **keywords)
        self.subject, self.directory = subject, directory
        self.command = build_program(directory, source, is_cross=is_cross)

    def run(self, script, *launcher):
        return run_script((*launcher, *self.command), script, self.directory)[0]
