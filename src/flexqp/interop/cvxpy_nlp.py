"""CVXPY's interface for nonlinear solvers: SQP on CVXPY's sparse derivative oracles."""

import dataclasses
import warnings
from time import perf_counter
from typing import Any

import cvxpy.settings as keys
import numpy as np
import scipy.sparse as sp
from cvxpy.reductions.solution import Solution, failure_solution
from cvxpy.reductions.solvers.nlp_solvers.nlp_solver import NLPsolver, Oracles

from flexqp._jit.arrays import Vector
from flexqp.interop.cvxpy_qp import CVXPY_STATUSES, INACCURATE_TOLERANCE, SOLVER_NAME, SolverMetadata, convert_errors
from flexqp.nlp.models.base import Model, Pattern, create_block_pattern, get_pattern
from flexqp.nlp.result import SQPResult
from flexqp.nlp.settings import SETTING_NAMES, SQPSettings
from flexqp.nlp.solver import SQPSolver
from flexqp.result import Status

_BEST_OF_KEY = "all_objs_from_best_of"  # CVXPY adds this entry to the dict that `solve_via_data` returns.


def _create_pattern(rows: Any, columns: Any, shape: tuple[int, int]) -> tuple[Pattern, Any]:
    """Return the CSR pattern of these coordinates, and the index of each coordinate in it."""
    flat_indices, value_indices = np.unique(np.asarray(rows, np.int64) * shape[1] + columns, return_inverse=True)
    return get_pattern(sp.coo_array((np.ones(flat_indices.size), divmod(flat_indices, shape[1])), shape)), value_indices


class _OracleModel(Model):
    """Copies the values of CVXPY's oracles, which are in coordinate format, into the arrays of `Model`."""

    def __init__(self, oracles: Any, n: int, m: int) -> None:
        self.oracles = oracles
        rows, columns = oracles.jacobianstructure()
        jacobian_pattern, self._jacobian_indices = _create_pattern(rows, columns, (m, n))
        if oracles.use_hessian:
            rows, columns = oracles.hessianstructure()  # The lower triangle.
            self._off_diagonal, diagonal = np.flatnonzero(rows != columns), np.arange(n)
            all_rows = np.r_[rows, columns[self._off_diagonal], diagonal]
            all_columns = np.r_[columns, rows[self._off_diagonal], diagonal]
            hessian_pattern, indices = _create_pattern(all_rows, all_columns, (n, n))
            self._hessian_indices = indices[:-n]
        else:
            hessian_pattern = create_block_pattern(np.zeros(n, np.uint32))
        super().__init__(jacobian_pattern, hessian_pattern)

    def compute_values(self) -> None:
        x = self.point[: self.n]
        self.objective[0] = self.oracles.objective(x)
        self.point[self.n :] = self.oracles.constraints(x)

    def compute_derivatives(self) -> None:
        x = self.point[: self.n]
        self.gradient[:] = self.oracles.gradient(x)
        self.jacobian[:] = np.bincount(self._jacobian_indices, self.oracles.jacobian(x), self.jacobian.size)
        if self.oracles.use_hessian:
            values = self.oracles.hessian(x, self.multipliers, self.objective_weight[0])
            both_triangles = np.concatenate([values, values[self._off_diagonal]])
            self.hessian[:] = np.bincount(self._hessian_indices, both_triangles, self.hessian.size)


