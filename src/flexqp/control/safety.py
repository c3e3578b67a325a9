"""`SafetyFilter`, a predictive filter on discrete-time control barrier functions."""

import numbers
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Array2D, Vector
from flexqp._jit.calls import get_entry_point
from flexqp.control import filter_policy
from flexqp.control.ocp import OCP
from flexqp.control.rollout import Rollout, RolloutFunctions, compute_stage_weights, trace_rollout
from flexqp.control.tracing import trace_function
from flexqp.control.transcription import Transcription, create_transcription
from flexqp.data.conversion import convert_to_floats
from flexqp.nlp.context import RESUMED
from flexqp.nlp.models.symbolic import ca
from flexqp.nlp.settings import create_settings
from flexqp.nlp.solver import UndefinedStartError
from flexqp.nlp.validation import convert_to_bounds, convert_to_finite_vector, convert_to_sized_vector

_DEFAULT_SETTINGS = {"eps_rel": 1e-3, "max_iterations": 10, "hessian": "gauss-newton"}
_LATER_INPUT_WEIGHT = 1e-4  # On the later inputs' distance from the neutral input. It only makes the plan unique.
_DYNAMICS_PENALTY_FACTOR = 1e3  # The dynamics must hold even where a barrier cannot.


class FilteredInput(NamedTuple):
    u: Vector  # Finite, and within the bounds.
    safe: bool  # Whether the plan that begins with u satisfies every barrier, by the nonlinear model.
    gave_way: tuple[int, ...]  # The indices of the barriers that it violates.
    states: Array2D  # The plan: horizon + 1 states, and horizon inputs.
    inputs: Array2D


