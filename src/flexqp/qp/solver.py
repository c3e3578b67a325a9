"""`Solver`, `solve` and `solve_qp`."""

import functools
import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import get_entry_point, preload_entries
from flexqp._jit.clock import read_solve_clock
from flexqp.data.array_input import MAX_ENTRY_COUNT
from flexqp.data.conversion import convert_to_block, convert_to_vector, is_double_matrix
from flexqp.data.solution_layout import METHOD_NAMES
from flexqp.kkt import memory_limit
from flexqp.names import Names
from flexqp.problem import FIELDS, Problem
from flexqp.qp import driver as drivers
from flexqp.qp import entry_points
from flexqp.qp.configuration import NAMED_POLICIES, SETTING_NAMES, get_configuration
from flexqp.qp.driver import Driver
from flexqp.qp.entry_points import NOT_HANDLED, ArraySolver
from flexqp.qp.inspection import get_progress
from flexqp.qp.termination.status import RUNNING
from flexqp.qp.workspace import COLD_START, WARM_START
from flexqp.result import Result, create_result
from flexqp.settings import Settings

WORK_PER_CALL = 4e7  # Estimated nanoseconds between returns to Python, where the clock is read and Ctrl-C acts.
WORK_PER_SECOND = 3e8  # Near the time limit. It allows for a machine that is three times slower than the estimates.

Callback = Callable[[Driver], bool]
"""Called before each run of the driver. Returning True stops the solve with the status `time_limit`."""

_NO_NAMES = Names()


