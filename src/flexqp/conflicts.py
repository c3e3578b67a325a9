"""Irreducible infeasible subsystems: `find_conflict` and its result.

The search starts from the support of a certificate of least l1 norm, and then runs a deletion filter. A row leaves
the set only if the solver returns a certificate of infeasibility without it.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse as sp

from flexqp._jit.arrays import Int64Vector, Vector
from flexqp._jit.clock import read_solve_clock
from flexqp.explanation import format_constraint_list
from flexqp.formats.rows import join_rows
from flexqp.names import Names
from flexqp.problem import Problem
from flexqp.qp.solver import Solver
from flexqp.result import Result, Status
from flexqp.settings import Settings

type ConflictStatus = Literal["feasible", "irreducible", "unreduced", "unknown"]

_SUPPORT_THRESHOLDS = (1e-5, 1e-8)  # Relative sizes below which a multiplier of the minimax LP may be rounding noise.
_NEGLIGIBLE_RELAXATION = 1e-9  # The multipliers of a minimax LP with a smaller optimum are rounding noise.
_MIN_SINGLE_ROW_VIOLATION = 1e-6  # A smaller one may be rounding in the data, and hide a conflict that matters.
_TIME_LIMIT_SLACK = 0.1  # The fraction of the time limit by which a reused solver may exceed it.
_HEADLINES = {
    "feasible": "Feasible: there is no conflict.",
    "irreducible": "These rows cannot all hold. Removing any one of them resolves this conflict:",
    "unreduced": "These rows cannot all hold. The search did not finish, so the set may be reducible:",
    "unknown": "The search did not determine feasibility. Any conflict is among these rows; the set may be reducible:",
}


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Conflict:
    """A set of rows that is infeasible together with the variable bounds.

    Attributes:
        status: "irreducible" if removing any one row makes the set feasible. "feasible" if the problem is, and the set
            is empty. "unreduced" if the set is infeasible, but may be reducible. "unknown" if feasibility was not
            determined, in which case the set has every hard row.
        eq: The sorted indices of the rows of A.
        ineq: The sorted indices of the rows of G.
        bounds: The sorted indices of the variables whose bounds take part.
        names: The names of the problem.
    """

    status: ConflictStatus
    eq: Int64Vector
    ineq: Int64Vector
    bounds: Int64Vector
    names: Names = dataclasses.field(repr=False)

    def explain(self) -> str:
        """Return a short report that names the rows and bounds, with similar names grouped."""
        row_names = [*map(self.names.format_equality, self.eq), *map(self.names.format_inequality, self.ineq)]
        lines = [_HEADLINES[self.status], *format_constraint_list(row_names)]
        if self.bounds.size:
            variable_names = list(map(self.names.format_variable, self.bounds))
            lines += ["The bounds of these variables take part:", *format_constraint_list(variable_names)]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.explain()


class _Subsystem(NamedTuple):
    """The constraints lower <= Cx <= upper and lb <= x <= ub. `rows` and `columns` index the original problem."""

    C: sp.csr_matrix
    lower: Vector
    upper: Vector
    lb: Vector
    ub: Vector
    rows: Int64Vector
    columns: Int64Vector

    def select_rows(self, is_selected: Any) -> _Subsystem:
        """Return the rows where `is_selected` holds, with only the variables that occur in them."""
        C = self.C[is_selected]
        used = np.unique(C.indices) if C.nnz else np.zeros(1, int)  # A problem needs at least one variable.
        lower, upper, rows = self.lower[is_selected], self.upper[is_selected], self.rows[is_selected]
        return _Subsystem(C[:, used], lower, upper, self.lb[used], self.ub[used], rows, self.columns[used])

    def build_feasibility_problem(self) -> Problem:
        return Problem(None, np.zeros(self.lb.size), self.C, self.upper, lb=self.lb, ub=self.ub, h_lower=self.lower)


def _extract_hard_rows(problem: Problem) -> _Subsystem:
    C, lower, upper = join_rows(problem)
    C.eliminate_zeros()
    penalties = [penalty for penalty in (problem.penalty_eq, problem.penalty_ineq) if penalty is not None]
    is_hard = np.isinf(np.concatenate([np.empty(0), *penalties])) & (np.isfinite(lower) | np.isfinite(upper))
    system = _Subsystem(C.tocsr(), lower, upper, problem.lb, problem.ub, np.arange(lower.size), np.arange(problem.n))
    return system.select_rows(is_hard)


class _ConflictSearch:
    """The state of one search. `system` is the current set, and `bounds` the variables whose bounds it needs."""

    def __init__(self, system: _Subsystem, time_limit: float | None, settings: dict[str, Any]) -> None:
        self.system = system
        self.bounds = system.columns[np.isfinite(system.lb) | np.isfinite(system.ub)]
        self._settings, self._time_limit = settings, math.inf if time_limit is None else time_limit
        self._deadline = read_solve_clock() + self._time_limit

    def reduce_system(self) -> ConflictStatus:
        # The minimax LP is cheaper than an infeasible solve, which also computes the point of least violation.
        if not (self._try_single_row() or self._try_sparse_certificate()):
            result = self._try_subsystem(self.system)
            if result.certificate is None:
                return "feasible" if result.status == Status.optimal else "unknown"
        return "irreducible" if self._run_deletion_filter() else "unreduced"

    def _get_remaining_time(self) -> float:
        return max(self._deadline - read_solve_clock(), 0.0)

    def _create_solver(self, problem: Problem) -> Solver:
        time_limit = self._get_remaining_time() if self._deadline < math.inf else None
        return Solver(problem, time_limit=time_limit, **self._settings)

    def _accept_certificate(self, system: _Subsystem, result: Result) -> None:
        """Make the support of the certificate in `result`, if it has one, the current set."""
        if (certificate := result.certificate) is not None:
            self.system = system.select_rows(certificate.y_ineq != 0)
            self.bounds = system.columns[certificate.y_bound != 0]

    def _try_subsystem(self, system: _Subsystem) -> Result:
        result = self._create_solver(system.build_feasibility_problem()).solve()
        self._accept_certificate(system, result)
        return result

    def _try_single_row(self) -> bool:
        """Return True if one row is infeasible with the bounds alone, and make it the current set."""
        system = self.system
        positive, negative = system.C.maximum(0), system.C.minimum(0)
        min_activity = positive @ system.lb + negative @ system.ub
        max_activity = positive @ system.ub + negative @ system.lb
        violations = np.maximum(min_activity - system.upper, system.lower - max_activity)
        if not (violations > _MIN_SINGLE_ROW_VIOLATION).any():
            return False
        is_selected = np.arange(violations.size) == violations.argmax()
        return self._try_subsystem(system.select_rows(is_selected)).certificate is not None

    def _try_sparse_certificate(self) -> bool:
        """Minimise t subject to lower - tw <= Cx <= upper + tw, and try the rows that have a nonzero multiplier.

        The multipliers are a certificate of least weighted l1 norm. If it is unique, it is a vertex of the alternative
        polyhedron, whose support is irreducible when bounds count as rows. Return True if the rows are infeasible,
        which makes them the current set.
        """
        system = self.system
        row_count = system.rows.size
        if row_count <= 2 or not self._get_remaining_time():
            return False
        # The perturbation breaks ties, which would give a convex combination of several vertices.
        row_norms = abs(system.C).max(axis=1).toarray().ravel()
        weights = np.where(row_norms > 0, row_norms, 1.0) * np.random.default_rng(0).uniform(1, 2, row_count)
        has_upper, has_lower = np.flatnonzero(system.upper < np.inf), np.flatnonzero(system.lower > -np.inf)
        origin = np.r_[has_upper, has_lower]
        G = sp.hstack([sp.vstack([system.C[has_upper], -system.C[has_lower]]), -weights[origin, np.newaxis]])
        h = np.r_[system.upper[has_upper], -system.lower[has_lower]]
        q = np.r_[np.zeros(system.lb.size), 1.0]
        result = self._create_solver(
            Problem(None, q, G, h, lb=np.r_[system.lb, 0], ub=np.r_[system.ub, np.inf])
        ).solve()
        if result.objective <= _NEGLIGIBLE_RELAXATION:
            return False
        magnitudes = weights * np.bincount(origin, abs(result.y_ineq), row_count)
        for threshold in _SUPPORT_THRESHOLDS:
            is_selected = magnitudes > threshold * magnitudes.max()
            if self._try_subsystem(system.select_rows(is_selected)).certificate is not None:
                return True
        return False

    def _run_deletion_filter(self) -> bool:
        """Remove each row without which the set stays infeasible. Return True if all others are proven necessary."""
        necessary_rows: set[int] = set()
        solver = None
        for row in self.system.rows[::-1].tolist():
            system, remaining_time = self.system, self._get_remaining_time()
            if not remaining_time:
                break
            is_removed = system.rows == row
            if not is_removed.any():
                continue
            # A solver's time limit is fixed at construction.
            max_solve_time = remaining_time + _TIME_LIMIT_SLACK * self._time_limit
            if solver is None or (solver.settings.time_limit or 0.0) > max_solve_time:
                solver = self._create_solver(system.build_feasibility_problem())
            solver.update(
                h_lower=np.where(is_removed, -np.inf, system.lower), h=np.where(is_removed, np.inf, system.upper)
            )
            result = solver.solve()
            if result.status == Status.optimal:
                necessary_rows.add(row)  # It stays necessary in every infeasible subset.
            elif result.certificate is not None:
                self._accept_certificate(system, result)
                solver = None
        return necessary_rows.issuperset(self.system.rows.tolist())


def find_conflict(problem: Problem, *, time_limit: float | None = None, **settings: Any) -> Conflict:
    """Find a set of rows that is infeasible with the variable bounds, and feasible once any one row is removed.

    The objective, the priorities and the soft rows take no part. A problem may have several such sets.

    Args:
        problem: The problem to analyse. If it is feasible, the set is empty.
        time_limit: Seconds for the whole search, after which the smallest set so far is returned.
        settings: Other settings of `Solver`, for each solve.

    Raises:
        TypeError: If `problem` is not a `Problem`, or a setting is unknown.
        ValueError: If a setting has an invalid value.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a flexqp.Problem, not {type(problem).__name__}.")
    search = _ConflictSearch(_extract_hard_rows(problem), Settings(time_limit=time_limit).time_limit, settings)
    status = search.reduce_system()
    rows, bounds = (np.empty(0, int),) * 2 if status == "feasible" else (search.system.rows, search.bounds)
    equality_count = problem.sizes[1]
    return Conflict(
        status, rows[rows < equality_count], rows[rows >= equality_count] - equality_count, bounds, problem.names
    )
