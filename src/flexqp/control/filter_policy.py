"""The decisions of one call of the safety filter, as a compiled state machine.

`run_filter` returns a request, which the caller serves before it calls again: simulate the plan, evaluate the
sensitivities of the barriers, or run SQP on the transcription.
"""

import numpy as np

from flexqp._jit.arrays import Array2D, Vector, to_signed
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import Record
from flexqp.control.rollout_metrics import HAS_FINITE_STATES, MEETS_CONDITIONS, VIOLATION
from flexqp.control.warm_start import StageLayout, set_initial_conditions, shift_stages
from flexqp.data.vectors import compute_infinity_norm, copy_vector, fill_vector
from flexqp.nlp.scaling import is_finite_vector

DONE, SIMULATE, DIFFERENTIATE, OPTIMIZE, INVALID_INPUT, _CONTINUE = range(6)
HAS_MULTIPLIERS, PENALTY_FACTOR = range(2)  # The entries of `Filter.memory`.

# Where `run_filter` resumes. The last three are the subroutine that optimises the plan.
_CHECK_NOMINAL, _CHECK_OPTIMIZED, _CHECK_FALLBACK, _CHECK_FALLBACK_OPTIMIZED, _CHECK_CHANGE = range(5)
_CHECK_UNCHANGED, _CHECK_UNCHANGED_OPTIMIZED, _FINISH, _BEGIN_OPTIMIZATION, _LOAD_PLAN, _READ_PLAN = range(5, 11)

_LATER_MARGIN = 1e-5  # As a fraction of the input range. It absorbs the error that SQP leaves in the later stages.
_NEGLIGIBLE_CHANGE = 3e-3  # As a fraction of the input range. The cost of the later inputs can cause such a change.
_PENALTY_GROWTH_FACTOR, _MAX_PENALTY_FACTOR = 30.0, 900.0  # On the penalties of the barriers.


class Filter(Record):
    layout: StageLayout
    soft_penalty: Vector  # The solver's.
    start: Vector  # The arrays of the `Rollout`.
    metrics: Vector
    inputs: Array2D
    states: Array2D
    sensitivity: Array2D

    neutral_input: Vector
    input_range: Vector
    stage_weights: Vector
    fallback_inputs: Array2D
    memory: Vector  # With `inputs` and the solver's point, this is all that a call keeps for the next.

    clipped_input: Vector  # The nominal input, within the bounds.
    saved_inputs: Array2D
    least_violation: float
    fallback_index: int
    has_better_fallback: bool
    resume_point: int
    return_point: int  # After the optimisation.


@entry
def create_filter(
    layout: StageLayout,
    vectors: tuple[Vector, Vector, Vector, Vector, Vector, Vector, Vector],
    tables: tuple[Array2D, Array2D, Array2D, Array2D],
) -> Filter:
    state = Filter()
    state.layout = layout
    state.soft_penalty, state.start, state.metrics, state.neutral_input = vectors[:4]
    state.input_range, state.stage_weights, state.memory = vectors[4:]
    state.inputs, state.states, state.sensitivity, state.fallback_inputs = tables
    state.clipped_input, state.saved_inputs = np.empty(state.inputs.shape[1]), np.empty(state.inputs.shape)
    return state


@kernel
def _copy_plan(source: Array2D, target: Array2D) -> None:
    for k in range(len(source)):
        copy_vector(source[k], target[k])


@kernel
def _request_simulation(state: Filter, resume_point: int) -> int:
    state.resume_point = resume_point
    return SIMULATE


@kernel
def _get_violation(state: Filter) -> float:
    """Return zero if the plan meets the conditions, and infinity if the model is undefined along it."""
    violation = 0.0 if state.metrics[MEETS_CONDITIONS] == 1.0 else state.metrics[VIOLATION]
    return violation if violation >= 0.0 and state.metrics[HAS_FINITE_STATES] == 1.0 else np.inf


@entry
def start_filter(state: Filter, start: Vector, nominal: Vector) -> int:
    """Shift the last plan, and try it with the nominal input first. Returns the first request."""
    if not (is_finite_vector(start) and is_finite_vector(nominal)):
        return INVALID_INPUT
    inputs, bounds = state.inputs, state.layout.first_bounds
    copy_vector(start, state.start)
    copy_vector(nominal, state.layout.parameters[0])  # The target of the first stage's cost.
    _copy_plan(inputs[1:], inputs)
    copy_vector(state.neutral_input, inputs[-1])
    copy_vector(inputs[0], state.saved_inputs[0])
    for j in range(nominal.size):
        inputs[0, j] = state.clipped_input[j] = clip(nominal[j], bounds[0, j], bounds[1, j])
    return _request_simulation(state, to_signed(_CHECK_NOMINAL))


@kernel
def _load_plan(state: Filter) -> None:
    """Make the plan SQP's start. Each barrier's margin and penalty follow the inputs that affect it, in any units."""
    layout, per_unit, per_range = state.layout, state.sensitivity[0], state.sensitivity[1]
    if not state.memory[HAS_MULTIPLIERS]:
        fill_vector(layout.y, np.float64(0.0))
    for k in range(layout.horizon):
        copy_vector(state.inputs[k], layout.w[k * layout.width + layout.state_count :])
        copy_vector(state.states[k + 1], layout.w[(k + 1) * layout.width :])
    set_initial_conditions(layout, state.start, state.start[:0])
    if state.return_point == _CHECK_UNCHANGED_OPTIMIZED:
        copy_vector(state.clipped_input, layout.lower[layout.state_count :])
        copy_vector(state.clipped_input, layout.upper[layout.state_count :])
    for i in range(per_unit.size):
        margin, max_multiplier = 0.0, compute_infinity_norm(state.input_range)
        if per_unit[i] > 1e-99 and per_range[i] < np.inf:
            # The multiplier is about the change of the input, which is within its range, divided by `per_unit`.
            margin, max_multiplier = _LATER_MARGIN * per_range[i], per_range[i] / per_unit[i] ** 2
        for k in range(layout.horizon):
            row = layout.variable_count + k * layout.row_count + layout.state_count + i
            state.soft_penalty[row] = state.memory[PENALTY_FACTOR] * max_multiplier * state.stage_weights[k]
            if k:
                layout.lower[row] = margin


