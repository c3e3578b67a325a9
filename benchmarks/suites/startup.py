"""The wall time of whole processes, with and without compiled kernels on disk, and the latency of a first solve."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.options import Options
from benchmarks.timing import time_call

_IMPORTS = "import time, numpy as np, flexqp; from flexqp.families import *\n"
_CONTROL_IMPORTS = "import casadi as ca; from flexqp.control import MPC, OCP\n"
_FIRST_ANSWER_PROGRAMS = {
    "dense": "flexqp.solve(random_qp(0))",
    "sparse": "flexqp.solve(lasso(0))",
    "infeasible": "flexqp.solve(make_infeasible(random_qp(0), 0))",
    "interior": "flexqp.solve(random_qp(0), method='interior')",
    "batch": "flexqp.solve_batch(np.eye(2), np.ones((100, 2)), lb=0)",
    "sqp": _CONTROL_IMPORTS + "x = ca.SX.sym('x', 2); flexqp.SQP({'x': x, 'f': ca.sumsqr(ca.sin(x - 1))}).solve()",
    "mpc": _CONTROL_IMPORTS
    + "MPC(OCP(lambda s, u: s + ca.sin(u), n_states=1, n_inputs=1, horizon=20, stage_cost=lambda s, u: s**2)).step(1)",
}
_FIRST_INFEASIBLE_PROGRAM = """
solver = flexqp.Solver(flexqp.Problem(np.eye(3), np.zeros(3), A=[[1, 1, 0], [1, 0, 1]], b=[0.1, 0.2], lb=-1, ub=1))
durations = []
for b in 100 * [[0.1, 0.2]] + 10 * [[5, 0.2]]:
    solver.update(b=b)
    durations.append(1e6 * solver.solve().solve_time)
print(f"first infeasible solve {durations[100]:.0f} us, later ones {np.median(durations[101:]):.0f} us")
"""


def _time_python(cache_directory: Path, label: str, *arguments: str) -> None:
    def count_cached_kernels() -> int:
        return len(list(cache_directory.rglob("*.nbi")))

    environment = os.environ | dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"), str(cache_directory))
    initial_count = count_cached_kernels()
    seconds, _ = time_call(partial(subprocess.run, [sys.executable, *arguments], env=environment, check=True))
    print(f"{label:26}{seconds:8.2f} s, {count_cached_kernels() - initial_count} kernels compiled", flush=True)


def run_startup(options: Options) -> None:
    """The first answer with an empty cache, `flexqp warmup`, and then the first answer of a process by each path"""
    with tempfile.TemporaryDirectory() as name:
        empty_directory, directory = Path(name, "empty"), Path(name, "populated")
        if options.is_selected("empty"):
            _time_python(empty_directory, "dense, empty cache", "-c", _IMPORTS + _FIRST_ANSWER_PROGRAMS["dense"])
        _time_python(directory, "warmup, empty cache", "-m", "flexqp", "warmup")
        for case, program in (_FIRST_ANSWER_PROGRAMS | {"loop": _FIRST_INFEASIBLE_PROGRAM}).items():
            if options.is_selected(case):
                _time_python(directory, f"{case}, new process", "-c", _IMPORTS + program)
