"""Other starts for a solve: near one where the model is undefined, and to test a local minimum of the violation.

Each `formula` runs as plain Python for `SQPSolver`, and compiled in an export. It drives `solver` through
`run(solver, kind, factor, max_iterations)`, which returns an outcome, and `get_progress(solver)`, which returns the
iteration count, the outcome of a limit that was reached or else `CONTINUE`, and the weighted violation.
"""

from typing import Any

import numpy as np

from flexqp._jit.arrays import Array2D
from flexqp._jit.decorators import entry, formula
from flexqp._jit.elementary import clip
from flexqp.data.vectors import copy_vector
from flexqp.nlp import context as codes
from flexqp.nlp.context import AFTER_RESTORATION, INFEASIBLE, RESTORATION_ONLY
from flexqp.nlp.options import PENALTY
from flexqp.nlp.state import LOWER, MULTIPLIERS, POINT, UPPER

NO_LIMIT = 2**62
_BOUND_PUSH = 1e-2  # The least distance from a bound, relative to its magnitude and to the range, as in IPOPT.
_NEARBY_NOISE = 1e-3  # Relative to max(1, |x|). Any size leaves a kink, and a small one keeps a good start.

# Each is (the factor on x, the relative noise). The first, which is small, exposes a point where derivatives vanish.
_PERTURBATIONS = ((1.0, 0.01), *3 * ((0.0, 1.0), (1.0, 3.0), (0.0, 3.0), (1.0, 1.5)))
_SIMULATION_INDEX = 3  # The position of the restart from a simulation of the guess.
_MAX_REPEATED_MINIMA = 4  # After this many consecutive restarts return to the same violation, it is accepted.
_MAX_TOTAL_ITERATIONS = 300  # No restart begins after this many. It is not the user's limit, which proves nothing.
_EQUALITY_PHASE_ITERATIONS, _EQUALITY_PHASE_FACTOR = 6, 1e-3  # A distant restart satisfies the equalities first.
_TRIAL_ITERATIONS, _PROMISING_FRACTION = 40, 0.99  # A restart goes on only below this fraction of the least violation.
_RELATIVE_TOLERANCE = 1e-3  # Violations that differ by less belong to the same minimum.

# The rows of `saved`. The first four keep those of the solver's table, and the last stays zero.
_LOWER, _UPPER, _MINIMUM_POINT, _MINIMUM_MULTIPLIERS, _ZERO = range(5)

Arrays = tuple[Array2D, Array2D, Array2D]
"""The solver's table; `saved`; and a table over x with the noise of each restart, the nearby noise and the start."""


def create_arrays(table: Array2D, start: Any) -> Arrays:
    """`start` is the x at which the solve started."""
    noise = [np.random.default_rng(seed).uniform(-1.0, 1.0, start.size) for seed in range(len(_PERTURBATIONS))]
    nearby_noise = np.random.default_rng(0).uniform(0.5, 1.0, start.size)  # norm(x[i] - x[j]) has a kink too.
    return table, np.zeros((_ZERO + 1, table.shape[1])), np.array([*noise, nearby_noise, start])


@entry
def _copy_row(source: Array2D, source_row: int, target: Array2D, target_row: int) -> None:
    copy_vector(source[source_row], target[target_row])


@entry
def _write_nearby_start(arrays: Arrays, sign: float) -> bool:
    """Move the start off its bounds and add `sign` times a perturbation. Return True if that changes it."""
    (table, _, starts), has_moved = arrays, False
    for j in range(starts.shape[1]):
        lower, upper = table[LOWER, j], table[UPPER, j]
        x = clip(starts[-1, j], lower, upper)
        magnitude = min(max(abs(x), 1.0), upper - lower)
        push, offset = _BOUND_PUSH * magnitude, _NEARBY_NOISE * magnitude * starts[-2, j]
        table[POINT, j] = clip(x, lower + push, upper - push) + sign * offset
        has_moved |= table[POINT, j] != x
    return has_moved


@entry
def _fix_boxed_variables(arrays: Arrays) -> None:
    """Return to the start, and fix each variable that has two bounds. In a control problem those are the inputs."""
    table, _, starts = arrays
    for j in range(starts.shape[1]):
        table[POINT, j] = starts[-1, j]
        if table[UPPER, j] - table[LOWER, j] < np.inf:
            table[LOWER, j] = table[UPPER, j] = clip(starts[-1, j], table[LOWER, j], table[UPPER, j])


@entry
def _perturb_minimum(arrays: Arrays, seed: int) -> bool:
    """Return True if the problem has an inequality."""
    (table, saved, starts), (factor, noise), has_inequality = arrays, _PERTURBATIONS[seed], False
    for j in range(starts.shape[1]):
        x = clip(factor * saved[_MINIMUM_POINT, j], table[LOWER, j], table[UPPER, j])
        x += noise * max(abs(x), 1.0) * starts[seed, j]
        table[POINT, j] = 2.0 * clip(x, table[LOWER, j], table[UPPER, j]) - x  # Reflected at the bounds.
    copy_vector(saved[_ZERO if seed else _MINIMUM_MULTIPLIERS], table[MULTIPLIERS])
    for i in range(starts.shape[1], table.shape[1]):
        has_inequality |= table[LOWER, i] < table[UPPER, i]
    return has_inequality