@kernel
def _advance_optimization(state: Filter, is_solved: bool) -> int:
    """Improve the plan by SQP, with the barriers as soft rows, and simulate the result."""
    point, layout = state.resume_point, state.layout
    if point == _BEGIN_OPTIMIZATION and state.metrics[HAS_FINITE_STATES] == 1.0:
        state.resume_point = _LOAD_PLAN
        return DIFFERENTIATE
    if point == _LOAD_PLAN:
        _load_plan(state)
        state.resume_point = _READ_PLAN
        return OPTIMIZE
    state.resume_point = state.return_point
    if point == _BEGIN_OPTIMIZATION or not is_solved:
        return _CONTINUE
    state.memory[HAS_MULTIPLIERS] = 1.0
    for k in range(layout.horizon):
        copy_vector(layout.w[k * layout.width + layout.state_count : (k + 1) * layout.width], state.inputs[k])
    return SIMULATE


@kernel
def _optimize_plan(state: Filter, return_point: int, needs_simulation: bool) -> int:
    state.resume_point, state.return_point = _BEGIN_OPTIMIZATION, return_point
    return SIMULATE if needs_simulation else _CONTINUE


@kernel
def _restore_plan(state: Filter, resume_point: int) -> int:
    _copy_plan(state.saved_inputs, state.inputs)
    return _request_simulation(state, resume_point)


@kernel
def _try_next_fallback(state: Filter) -> int:
    """Keep the plan if it is the best so far, and try the next constant input. Optimise the best, if it is one."""
    violation = _get_violation(state)
    if state.fallback_index == 0 or violation < state.least_violation:
        state.least_violation, state.has_better_fallback = violation, state.fallback_index > 0
        _copy_plan(state.inputs, state.saved_inputs)
    if state.fallback_index < len(state.fallback_inputs):
        for k in range(len(state.inputs)):
            copy_vector(state.fallback_inputs[state.fallback_index], state.inputs[k])
        state.fallback_index += 1
        return _request_simulation(state, to_signed(_CHECK_FALLBACK))
    if not state.has_better_fallback:
        return _restore_plan(state, to_signed(_FINISH))
    _copy_plan(state.saved_inputs, state.inputs)
    state.memory[HAS_MULTIPLIERS] = 0.0
    return _optimize_plan(state, _CHECK_FALLBACK_OPTIMIZED, True)


@kernel
def _try_unchanged_input(state: Filter) -> int:
    """If the plan changes the input by a negligible amount, look for one that does not change it at all."""
    change = 0.0
    for j in range(state.clipped_input.size):
        change = max(change, abs(state.inputs[0, j] - state.clipped_input[j]) / state.input_range[j])
    if not 0.0 < change < _NEGLIGIBLE_CHANGE:
        return DONE
    _copy_plan(state.inputs, state.saved_inputs)
    copy_vector(state.clipped_input, state.inputs[0])
    return _request_simulation(state, to_signed(_CHECK_UNCHANGED))


@kernel
def _advance(state: Filter) -> int:
    """Act on the last simulation, and return a request or `_CONTINUE`."""
    point, memory, meets_conditions = state.resume_point, state.memory, state.metrics[MEETS_CONDITIONS] == 1.0
    if point == _CHECK_NOMINAL:
        if meets_conditions:
            memory[HAS_MULTIPLIERS], memory[PENALTY_FACTOR] = 0.0, 1.0
            return DONE
        if memory[HAS_MULTIPLIERS]:
            shift_stages(state.layout)
            copy_vector(state.saved_inputs[0], state.inputs[0])
        return _optimize_plan(state, _CHECK_OPTIMIZED, memory[HAS_MULTIPLIERS] != 0.0)
    if point == _CHECK_OPTIMIZED:
        if meets_conditions:
            memory[PENALTY_FACTOR] = 1.0
            return _try_unchanged_input(state)
        if memory[PENALTY_FACTOR] < _MAX_PENALTY_FACTOR:
            memory[PENALTY_FACTOR] *= _PENALTY_GROWTH_FACTOR
            return _optimize_plan(state, _CHECK_OPTIMIZED, False)
        state.fallback_index = 0
    if point == _CHECK_OPTIMIZED or point == _CHECK_FALLBACK:
        return _try_next_fallback(state)
    if point == _CHECK_FALLBACK_OPTIMIZED and _get_violation(state) > state.least_violation:
        return _restore_plan(state, to_signed(_CHECK_CHANGE))
    if point == _CHECK_FALLBACK_OPTIMIZED or point == _CHECK_CHANGE:
        return _try_unchanged_input(state) if meets_conditions else DONE
    if meets_conditions or point == _FINISH:
        return DONE
    if point == _CHECK_UNCHANGED:
        return _optimize_plan(state, _CHECK_UNCHANGED_OPTIMIZED, False)
    return _restore_plan(state, to_signed(_FINISH))


@entry
def run_filter(state: Filter, is_solved: bool) -> int:
    """Continue after a request has been served, and return the next. `is_solved` is False if SQP could not start."""
    request = _CONTINUE
    while request == _CONTINUE:
        is_optimizing = state.resume_point >= _BEGIN_OPTIMIZATION
        request = _advance_optimization(state, is_solved) if is_optimizing else _advance(state)
    return request
