"""The decisions of one step of MPC, as a compiled state machine.

`start_step` and `resume_step` return a request, which the caller serves before it resumes: `SHIFT`, `DONE`, or the kind
of solve to run on the transcription.
"""

from typing import TYPE_CHECKING

import numpy as np

from flexqp._jit.arrays import Array2D, Vector, to_signed
from flexqp._jit.calls import get_entry_point
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import Record
from flexqp.control.plan import write_guess
from flexqp.control.warm_start import StageLayout, set_initial_conditions
from flexqp.data.vectors import copy_vector, create_filled, fill_vector
from flexqp.nlp.context import COLD

if TYPE_CHECKING:
    from flexqp.control.transcription import Transcription

SHIFT, DONE = -1, -2
HAS_PLAN, IS_WARM, HAS_INPUT, HAS_STATE_GUESS = range(4)  # The entries of `StepPolicy.flags`.
_AFTER_SHIFT, _AFTER_SOLVE_FROM_PLAN, _AFTER_SOLVE_FROM_GUESS = range(3)


class StepPolicy(Record):
    layout: StageLayout
    warm_kind: int
    collocation_times: Vector
    final_time: float  # Its guess, or NaN if it is fixed.

    # The arrays of a `StepMemory`.
    flags: Vector
    input: Vector
    state_guess: Array2D
    input_guess: Array2D

    state: Vector
    saved_point: Vector
    resume_point: int


@entry
def _create_policy(
    layout: StageLayout,
    warm_kind: int,
    final_time: float,
    vectors: tuple[Vector, Vector, Vector],
    guess: tuple[Array2D, Array2D],
) -> StepPolicy:
    policy, zero = StepPolicy(), np.float64(0.0)
    policy.layout, policy.warm_kind, policy.final_time = layout, warm_kind, final_time
    policy.collocation_times, policy.flags, policy.input = vectors
    policy.state_guess, policy.input_guess = guess
    policy.state, policy.saved_point = create_filled(layout.state_count, zero), create_filled(layout.w.size, zero)
    return policy


class StepMemory:
    """With the solver's point, this is all that a step keeps for the next. `input` is the last one that it returned."""

    def __init__(self, horizon: int, state_count: int, input_count: int) -> None:
        self.flags, self.input = np.zeros(4), np.zeros(input_count)
        self.state_guess, self.input_guess = np.zeros((horizon + 1, state_count)), np.zeros((horizon, input_count))

    def set_guess(self, states: Array2D | None, inputs: Array2D | None) -> None:
        self.flags[HAS_STATE_GUESS] = states is not None
        self.state_guess[:], self.input_guess[:] = (0.0 if table is None else table for table in (states, inputs))

    def create_policy(self, transcription: Transcription, warm_kind: int) -> StepPolicy:
        stages = transcription.stages
        final_time = float(stages.final_time[2]) if stages.final_time else np.nan
        vectors = np.array(stages.collocation_times, float), self.flags, self.input
        guess = self.state_guess, self.input_guess
        return get_entry_point(_create_policy)(transcription.layout, warm_kind, final_time, vectors, guess)


@kernel
def _load_guess(policy: StepPolicy) -> None:
    states = policy.state_guess[: len(policy.state_guess) if policy.flags[HAS_STATE_GUESS] else 0]
    write_guess(policy.layout, policy.state, (states, policy.input_guess), policy.collocation_times, policy.final_time)


@entry
def reset_policy(policy: StepPolicy) -> None:
    """Discard the last plan and the last input."""
    fill_vector(policy.flags[:HAS_STATE_GUESS], np.float64(0.0))
    fill_vector(policy.state, np.float64(0.0))
    _load_guess(policy)


@entry
def override_input(policy: StepPolicy, previous_input: Vector) -> None:
    """Replace the input that the last step returned."""
    copy_vector(previous_input, policy.input)
    policy.flags[HAS_INPUT] = 1.0


@kernel
def _use_planned_input(policy: StepPolicy) -> int:
    """Finish a step that has no new plan."""
    layout, window = policy.layout, policy.layout.first_input_window
    for j in range(policy.input.size):
        policy.input[j] = clip(layout.w[layout.augmented_count + j], window[0, j], window[1, j])
    policy.flags[HAS_INPUT] = 1.0
    return DONE


@kernel
def _solve_from_guess(policy: StepPolicy) -> int:
    copy_vector(policy.layout.w, policy.saved_point)
    _load_guess(policy)
    policy.resume_point = _AFTER_SOLVE_FROM_GUESS
    return to_signed(COLD)


@kernel
def _begin_solve(policy: StepPolicy) -> int:
    previous_input = policy.input[: policy.input.size if policy.flags[HAS_INPUT] else 0]
    if not set_initial_conditions(policy.layout, policy.state, previous_input):
        return _use_planned_input(policy)
    if not policy.flags[HAS_PLAN]:
        return _solve_from_guess(policy)
    policy.resume_point = _AFTER_SOLVE_FROM_PLAN
    return policy.warm_kind if policy.flags[IS_WARM] else COLD


@entry
def start_step(policy: StepPolicy, state: Vector) -> int:
    copy_vector(state, policy.state)
    policy.resume_point = _AFTER_SHIFT
    return SHIFT if policy.flags[HAS_PLAN] else _begin_solve(policy)


@entry
def resume_step(policy: StepPolicy, first_input: Vector) -> int:
    """After a solve, `first_input` is that of its plan, or is empty if the model was undefined at the start."""
    if policy.resume_point == _AFTER_SHIFT:
        return _begin_solve(policy)
    if first_input.size:
        copy_vector(first_input, policy.input)
        policy.flags[HAS_PLAN] = policy.flags[IS_WARM] = policy.flags[HAS_INPUT] = 1.0
        return DONE
    if policy.resume_point == _AFTER_SOLVE_FROM_PLAN:
        return _solve_from_guess(policy)
    copy_vector(policy.saved_point, policy.layout.w)
    return _use_planned_input(policy)
