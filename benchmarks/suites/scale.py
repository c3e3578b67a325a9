"""Very large problems, each in a process of its own so that its peak memory can be read."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from threadpoolctl import threadpool_limits

from benchmarks.check import StackedQP
from benchmarks.options import Options
from benchmarks.runners import validate_result
from benchmarks.timing import Runner, compare_solvers, get_peak_megabytes, time_call
from flexqp.families import FAMILIES, LARGE
from flexqp.problem import Problem
from flexqp.qp.solver import solve_qp

# Ten times the large size in the dimension that users grow. The dense families get ten times the entries.
TENFOLD: dict[str, dict[str, Any]] = {
    "random_qp": {"n": 1265, "m": 1897},
    "random_eq_qp": {"n": 1581},
    "portfolio": {"n": 50_000},
    "svm": {"m": 40_000},
    "lasso": {"m": 40_000},
    "huber": {"m": 20_000},
    "linear_ocp": {"T": 300},
    "double_integrator": {"T": 5000},
    "masses": {"T": 500},
}


def generate_banded_qp(seed: int, n: int) -> Problem:
    """Smooth a noisy signal of `n` samples, with limits on its values and its slope."""
    signal = np.sin(np.arange(n) / 50) + 0.3 * np.random.default_rng(seed).standard_normal(n)
    first_difference = sp.diags([-1.0, 1.0], [0, 1], shape=(n - 1, n), format="csc")
    second_difference = first_difference[:-1, :-1] @ first_difference
    limit = np.full(n - 1, 0.05)
    P = (sp.eye(n) + 10 * second_difference.T @ second_difference).tocsc()
    return Problem(P, -signal, first_difference, limit, lb=-0.9, ub=0.9, h_lower=-limit)


def _measure_solve(family: Callable[..., Problem], sizes: dict[str, Any], options: Options) -> tuple[float, str]:
    fields = family(options.seed, **sizes).fields()
    arrays = {key: fields.pop(key) for key in ("P", "q", "G", "h", "A", "b", "lb", "ub", "h_lower")}
    del fields
    solve = partial(time_call, partial(solve_qp, **arrays, **options.get_flexqp_settings()))
    with threadpool_limits(1):
        runner = compare_solvers([Runner("flexqp", "", solve, lambda result: "")], options.budget)["flexqp"]
    # Read before the validation, which copies the data.
    peak_megabytes = get_peak_megabytes()
    qp, result = StackedQP(Problem(**arrays)), runner.outcome
    error = validate_result(qp, result)
    counts = f"{result.factorizations:>6}  {result.method:9} {error and f'[failed: {error}] '}"
    return (
        runner.seconds,
        f"{qp.n:>10}{qp.P.nnz + qp.A.nnz + qp.G.nnz:>10}{runner.seconds:>10.3f}{peak_megabytes:>9.0f}{counts}",
    )


def run_scale(options: Options) -> None:
    """time and peak memory for a million variables, and for the families at ten times the large size"""
    pairs: dict[str, Any] = {"banded": (generate_banded_qp, {"n": 100_000}, {"n": 1_000_000})}
    pairs |= {name: (family, LARGE[name], LARGE[name] | TENFOLD[name]) for name, family in FAMILIES.items()}
    print("Peak memory is the whole process's, with Python and the caller's data.")
    print(f"{'':26}{'variables':>10}{'entries':>10}{'seconds':>10}{'peak MB':>9}{'fact':>6}  method")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (family, large, tenfold) in pairs.items():
            if options.is_selected(name):
                base, line = pool.submit(_measure_solve, family, large, options).result()
                print(f"{name + '/large':26}{line}", flush=True)
                seconds, line = pool.submit(_measure_solve, family, tenfold, options).result()
                print(f"{name + '/tenfold':26}{line}{seconds / base:.1f}x the time", flush=True)
