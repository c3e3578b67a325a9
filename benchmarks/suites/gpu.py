"""`solve_batch(device="gpu")`, from host arrays to validated solutions on the host. Compilation is not timed."""

from functools import partial
from typing import Any

import numpy as np

import flexqp
from benchmarks.check import Solution, StackedQP
from benchmarks.options import Options
from benchmarks.runners import validate_result
from benchmarks.suites.layers import create_stacked_data
from benchmarks.timing import Runner, compare_solvers, time_call
from flexqp.families import svm

DENSE = {"dense": (4096, 100), "trial": (32, 20)}  # Problems and variables.
SVM = {"svm": {"n": 200, "m": 10_000}, "trial": {"m": 100}}


def _validate_batch(problems: list[StackedQP], outcome: Any) -> str:
    """Return an error message if any of flexqp's solutions, or over 1% of a peer's, is invalid."""
    if isinstance(outcome, flexqp.BatchResult):
        errors, max_error_count = map(validate_result, problems, outcome, strict=True), 0
    else:
        x, _, y_ineq, y_eq, *_ = outcome
        solutions = map(Solution, x, np.c_[y_eq, y_ineq, np.zeros(x.shape)], strict=True)
        errors = map(StackedQP.validate_solution, problems, solutions, strict=True)
        max_error_count = len(problems) // 100
    return f"{error_count} invalid" if (error_count := sum(map(bool, errors))) > max_error_count else ""


def _create_qpax_solver(data: list[np.ndarray], options: Options) -> Any:
    import jax
    import qpax

    P, q, G, h, A, b = data
    solve = jax.jit(jax.vmap(partial(qpax.solve_qp, solver_tol=options.eps)))

    def run() -> Any:
        with jax.enable_x64(True):
            return jax.device_get(solve(P, q, A, b, G, h))

    return run


def _time_and_print(title: str, calls: dict[str, Any], validate: Any, options: Options) -> None:
    for call in calls.values():
        call()
    row = compare_solvers(
        [Runner(name, "", partial(time_call, call), validate) for name, call in calls.items()], 30 * options.budget
    )
    print(f"{title:34}{'ms':>10}{'time over ours':>16}")
    for name, runner in row.items():
        note = f"[{runner.error}]" if runner.error else ""
        note += f" {runner.outcome.stragglers.size} finished on the host" if name == "flexqp gpu" else ""
        print(f"  {name:32}{1e3 * runner.seconds:10.1f}{runner.seconds / row['flexqp gpu'].seconds:16.2f} {note}")


def run_gpu(options: Options) -> None:
    """4,096 dense problems against qpax on the same GPU, and the 10,000-variable SVM (--only trial: tiny ones)"""
    import jax

    device, settings = jax.devices()[0], options.get_flexqp_settings()
    print(f"Device: {device.device_kind}")
    for case, (count, n) in DENSE.items():
        if options.is_selected(case) and (case != "trial" or options.only):
            data = create_stacked_data(options.seed, count, n)
            solve = partial(flexqp.solve_batch, *data, **settings)
            calls = {"flexqp gpu": partial(solve, device=device), "flexqp cpu": solve}
            if options.peers and (device.platform != "cpu" or case == "trial"):  # At full size it can hang on a CPU.
                calls["qpax"] = _create_qpax_solver(data, options)
            problems = [StackedQP(flexqp.Problem(*arrays)) for arrays in zip(*data, strict=True)]
            _time_and_print(f"{count} x {n} variables", calls, partial(_validate_batch, problems), options)
    for case, sizes in SVM.items():
        if options.is_selected(case) and (case != "trial" or options.only):
            problem = svm(options.seed, **sizes)
            solve = partial(flexqp.solve_batch, **problem.fields(), **settings)
            calls = {"flexqp gpu": partial(solve, device=device, kkt="cg"), "flexqp cpu": solve}
            _time_and_print(
                f"SVM of {problem.n} variables", calls, partial(_validate_batch, [StackedQP(problem)]), options
            )
