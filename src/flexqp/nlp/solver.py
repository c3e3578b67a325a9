"""The Python side of a solve: the clock, the log, callbacks, and the evaluation of models that are not compiled."""

import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import get_entry_point, preload_entries
from flexqp._jit.clock import get_excluded_seconds, read_solve_clock
from flexqp.nlp import context as codes
from flexqp.nlp import iteration, multistart, state
from flexqp.nlp.models.base import Model, find_coupled_groups
from flexqp.nlp.models.compiled import compile_model
from flexqp.nlp.options import PENALTY
from flexqp.nlp.qp_solver import create_qp_solver
from flexqp.nlp.recording import record_subproblem
from flexqp.nlp.result import Iteration, SQPResult
from flexqp.nlp.settings import SQPSettings
from flexqp.result import Status

_STATUSES = {
    codes.OPTIMAL: Status.optimal,
    codes.INFEASIBLE: Status.infeasible,
    codes.UNBOUNDED: Status.unbounded,
    codes.INACCURATE: Status.inaccurate,
    codes.ITERATION_LIMIT: Status.iteration_limit,
    codes.TIME_LIMIT: Status.time_limit,
    codes.UNDEFINED_START: Status.numerical_error,
}
_FAILURES = (codes.INFEASIBLE, codes.INACCURATE)
_UNFINISHED = (codes.INACCURATE, codes.ITERATION_LIMIT, codes.TIME_LIMIT)
_MAX_WORK = 4e7  # Nanoseconds between returns to Python, where the clock is read and Ctrl-C acts.
_WORK_PER_SECOND = 3e8  # Before a deadline. The estimates of work are only accurate to a factor of about 3.
_LOG_CAPACITY = 32
_METHODS = ("flexqp", "interior")
_LOG_HEADER = " iter     objective  violation stationarity   length    shift  penalty  fact"
_LOG_FORMAT = "{:5}{:14.7g}{:11.2e}{:13.2e}{:9.3g}{:9.1e}{:9.1e}{:6} {}"


class UndefinedStartError(ValueError):
    """The model returns NaN or infinity at the starting point, and near it."""

    result: SQPResult  # With the status `numerical_error`.


