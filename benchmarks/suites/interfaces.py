"""The same program with only the solver changed: through CVXPY, and through OSQP's interface."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.baseline_solvers import OSQP
from benchmarks.cases import generate_cases
from benchmarks.check import Solution, StackedQP
from benchmarks.options import Options
from benchmarks.timing import Runner, compare_solvers, time_call

UPDATE_COUNT = 4  # Re-solves in one timed run.


def _perturb_problem(qp: StackedQP, seed: int) -> list[StackedQP]:
    """Return versions of the problem whose q and b differ by a few percent."""
    rng = np.random.default_rng(seed)

    def add_noise(vector: np.ndarray) -> np.ndarray:
        return vector * (1 + 0.02 * rng.standard_normal(vector.size))

    return [
        StackedQP(qp.problem.replace(q=add_noise(qp.q), b=add_noise(qp.b) if qp.p else None))
        for _ in range(UPDATE_COUNT)
    ]


class _CVXPYProgram:
    def __init__(self, qp: StackedQP, solver: Any, settings: dict[str, Any], parametric: bool) -> None:
        import cvxpy as cp

        self.qp, self.solver, self.settings, self.x = qp, solver, settings, cp.Variable(qp.n)
        self.q, self.b = (cp.Parameter(v.size, value=v) if parametric and v.size else v for v in (qp.q, qp.b))
        lower_indices, upper_indices, x = np.flatnonzero(np.isfinite(qp.lb)), np.flatnonzero(np.isfinite(qp.ub)), self.x
        blocks = [
            (np.arange(qp.p), 1, lambda: qp.A @ x == self.b),
            (qp.p + np.arange(qp.m), 1, lambda: qp.G @ x <= qp.h),
            (qp.p + qp.m + lower_indices, -1, lambda: x[lower_indices] >= qp.lb[lower_indices]),
            (qp.p + qp.m + upper_indices, 1, lambda: x[upper_indices] <= qp.ub[upper_indices]),
        ]
        self.blocks = [(rows, sign, constraint()) for rows, sign, constraint in blocks if rows.size]
        cost = 0.5 * cp.quad_form(x, qp.P, assume_PSD=True) + self.q @ x
        self.model = cp.Problem(cp.Minimize(cost), [constraint for *_, constraint in self.blocks])

    def solve(self, updated: StackedQP | None = None) -> None:
        if updated is not None:
            self.q.value = updated.q
            if updated.p:
                self.b.value = updated.b
        with warnings.catch_warnings(action="ignore"):
            self.model.solve(solver=self.solver, **self.settings)

    def get_solution(self) -> Solution:
        y = np.zeros(self.qp.l.size)
        for rows, sign, constraint in self.blocks:
            y[rows] += sign * constraint.dual_value
        return Solution(self.x.value, y)


class _OSQPProgram:
    def __init__(self, qp: StackedQP, module: Any, options: Options, parametric: bool) -> None:
        self.peer, self.module, self.qp = OSQP(qp, options), module, qp
        self.peer.settings["time_limit"] = options.time_limit

    def solve(self, updated: StackedQP | None = None) -> None:
        if updated is None:
            self.model = self.module.OSQP(algebra="builtin")
            self.model.setup(*self.peer.data, **self.peer.settings)
        else:
            self.model.update(q=updated.q, l=updated.l[self.peer.rows], u=updated.u[self.peer.rows])
        self.result = self.model.solve(raise_error=False)

    def get_solution(self) -> Solution:
        return self.peer.get_solution(self.result)


def _time_first_solve(create_program: Callable[..., Any]) -> tuple[float, list[Solution]]:
    program = create_program(parametric=False)
    return time_call(program.solve)[0], [program.get_solution()]


def _time_resolves(program: Any, versions: list[StackedQP]) -> tuple[float, list[Solution]]:
    runs = [(time_call(program.solve, version)[0], program.get_solution()) for version in versions]
    return statistics.mean(seconds for seconds, _ in runs), [solution for _, solution in runs]


def _validate_solutions(versions: list[StackedQP], solutions: list[Solution]) -> str:
    return next(filter(None, map(StackedQP.validate_solution, versions, solutions, strict=True)), "")


def _generate_runners(factories: dict[str, Any], qp: StackedQP, versions: list[StackedQP] | None) -> Iterator[Runner]:
    for name, create_program in factories.items():
        if versions is None:
            yield Runner(
                name, "", partial(_time_first_solve, partial(create_program, qp)), partial(_validate_solutions, [qp])
            )
        else:
            (program := create_program(qp, parametric=True)).solve()
            yield Runner(name, "", partial(_time_resolves, program, versions), partial(_validate_solutions, versions))


def _compare_programs(factories: dict[str, Any], options: Options) -> None:
    """A peer's time counts even if its solution is invalid, which can only favour the peer."""
    factories = {
        name: create_program for name, create_program in factories.items() if name in ("flexqp", *options.peers)
    }
    print(f"{'ms at ' + format(options.eps, 'g'):34}", *(f"{name:>9}" for name in factories), f"{'ratio':>7}")
    ratios: dict[str, list[float]] = {"first": [], "again": []}
    for (case, qp), kind in ((case, kind) for case in generate_cases(options) for kind in ratios):
        row = compare_solvers(
            _generate_runners(factories, qp, _perturb_problem(qp, options.seed) if kind == "again" else None),
            options.budget,
        )
        fastest = min((runner.seconds for name, runner in row.items() if name != "flexqp"), default=np.nan)
        ratios[kind].append(fastest / row["flexqp"].score)
        errors = [f"[{runner.solver}: {runner.error}]" for runner in row.values() if runner.error]
        times = (f"{1e3 * runner.seconds:9.3f}" for runner in row.values())
        print(f"{f'{case}/{kind}':34}", *times, f"{ratios[kind][-1]:7.2f}", *errors, flush=True)
    for kind, values in ratios.items():
        if values:
            print(f"{kind}: {np.exp(np.log(values).mean()):.2f}x the fastest peer; minimum {min(values):.2f}x")


def run_cvxpy(options: Options) -> None:
    """problem.solve in CVXPY, first and after a change of parameters, against OSQP and Clarabel"""
    from flexqp.interop.cvxpy import FLEXQP

    eps = options.eps
    solvers = {
        "flexqp": (FLEXQP(), options.get_flexqp_settings()),
        "osqp": ("OSQP", {"eps_abs": eps, "eps_rel": eps, "polishing": False}),
        "clarabel": ("CLARABEL", {"tol_gap_abs": eps, "tol_gap_rel": eps, "tol_feas": eps, "max_threads": 1}),
    }
    _compare_programs(
        {name: partial(_CVXPYProgram, solver=s, settings=settings) for name, (s, settings) in solvers.items()}, options
    )


def run_dropin(options: Options) -> None:
    """an OSQP program, with set-up and after an update, on our drop-in and on OSQP"""
    import osqp

    from flexqp.interop import osqp as drop_in

    modules = {"flexqp": drop_in, "osqp": osqp}
    _compare_programs(
        {name: partial(_OSQPProgram, module=module, options=options) for name, module in modules.items()}, options
    )


def run_cvxpy_nlp(options: Options) -> None:
    """the NLP tests in CVXPY's wheel, with flexqp in IPOPT's place"""
    from benchmarks.upstream_tests import run_cvxpy_nlp_tests

    outcomes = run_cvxpy_nlp_tests("**/test_*.py")
    print(f"{len(outcomes.passed)} of {len(outcomes.passed) + len(outcomes.failed)} tests pass.")