class Solver:
    """Solves a problem repeatedly as its data changes, each time from the last solution.

    One solver serves one thread at a time; separate solvers run in parallel.

    Args:
        problem: The first problem.
        recorder: A `flexqp.learn.Recorder` that keeps every problem that is solved, for training.
        **settings: The fields of `Settings`.

    Raises:
        TypeError: If a keyword is not a setting.
        ValueError: If a setting is invalid, or the problem is not convex.
        FactorTooLarge: If the factor of the requested `kkt` would not fit in memory.
    """

    def __init__(self, problem: Problem, *, recorder: Any = None, **settings: Any) -> None:
        start_time = perf_counter()
        if recorder is not None and not callable(getattr(recorder, "add", None)):
            raise TypeError(f"recorder must be a flexqp.learn.Recorder, not {type(recorder).__name__}.")
        preload_entries()
        self._settings, options = get_configuration(settings)
        self._recorder, self._is_continuing = recorder, False
        self._is_plain = recorder is None and self.settings.time_limit is None and not self.settings.verbose
        self._solve_loaded = get_entry_point(entry_points.solve_loaded)
        self.driver = get_entry_point(drivers.create_driver)(options)
        _check_problem_type(problem)
        _raise_if_rejected(get_entry_point(drivers.load_new_problem)(self.driver, problem.standard_form), problem)
        self._set_problem(problem)
        self._setup_time = perf_counter() - start_time

    def _set_problem(self, problem: Problem) -> None:
        self._problem, self._is_problem_current = problem, True
        self._names, self._array_fields = problem.names, problem.get_array_fields()

    @property
    def settings(self) -> Settings:
        """The settings, which are fixed for the life of the solver."""
        return self._settings

    @property
    def problem(self) -> Problem:
        """The problem as last updated."""
        if not self._is_problem_current:
            standard_form = get_entry_point(drivers.get_problem)(self.driver)
            self._problem = self._problem.replace_standard_form(standard_form)
            self._is_problem_current = True
        return self._problem

    def update(self, **changes: Any) -> None:
        """Change any of the arguments of `Problem`.

        Raises:
            TypeError, ValueError: As `Problem.replace` and `Solver` do. The solver then stays as it was.
        """
        start_time = perf_counter()
        if self._array_fields.issuperset(changes):
            was_current, self._is_problem_current, get = self._is_problem_current, False, changes.get
            try:
                is_updated = entry_points.update_arrays.entry_point(  # type: ignore[attr-defined]
                    self.driver, get("P"), get("q"), get("G"), get("h"), get("A"), get("b"), get("lb"), get("ub"),
                    get("h_lower"),
                )  # fmt: skip
            except BaseException:
                self._reload_problem()
                raise
            if is_updated:
                self._setup_time += perf_counter() - start_time
                return
            self._is_problem_current = was_current
        problem = self.problem.replace(**changes)
        self._setup_time += perf_counter() - start_time
        self.load(problem)

    def load(self, problem: Problem) -> None:
        """Like `update`, for a whole problem."""
        start_time, previous_problem = perf_counter(), self.problem
        _check_problem_type(problem)
        try:
            error_code = get_entry_point(drivers.load_problem)(self.driver, problem.standard_form)
            if error_code == drivers.LOADED:
                self._set_problem(problem)
        except BaseException:
            self._set_problem(previous_problem)
            self._reload_problem()
            raise
        _raise_if_rejected(error_code, problem)
        self._setup_time += perf_counter() - start_time

    def _reload_problem(self) -> None:
        """Make the driver agree with `problem` after an interrupt, which can strike between any two statements."""
        get_entry_point(drivers.load_new_problem)(self.driver, self.problem.standard_form)

    def warm_start(self, x: Any = None, y_eq: Any = None, y_ineq: Any = None, y_bound: Any = None) -> None:
        """Start the next solve from this point, or from a `Result`. Omitted parts are zero; with none, start cold.

        Raises:
            ValueError: If a part has the wrong size or is not finite.
        """
        if isinstance(x, Result):
            x, y_eq, y_ineq, y_bound = x.x, x.y_eq, x.y_ineq, x.y_bound
        x, y_eq, y_ineq, y_bound = self._problem.align_vectors(x=x, y_eq=y_eq, y_ineq=y_ineq, y_bound=y_bound)
        n, equality_count, inequality_count = self._problem.sizes
        initial_x = _convert_initial_vector("x", x, n, "variable")
        multipliers = (
            _convert_initial_vector("y_bound", y_bound, n, "variable"),
            _convert_initial_vector("y_eq", y_eq, equality_count, "row of A"),
            _convert_initial_vector("y_ineq", y_ineq, inequality_count, "row of G"),
        )
        is_cold = x is None and y_eq is None and y_ineq is None and y_bound is None
        self._is_continuing &= not is_cold
        start_kind = COLD_START if is_cold else WARM_START
        get_entry_point(drivers.set_initial_point)(self.driver, start_kind, initial_x, np.concatenate(multipliers))

    def solve(self) -> Result:
        """Solve the problem, starting from the last solution or from the point of `warm_start`.

        Raises:
            ValueError: If P has a slightly negative eigenvalue that turns out to change the solution.
        """
        if not self._is_plain:
            return self.solve_with_callback(None)
        start_time = perf_counter()
        output = self._solve_loaded(self.driver, True, WORK_PER_CALL)
        if type(output) is int:
            output = _resume_solve(self.driver, output, self._problem.maximize)
        result = create_result(output, self._names, self._setup_time, perf_counter() - start_time)
        self._setup_time = 0.0
        return result

    def solve_with_callback(self, callback: Callback | None, pauses_each_round: bool = False) -> Result:
        """Like `solve`. With `pauses_each_round`, `callback` sees every round, and otherwise about 25 a second."""
        start_time, settings = perf_counter(), self.settings
        deadline = math.inf if settings.time_limit is None else read_solve_clock() + settings.time_limit
        if self._recorder is not None:
            self._recorder.add(self.problem, self._is_continuing)
            self._is_continuing = True
        if settings.verbose:
            _log(f"{self._problem}\n{'method':11}{'factorisations':>15}{'iterations':>12}{'residual':>12}")
        output, starts_solve = RUNNING, True
        while type(output) is int and output == RUNNING:
            work_limit = _get_work_limit(deadline)
            if callback is not None and callback(self.driver):
                work_limit = -1.0
            if pauses_each_round or settings.verbose:
                work_limit = min(work_limit, 0.0)
            _set_factorization_timeout(self.driver, deadline)
            output, starts_solve = self._solve_loaded(self.driver, starts_solve, work_limit), False
            if settings.verbose:
                method, factorization_count, iteration_count, merit = get_entry_point(get_progress)(self.driver)
                _log(f"{METHOD_NAMES[method]:11}{factorization_count:15}{iteration_count:12}{merit:12.2e}")
        output = _resume_solve(self.driver, output, self._problem.maximize)
        result = create_result(output, self._names, self._setup_time, perf_counter() - start_time)
        self._setup_time = 0.0
        if settings.verbose:
            _log(result.status)
        return result

    def __getstate__(self) -> tuple[Any, ...]:
        start_kind, x, y = get_entry_point(drivers.get_initial_point)(self.driver)
        return (
            self.problem,
            {name: getattr(self.settings, name) for name in SETTING_NAMES},
            start_kind,
            x.copy(),
            y.copy(),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        problem, settings, start_kind, x, y = state
        Solver.__init__(self, problem, **settings)
        get_entry_point(drivers.set_initial_point)(self.driver, start_kind, x.copy(), y.copy())


def _log(message: str) -> None:
    print(message, file=sys.stderr)


def _check_problem_type(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a flexqp.Problem, not {type(problem).__name__}.")


def _create_convexity_error(maximize: bool) -> ValueError:
    kind = "negative semidefinite, as maximising needs" if maximize else "positive semidefinite"
    return ValueError(
        f"P is not {kind}: it has an eigenvalue of the wrong sign beyond rounding, so the problem is not convex. "
        "Clip its eigenvalues at zero, or use flexqp.SQP for a local solution."
    )


def _raise_if_rejected(error_code: int, problem: Problem) -> None:
    if error_code == drivers.REJECTED_AS_NOT_CONVEX:
        raise _create_convexity_error(problem.maximize)
    if error_code == drivers.REJECTED_AS_TOO_LARGE:
        raise ValueError(
            f'method="active_set" is dense and accepts at most {drivers.MAX_ACTIVE_SET_VARIABLES:,} variables, '
            f'got {problem.n:,}. Use method="auto".'
        )
    if error_code:
        memory_limit.check_factor_size(error_code)


def _get_work_limit(deadline: float) -> float:
    """Return the `work_limit` of the next run of the driver, which is negative after `deadline`."""
    return min(WORK_PER_CALL, WORK_PER_SECOND * (deadline - read_solve_clock()))


def _set_factorization_timeout(driver: Driver, deadline: float) -> None:
    """Make the next run of `driver` abandon a long factorisation at `deadline`."""
    if deadline < math.inf:
        get_entry_point(entry_points.set_factorization_timeout)(driver, deadline - read_solve_clock())


def _resume_solve(driver: Driver, output: Any, maximize: bool, deadline: float = math.inf) -> Any:
    """Run the driver until `output`, the last result of `solve_loaded`, is the array of a solution."""
    while type(output) is int:
        if output != RUNNING:
            raise _create_convexity_error(maximize)
        _set_factorization_timeout(driver, deadline)
        output = get_entry_point(entry_points.solve_loaded)(driver, False, _get_work_limit(deadline))
    return output


def _convert_initial_vector(name: str, value: Any, size: int, dimension_name: str) -> Vector:
    vector = convert_to_vector(name, 0.0 if value is None else value, size, dimension_name)
    vector = np.broadcast_to(vector, size).copy()
    if (invalid := np.flatnonzero(~np.isfinite(vector))).size:
        raise ValueError(f"{name}[{invalid[0]}] is NaN or infinite, but a starting point must be finite.")
    return vector


def solve(problem: Problem, **settings: Any) -> Result:
    """Solve `problem` once, and return its `Result`. The settings and errors are those of `Solver`."""
    return Solver(problem, **settings).solve()


@functools.lru_cache(16, typed=True)
def _get_idle_solvers(**settings: Any) -> list[ArraySolver] | None:
    """Return the pool of solvers that `solve_qp` reuses for `settings`, or None if they need a `Solver`."""
    has_named_policy = settings.get("policy", "default") in NAMED_POLICIES
    return [] if has_named_policy and settings.keys() <= SETTING_NAMES - {"verbose"} else None


_idle_default_solvers: list[ArraySolver] = []


def _solve_blocks(solver: ArraySolver, work_limit: float, *arguments: Any) -> Any:
    """Like `entry_points.solve_arrays`, for arguments with sparse matrices."""
    P, q, G, h, A, b, lb, ub, h_lower = arguments
    if not (type(q) is np.ndarray and q.size and is_double_matrix(P) and is_double_matrix(G) and is_double_matrix(A)):
        return NOT_HANDLED
    n = q.size
    P, G, A = convert_to_block("P", P, n), convert_to_block("G", G, n), convert_to_block("A", A, n)
    if n + G[1] + A[1] + P[4].size + G[4].size + A[4].size > MAX_ENTRY_COUNT or P[1] != n and arguments[0] is not None:
        return NOT_HANDLED
    return get_entry_point(entry_points.solve_blocks)(solver, work_limit, P, q, G, h, A, b, lb, ub, h_lower, None)


def solve_qp(
    P: Any,
    q: Any,
    G: Any = None,
    h: Any = None,
    A: Any = None,
    b: Any = None,
    lb: Any = None,
    ub: Any = None,
    *,
    h_lower: Any = None,
    **options: Any,
) -> Result:
    """Minimise ½x'Px + q'x subject to h_lower <= Gx <= h, Ax = b and lb <= x <= ub, and return the `Result`.

    `options` are the other keywords of `Problem` and the settings of `Solver`, whose errors this raises.
    """
    start_time, work_limit, time_limit = perf_counter(), WORK_PER_CALL, None
    if not options:
        pool: list[ArraySolver] | None = _idle_default_solvers
    else:
        try:
            pool, time_limit = _get_idle_solvers(**options), options.get("time_limit")
        except TypeError:  # An option is an array.
            pool = None
    if pool is not None:
        try:
            solver = pool.pop()
        except IndexError:
            preload_entries()
            solver = get_entry_point(entry_points.create_array_solver)(get_configuration(options).options)
        solve_start_time, deadline = perf_counter(), math.inf
        if time_limit is not None:
            deadline = read_solve_clock() + time_limit
            _set_factorization_timeout(get_entry_point(entry_points.get_driver)(solver), deadline)
            work_limit = _get_work_limit(deadline)
        output = entry_points.solve_arrays.entry_point(  # type: ignore[attr-defined]
            solver, work_limit, P, q, G, h, A, b, lb, ub, h_lower
        )
        is_reusable = True
        if type(output) is int:
            if output == NOT_HANDLED:
                output = _solve_blocks(solver, work_limit, P, q, G, h, A, b, lb, ub, h_lower)
            if type(output) is int and output != NOT_HANDLED:
                output = _resume_solve(get_entry_point(entry_points.get_driver)(solver), output, False, deadline)
                is_reusable = False  # A long solve can have a large factor, which the pool would keep in memory.
        if is_reusable and (time_limit is None or read_solve_clock() < deadline):
            pool.append(solver)  # Not after an interrupt, which can leave it half updated.
        if type(output) is not int:
            return create_result(output, _NO_NAMES, solve_start_time - start_time, perf_counter() - solve_start_time)
    keywords = {name: options.pop(name) for name in FIELDS if name in options}
    return Solver(Problem(P, q, G, h, A, b, lb, ub, h_lower=h_lower, **keywords), **options).solve()