class SQPSolver:
    """Solves one model repeatedly. The caller writes `lower`, `upper`, `soft_penalty`, `priority`, and the start.

    Each is a vector over x and then g. The start is the x in `w`, and `y`; a solve leaves its last iterate there.
    `callback` gets x after each iteration, and stops the solve by returning True.
    """

    def __init__(
        self, model: Model, settings: SQPSettings, callback: Callable[[Vector, Iteration], bool] | None = None
    ) -> None:
        preload_entries()
        self._model, self._settings, self._callback = model, settings, callback
        self._table = table = np.zeros((state.TABLE_ROW_COUNT, model.n + model.m))
        self.lower, self.upper, self.soft_penalty, self.priority, self.w, self.y = table[: state.BEST_POINT]
        self.soft_penalty[:], self.priority[:], self.initial_penalty_factor = np.inf, 1.0, PENALTY.initial_factor
        self._log = np.zeros((1 if callback or settings.verbose else _LOG_CAPACITY, codes.LOG_FIELD_COUNT))
        self._report = np.zeros(codes.REPORT_SIZE)
        patterns = *model.jacobian_pattern, *model.hessian_pattern
        problem_state, problem = get_entry_point(iteration.create_problem_state)(compile_model(model), patterns, table)
        group = (
            find_coupled_groups(model.hessian_pattern) if settings.hessian == "quasi-newton" else np.empty(0, np.uint32)
        )
        self._context = get_entry_point(iteration.create_context)(
            (problem_state, problem, create_qp_solver(problem, settings)),
            (self._log, self._report),
            (float(settings.eps_abs), float(settings.eps_rel)),
            (group, int(group.max()) + 1 if group.size else 0),
            (settings.hessian == "exact", settings.recorder is not None),
        )

    def solve(self, start_time: float, kind: int = codes.COLD, **keywords: Any) -> SQPResult:
        """Like `run`, and return the result. An unfinished cold solve gives its best point, and any other its last."""
        outcome = self.run(start_time, kind, **keywords)
        return self._create_result(outcome, outcome in _UNFINISHED and kind == codes.COLD, start_time)

    def run(
        self,
        start_time: float,
        kind: int = codes.COLD,
        max_iterations: int | None = None,
        repair_point: Callable[[], bool] | None = None,
    ) -> int:
        """Solve, within the time limit from `start_time`, and return the outcome. Raises UndefinedStartError.

        `kind` is COLD, RESUMED or REAL_TIME. If the iteration fails, `repair_point` may write a better start to `w`
        and return True. Only a cold solve tries further starts.
        """
        settings = self._settings
        time_limit = math.inf if settings.time_limit is None else settings.time_limit
        self._deadline = start_time - get_excluded_seconds() + time_limit
        self._max_iterations = int(settings.max_iterations if max_iterations is None else max_iterations)
        self._history: list[Iteration] = []
        self._continues_recording, start = kind != codes.COLD, self.w[: self._model.n].copy()
        if settings.verbose:
            print(_LOG_HEADER, file=sys.stderr)
        outcome = self.run_iteration(kind, self.initial_penalty_factor)
        if outcome == codes.UNDEFINED_START:
            outcome = self._run_from_nearby_start(kind, start, start_time)
        if outcome in _FAILURES and repair_point is not None and repair_point():
            self.y[:] = 0.0
            outcome = self.run_iteration(codes.AFTER_RESTORATION, PENALTY.restored_factor)
        if outcome not in _FAILURES or kind != codes.COLD:
            return outcome
        return self._run_restarts(outcome, start)

    def _run_restarts(self, outcome: int, start: Vector) -> int:
        arrays, bounds = multistart.create_arrays(self._table, start), (self.lower.copy(), self.upper.copy())
        if not self._report[codes.BEST_VIOLATION] > 0.0:
            return multistart.run_from_interior_start(self, SQPSolver.run_iteration, arrays)
        try:
            return multistart.run_multistart(self, SQPSolver.run_iteration, SQPSolver._get_progress, arrays, outcome)
        finally:  # An exception can interrupt a restart that has fixed variables.
            self.lower[:], self.upper[:] = bounds

    def _run_from_nearby_start(self, kind: int, start: Vector, start_time: float) -> int:
        model, factor = self._model, self.initial_penalty_factor
        error = UndefinedStartError(
            f"At the starting point, {model.describe_nonfinite()}. Start where the model is defined."
        )
        point, arrays = model.point.copy(), multistart.create_arrays(self._table, start)
        outcome = multistart.run_from_nearby_start(self, SQPSolver.run_iteration, arrays, kind, factor)
        if outcome != codes.UNDEFINED_START:
            return outcome
        self.w[:], self._report[codes.OBJECTIVE] = point, np.nan
        with np.errstate(invalid="ignore"):
            error.result = self._create_result(codes.UNDEFINED_START, False, start_time)
        raise error

    def run_iteration(self, kind: int, factor: float, max_iterations: float = math.inf) -> int:
        """Run the compiled iteration to an outcome, for at most `max_iterations` more. See `start_iteration`."""
        model, context, resume = self._model, self._context, get_entry_point(iteration.run_iteration)
        last_iteration = int(min(self._max_iterations, len(self._history) + max_iterations))
        get_entry_point(iteration.start_iteration)(context, kind, last_iteration, float(factor))
        while True:
            request = resume(context, min(_MAX_WORK, _WORK_PER_SECOND * (self._deadline - read_solve_clock())))
            if self._report[codes.LOG_SIZE]:
                self._read_log()
            if request == codes.NEEDS_VALUES:
                model.compute_values()
            elif request == codes.NEEDS_DERIVATIVES:
                model.compute_derivatives()
            elif request == codes.HAS_STEP:
                record_subproblem(self._settings.recorder, context, self._continues_recording)
                self._continues_recording = True
            elif request != codes.PAUSED:
                return request

    def _read_log(self) -> None:
        for *numbers, factorizations, method in self._log[: int(self._report[codes.LOG_SIZE])].tolist():
            self._history.append(entry := Iteration._make((*numbers, int(factorizations), _METHODS[int(method)])))
        if self._settings.verbose:
            print(_LOG_FORMAT.format(len(self._history), *entry), file=sys.stderr)
        if self._callback is not None and self._callback(self.w[: self._model.n].copy(), entry):
            self._context.max_iterations = self._max_iterations = 0

    def _get_progress(self) -> tuple[int, int, float]:
        """See `multistart`."""
        limit = codes.TIME_LIMIT if read_solve_clock() > self._deadline else codes.CONTINUE
        if len(self._history) >= self._max_iterations:
            limit = codes.ITERATION_LIMIT
        return len(self._history), limit, float(self._report[codes.WEIGHTED_VIOLATION])

    def _create_result(self, outcome: int, uses_best_point: bool, start_time: float) -> SQPResult:
        n, report, first_row = (
            self._model.n,
            self._report.tolist(),
            state.BEST_POINT if uses_best_point else state.POINT,
        )
        w, y = self._table[first_row].copy(), self._table[first_row + 1].copy()
        g = w[n:]
        violations = abs(g - np.minimum(np.maximum(g, self.lower[n:]), self.upper[n:]))
        return SQPResult(
            status=_STATUSES[outcome],
            x=w[:n],
            g=g,
            lam_x=y[:n],
            lam_g=y[n:],
            violation_g=violations,
            objective=report[codes.BEST_OBJECTIVE if uses_best_point else codes.OBJECTIVE],
            violation=float(np.add.reduce(violations)),
            iterations=len(self._history),
            factorizations=int(report[codes.FACTORIZATIONS]),
            history=self._history,
            solve_time=perf_counter() - start_time,
            tolerance=float(max(self._settings.eps_abs, self._settings.eps_rel)),
            row_name=self._model.row_name,
        )