@formula
def run_from_nearby_start(solver: Any, run: Any, arrays: Arrays, kind: int, factor: float) -> int:
    """Try the start moved off its bounds, and then also perturbed upwards and downwards."""
    outcome = codes.UNDEFINED_START
    for sign in (0.0, 1.0, -1.0):
        if outcome == codes.UNDEFINED_START and (_write_nearby_start(arrays, sign) or sign != 0.0):
            outcome = run(solver, kind, factor, NO_LIMIT)
    return outcome


@formula
def minimize_objective(solver: Any, run: Any, arrays: Arrays) -> int:
    """Continue the solve from the point in the table, with a penalty that keeps it nearly feasible."""
    _copy_row(arrays[1], _ZERO, arrays[0], MULTIPLIERS)
    return run(solver, AFTER_RESTORATION, PENALTY.restored_factor, NO_LIMIT)


@formula
def run_from_interior_start(solver: Any, run: Any, arrays: Arrays) -> int:
    """Try another path after a stall."""
    _write_nearby_start(arrays, 1.0)
    return minimize_objective(solver, run, arrays)


@formula
def _prepare_restart(solver: Any, run: Any, arrays: Arrays, index: int) -> None:
    table, saved, _ = arrays
    if index != _SIMULATION_INDEX:
        if _perturb_minimum(arrays, index - (index > _SIMULATION_INDEX)) and index > 0:
            run(solver, RESTORATION_ONLY, _EQUALITY_PHASE_FACTOR, _EQUALITY_PHASE_ITERATIONS)
        return
    _copy_row(table, LOWER, saved, _LOWER)
    _copy_row(table, UPPER, saved, _UPPER)
    _copy_row(saved, _ZERO, table, MULTIPLIERS)
    _fix_boxed_variables(arrays)
    run(solver, RESTORATION_ONLY, _EQUALITY_PHASE_FACTOR, _EQUALITY_PHASE_ITERATIONS)
    _copy_row(saved, _LOWER, table, LOWER)
    _copy_row(saved, _UPPER, table, UPPER)
    _copy_row(saved, _ZERO, table, MULTIPLIERS)


@formula
def _record_minimum(arrays: Arrays) -> None:
    _copy_row(arrays[0], POINT, arrays[1], _MINIMUM_POINT)
    _copy_row(arrays[0], MULTIPLIERS, arrays[1], _MINIMUM_MULTIPLIERS)


@formula
def run_multistart(solver: Any, run: Any, get_progress: Any, arrays: Arrays, first_outcome: int) -> int:
    """Return the outcome of the solve, given that of its first restoration: INFEASIBLE or INACCURATE."""
    (table, saved, _), (first_iteration, _, least_violation) = arrays, get_progress(solver)
    repeat_count, has_minimum = 0, first_outcome == INFEASIBLE
    _record_minimum(arrays)
    for index in range(len(_PERTURBATIONS) + 1):
        _prepare_restart(solver, run, arrays, index)
        outcome = run(solver, RESTORATION_ONLY, 1.0, _TRIAL_ITERATIONS)
        if outcome == codes.ITERATION_LIMIT and get_progress(solver)[2] < _PROMISING_FRACTION * least_violation:
            outcome = run(solver, RESTORATION_ONLY, 1.0, NO_LIMIT)
        if outcome == codes.FEASIBLE:
            return minimize_objective(solver, run, arrays)
        iteration_count, limit, violation = get_progress(solver)
        if limit != codes.CONTINUE:
            return limit
        change = violation / least_violation - 1.0
        repeat_count = repeat_count + 1 if abs(change) < _RELATIVE_TOLERANCE else 0
        if outcome == INFEASIBLE and (change <= -_RELATIVE_TOLERANCE or repeat_count > 0 and not has_minimum):
            _record_minimum(arrays)
            least_violation, has_minimum = violation, True
        if repeat_count == _MAX_REPEATED_MINIMA or iteration_count > first_iteration + _MAX_TOTAL_ITERATIONS:
            break
    if not has_minimum:
        return first_outcome
    _copy_row(saved, _MINIMUM_POINT, table, POINT)
    _copy_row(saved, _ZERO, table, MULTIPLIERS)
    outcome = run(solver, codes.AFTER_CONFLICT, PENALTY.initial_factor, NO_LIMIT)
    if outcome not in (INFEASIBLE, codes.INACCURATE):
        return outcome
    if outcome == INFEASIBLE and get_progress(solver)[2] < (1.0 + _RELATIVE_TOLERANCE) * least_violation:
        return outcome
    _copy_row(saved, _MINIMUM_POINT, table, POINT)
    _copy_row(saved, _MINIMUM_MULTIPLIERS, table, MULTIPLIERS)
    run(solver, RESTORATION_ONLY, 1.0, 0)
    return INFEASIBLE