class SafetyFilter:
    """Changes an input as little as possible so that barrier(s_next) >= (1 - decay) barrier(s) over the horizon.

    `step(s, u)` and `barrier(s)` work on CasADi symbols. `settings` are those of `SQP`.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        barrier: Callable[..., Any],
        *,
        n_states: int,
        u_min: Any,
        u_max: Any,
        horizon: int,
        decay: float,
        **settings: Any,
    ) -> None:
        if not (isinstance(decay, numbers.Real | float) and 0 < float(decay) <= 1):
            raise ValueError(f"decay is {decay!r}, but must be above 0 and at most 1.")
        input_count = max(convert_to_floats("u_min", u_min).size, convert_to_floats("u_max", u_max).size)
        bounds = lower, upper = convert_to_bounds(("u_min", "u_max"), u_min, u_max, input_count, "input")
        ocp = _define_problem(step, barrier, n_states, bounds, horizon, float(decay))
        transcription = create_transcription(ocp.definition, create_settings(_DEFAULT_SETTINGS | settings))
        input_range = np.where((0 < upper - lower) & (upper - lower < np.inf), upper - lower, 1.0)
        functions = trace_rollout(transcription.stages.step, barrier, horizon, float(decay), input_range)
        self._set_up(transcription, functions, input_range)
        self.reset()

    def _set_up(self, transcription: Transcription, functions: RolloutFunctions, input_range: Vector) -> None:
        self._transcription, self._functions, self._input_range = transcription, functions, input_range
        solver, horizon = transcription.solver, transcription.stages.horizon
        self._rollout = rollout = Rollout(functions, horizon)
        lower, upper = (table[0] for table in transcription.get_input_bounds())
        self._neutral_input, self._memory = np.clip(0.0, lower, upper), np.zeros(2)
        transcription.schedules["target"][1:], transcription.schedules["weight"][0] = self._neutral_input, 1.0
        transcription.split_rows(solver.lower)[1][:] = -np.inf  # No condition applies past the horizon.
        vectors = solver.soft_penalty, rollout.start, rollout.metrics, self._neutral_input
        fallback_inputs = _create_fallback_inputs(self._neutral_input, lower, upper)
        self._state = get_entry_point(filter_policy.create_filter)(
            transcription.layout,
            (*vectors, input_range, compute_stage_weights(horizon), self._memory),
            (rollout.inputs, rollout.states, rollout.sensitivity, fallback_inputs),
        )
        self._start, self._resume = (
            get_entry_point(filter_policy.start_filter),
            get_entry_point(filter_policy.run_filter),
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return self._transcription, self._functions, self._input_range, self._rollout.inputs, self._memory

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._set_up(*state[:3])
        self._rollout.inputs[:], self._memory[:] = state[3:]

    def reset(self) -> None:
        """Discard the last plan, as for a new episode."""
        self._rollout.inputs[:] = self._neutral_input
        self._memory[filter_policy.HAS_MULTIPLIERS], self._memory[filter_policy.PENALTY_FACTOR] = 0.0, 1.0

    def filter(self, state: Any, u_nominal: Any) -> FilteredInput:
        """Return the input to apply in `state` instead of `u_nominal`. Raises ValueError if either is not finite."""
        start_time, rollout, is_solved = perf_counter(), self._rollout, True
        state = convert_to_sized_vector("state", state, rollout.start.size, "state")
        nominal = convert_to_sized_vector("u_nominal", u_nominal, self._neutral_input.size, "input")
        if (request := self._start(self._state, state, nominal)) == filter_policy.INVALID_INPUT:
            convert_to_finite_vector("state", state, state.size, "state")
            convert_to_finite_vector("u_nominal", nominal, nominal.size, "input")
        while request != filter_policy.DONE:
            if request == filter_policy.SIMULATE:
                rollout.simulate()
            elif request == filter_policy.DIFFERENTIATE:
                rollout.differentiate()
            else:
                is_solved = self._run_sqp(start_time)
            request = self._resume(self._state, is_solved)
        inputs, violated_barriers = rollout.inputs.copy(), rollout.get_violated_barriers()
        return FilteredInput(inputs[0].copy(), not violated_barriers, violated_barriers, rollout.states.copy(), inputs)

    def _run_sqp(self, start_time: float) -> bool:
        """Return False if the model is undefined at the plan."""
        solver = self._transcription.solver
        solver.initial_penalty_factor = _DYNAMICS_PENALTY_FACTOR * self._memory[filter_policy.PENALTY_FACTOR]
        try:
            solver.run(start_time, RESUMED)
        except UndefinedStartError:
            return False
        return True


def _create_fallback_inputs(neutral: Vector, lower: Vector, upper: Vector) -> Array2D:
    """Return constant inputs for the whole horizon: `neutral`, and `neutral` with one entry at a finite bound."""
    extremes = np.where(np.tile(np.eye(neutral.size), (2, 1)), np.repeat([lower, upper], neutral.size, axis=0), neutral)
    return np.unique(np.vstack([extremes[np.isfinite(extremes).all(axis=1)], neutral]), axis=0)


def _define_problem(
    step: Any, barrier: Any, state_count: int, bounds: tuple[Vector, Vector], horizon: int, decay: float
) -> OCP:
    """Return the problem of the least change of the first input, subject to the barrier conditions."""

    def compute_next_state(s: Any, u: Any) -> Any:
        return trace_function("step", step, (s, u), {}, state_count)

    def compute_margin(s: Any, u: Any) -> Any:
        next_value, value = (
            trace_function("barrier", barrier, (state,), {}) for state in (compute_next_state(s, u), s)
        )
        return next_value - (1 - decay) * value

    ocp = OCP(
        compute_next_state,
        n_states=state_count,
        n_inputs=bounds[0].size,
        horizon=horizon,
        stage_cost=lambda s, u, target, weight: weight * ca.sumsqr(u - target),
        u_min=bounds[0],
        u_max=bounds[1],
        parameters={"target": np.zeros(bounds[0].size), "weight": _LATER_INPUT_WEIGHT},
    )
    ocp.add_constraint("barrier", compute_margin, lower=0.0)
    return ocp
