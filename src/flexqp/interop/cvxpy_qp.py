"""CVXPY's interface for QP solvers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cvxpy
import cvxpy.settings as keys
import numpy as np
import scipy.sparse as sp
from cvxpy.reductions.solution import Solution, failure_solution
from cvxpy.reductions.solvers import utilities
from cvxpy.reductions.solvers.qp_solvers.qp_solver import QpSolver

from flexqp.interop.tolerances import resolve_with_tolerances
from flexqp.problem import Problem
from flexqp.qp.solver import Solver
from flexqp.result import Result, Status

SOLVER_NAME = "FLEXQP"
CVXPY_STATUSES = {
    Status.optimal: keys.OPTIMAL,
    Status.infeasible: keys.INFEASIBLE,
    Status.unbounded: keys.UNBOUNDED,
    Status.inaccurate: keys.SOLVER_ERROR,
    Status.iteration_limit: keys.USER_LIMIT,
    Status.time_limit: keys.USER_LIMIT,
    Status.numerical_error: keys.SOLVER_ERROR,
}
INACCURATE_TOLERANCE = 1e-4  # `optimal_inaccurate` means verified at this tolerance.


class InvalidInputError(cvxpy.SolverError, ValueError):
    """flexqp rejected the data or a setting. Programs catch `SolverError` to try another solver."""


@contextlib.contextmanager
def convert_errors() -> Iterator[None]:
    """Raise a `ValueError` from the block as `InvalidInputError`."""
    try:
        yield
    except ValueError as error:
        raise InvalidInputError(f"{SOLVER_NAME}: {error}") from None


class SolverMetadata:
    """The methods that CVXPY's QP and NLP interfaces share."""

    def name(self) -> str:
        return SOLVER_NAME

    def import_solver(self) -> None:
        """The solver is imported with this module."""

    def cite(self, data: Any) -> str:
        return (
            "@misc{deepflexqp,\n  author = {Oshin and Ghosh and Saravanos and Theodorou},\n"
            "  title = {Deep FlexQP: Accelerated Nonlinear Programming via Deep Unfolding},\n"
            "  note = {ICLR 2026, arXiv:2512.01565}\n}"
        )


class FLEXQP(SolverMetadata, QpSolver):
    """The solver to pass to `Problem.solve`, whose other keywords are flexqp's settings."""

    BOUNDED_VARIABLES = True

    # CVXPY keeps its compiled problem and the warm start only while the solver compares equal. With `nlp=True` it uses
    # the solver as a key in a table of names.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) or isinstance(other, str) and other == SOLVER_NAME

    def __hash__(self) -> int:
        return hash(SOLVER_NAME)

    def apply(self, problem: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Keep CVXPY's stacked rows, Ax + b = 0 and then Ax + b >= 0. Splitting them takes longer than a solve."""
        if not self.accepts(problem):
            raise cvxpy.SolverError(
                "FLEXQP requires linear constraints and continuous variables. For nonlinear constraints, pass nlp=True."
            )
        parts = problem.apply_parameters(quad_obj=problem.has_quad_obj)
        P, q, offset, A, b = parts if problem.has_quad_obj else (None, *parts)
        data = {
            keys.P: P,
            keys.Q: q,
            keys.A: A,
            keys.B: b,
            keys.LOWER_BOUNDS: problem.lower_bounds,
            keys.UPPER_BOUNDS: problem.upper_bounds,
            keys.PARAM_PROB: problem,
            self.DIMS: problem.cone_dims,
            "n_var": problem.x.size,
            "n_eq": problem.cone_dims.zero,
            "n_ineq": problem.cone_dims.nonneg,
        }
        return data, {self.VAR_ID: problem.x.id, keys.OFFSET: offset, self.NEQ_CONSTR: problem.constraints}

    def solve_via_data(
        self, data: Any, warm_start: bool, verbose: bool, solver_opts: Any, solver_cache: Any = None
    ) -> tuple[str, Result]:
        """Return CVXPY's status and flexqp's result."""
        settings = {name: value for name, value in solver_opts.items() if name != "use_quad_obj"} | {"verbose": verbose}
        cache = {} if solver_cache is None else solver_cache
        solver, cached_settings = cache.get(SOLVER_NAME, (None, None))
        with convert_errors():
            problem = create_problem(data)
            if warm_start and cached_settings == settings:
                solver.load(problem)
            else:
                solver = Solver(problem, **settings)
                cache[SOLVER_NAME] = solver, settings
            result = solver.solve()
        if result.status == Status.inaccurate:
            relaxed = resolve_with_tolerances(solver, result, INACCURATE_TOLERANCE, INACCURATE_TOLERANCE)
            if relaxed.status == Status.optimal:
                relaxed.status = Status.inaccurate  # At the user's tolerances.
                return keys.OPTIMAL_INACCURATE, relaxed
        return CVXPY_STATUSES[result.status], result

    def invert(self, solution: tuple[str, Result], inverse_data: Any) -> Any:
        status, result = solution
        statistics = {
            keys.SETUP_TIME: result.setup_time,
            keys.SOLVE_TIME: result.solve_time,
            keys.NUM_ITERS: result.iterations,
            keys.EXTRA_STATS: result,
        }
        if status not in keys.SOLUTION_PRESENT:
            certificate = result.certificate
            duals = None if certificate is None else split_duals(certificate.y_ineq, inverse_data)
            return failure_solution(status, statistics, duals)
        objective = result.objective + inverse_data[keys.OFFSET]
        return Solution(
            status, objective, {self.VAR_ID: result.x}, split_duals(result.y_ineq, inverse_data), statistics
        )


def create_problem(data: Any, priority: Any = 1.0) -> Problem:
    """Return the `Problem` for the data of `FLEXQP.apply`, with every row in G."""
    lower = -data[keys.B]
    upper = lower.copy()
    upper[data["n_eq"] :] = np.inf
    G, lb, ub = data[keys.A] if lower.size else None, data[keys.LOWER_BOUNDS], data[keys.UPPER_BOUNDS]
    # To CVXPY lb > ub is infeasible and not an error, so those upper bounds become rows.
    if lb is not None and ub is not None and (is_empty := lb > ub).any():
        added_count = is_empty.sum()
        G = sp.vstack([data[keys.A], sp.eye_array(lb.size, format="csr")[is_empty]])
        priority = np.r_[np.broadcast_to(priority, lower.size), np.ones(added_count)]
        lower, upper = np.r_[lower, np.full(added_count, -np.inf)], np.r_[upper, ub[is_empty]]
        ub = np.where(is_empty, np.inf, ub)
    return Problem(data[keys.P], data[keys.Q], G, upper, None, None, lb, ub, h_lower=lower, priority_ineq=priority)


def split_duals(y: Any, inverse_data: Any) -> dict[int, Any]:
    """Map each constraint's id to its part of `y`. CVXPY's multiplier of Ax + b >= 0 has the opposite sign."""
    duals, offset = {}, 0
    for constraint in inverse_data[FLEXQP.NEQ_CONSTR]:
        value, offset = utilities.extract_dual_value(y, offset, constraint)
        duals[constraint.id] = value if isinstance(constraint, cvxpy.Zero) else 0.0 - value
    return duals