def _create_settings(options: dict[str, Any], verbose: bool) -> SQPSettings:
    """Accept SQP's settings and their equivalents in IPOPT, so that a program can switch solvers by name."""
    options, equivalents = dict(options), {"verbose": verbose}
    if "tol" in options:
        equivalents |= dict.fromkeys(("eps_abs", "eps_rel"), options.pop("tol"))
    for ipopt_name, name in (("max_iter", "max_iterations"), ("max_wall_time", "time_limit")):
        if ipopt_name in options:
            equivalents[name] = options.pop(ipopt_name)
    keywords: dict[str, Any] = equivalents | {name: options.pop(name) for name in options.keys() & SETTING_NAMES}
    if options.pop("hessian_approximation", "exact") != "exact":
        keywords.setdefault("hessian", "quasi-newton")
    if options:
        warnings.warn(f"{SOLVER_NAME} ignores the unknown options {', '.join(sorted(options))}.", stacklevel=6)
    if keywords.get("hessian") == "gauss-newton":
        raise ValueError("hessian must be 'exact' or 'quasi-newton' in CVXPY, got 'gauss-newton'.")
    return SQPSettings(**keywords)


def _get_model(data: dict[str, Any], settings: SQPSettings, cache: dict[Any, Any]) -> _OracleModel:
    """Return the cached model with the current parameter values, or a new one."""
    problem, key = data["problem"], (SOLVER_NAME, settings.hessian)
    if key not in cache:
        oracles = Oracles(problem, verbose=False, use_hessian=settings.hessian == "exact")
        cache[key] = _OracleModel(oracles, data["x0"].size, data["cl"].size)
    elif problem.parameters():
        cache[key].oracles.update_params(problem)
    return cache[key]


def _run_sqp(model: Model, settings: SQPSettings, data: dict[str, Any], x0: Vector, start_time: float) -> SQPResult:
    solver = SQPSolver(model, settings)
    solver.lower[:], solver.upper[:] = np.r_[data["lb"], data["cl"]], np.r_[data["ub"], data["cu"]]
    solver.w[: model.n] = np.clip(x0, data["lb"], data["ub"])
    return solver.solve(start_time)


class NonlinearFLEXQP(SolverMetadata, NLPsolver):
    """The solver that `problem.solve(nlp=True, solver="FLEXQP")` selects."""

    def solve_via_data(
        self, data: Any, warm_start: bool, verbose: bool, solver_opts: Any, solver_cache: Any = None
    ) -> dict[str, Any]:
        """Return CVXPY's `status` and the SQP `result`, which is None if the bounds are empty."""
        start_time = perf_counter()
        with convert_errors():
            settings = _create_settings(solver_opts, verbose)
            if (data["lb"] > data["ub"]).any():
                return {"status": keys.INFEASIBLE, "result": None}
            model = _get_model(data, settings, {} if solver_cache is None else solver_cache)
            result = _run_sqp(model, settings, data, data["x0"], start_time)
        if result.status == Status.inaccurate:
            relaxed_settings = dataclasses.replace(settings, eps_abs=INACCURATE_TOLERANCE, eps_rel=INACCURATE_TOLERANCE)
            relaxed = _run_sqp(model, relaxed_settings, data, result.x, start_time)
            if relaxed.status == Status.optimal:
                relaxed.status = Status.inaccurate  # At the user's tolerances.
                return {"status": keys.OPTIMAL_INACCURATE, "result": relaxed}
        return {"status": CVXPY_STATUSES[result.status], "result": result}

    def invert(self, solution: dict[str, Any], inverse_data: Any) -> Any:
        status, result = solution["status"], solution["result"]
        if result is None:
            return failure_solution(status)
        statistics = {
            keys.SOLVE_TIME: result.solve_time,
            keys.NUM_ITERS: result.iterations,
            keys.EXTRA_STATS: {_BEST_OF_KEY: solution[_BEST_OF_KEY]} if _BEST_OF_KEY in solution else result,
        }
        if status not in keys.SOLUTION_PRESENT:
            return failure_solution(status, statistics)
        primal_values = {}
        for variable_id, offset in inverse_data.var_offsets.items():
            shape = inverse_data.var_shapes[variable_id]
            primal_values[variable_id] = result.x[offset : offset + np.prod(shape, dtype=int)].reshape(shape, order="F")
        duals = self.recover_duals(result.lam_g, inverse_data)
        return Solution(status, result.objective + inverse_data.offset, primal_values, duals, statistics)
