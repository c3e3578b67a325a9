"""The steps of a training run, with their validation and checkpoints: gradient descent, then evolution strategies."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flexqp.learn import checkpoints
from flexqp.learn.evolution import EvolutionStrategy
from flexqp.learn.optimizer import GradientDescent
from flexqp.learn.selection import PolicySelection
from flexqp.policy.weights import Policy

_VALIDATION_COUNT = 25  # In each phase.
_MIN_VALIDATION_INTERVAL = 5  # Steps.
_CHECKPOINT_INTERVAL = 20.0  # Seconds.


class TrainingSchedule:
    """Offers candidates to `selection`, and saves the run with the ID `run_id` to `checkpoint`, if that is not None.

    Steps are numbered through both phases, so a checkpoint's step count identifies the phase of its arrays.
    """

    def __init__(self, selection: PolicySelection, checkpoint: Path | None, run_id: str) -> None:
        self._selection, self._checkpoint, self._run_id = selection, checkpoint, run_id
        self._save_time, self._stored_step_count = -math.inf, 0
        if checkpoint is not None and checkpoint.exists():
            _, self._stored_step_count = checkpoints.read_progress(checkpoint)

    def run_gradient_descent(self, descent: GradientDescent, update_count: int) -> Iterator[int]:
        """Take the remaining updates, and yield the step count after each."""
        if 0 < self._stored_step_count <= update_count:
            descent.parameters, descent.optimizer_state = self._load_state(descent.parameters, descent.optimizer_state)
            descent.step_count = self._stored_step_count

        def take_step() -> tuple[Any, ...]:
            return descent.take_step().policy, descent.parameters, descent.optimizer_state

        return self._run_phase(take_step, 0, update_count)

    def run_evolution(self, strategy: EvolutionStrategy, update_count: int, generation_count: int) -> Iterator[int]:
        """Run the remaining generations, which follow `update_count` updates, and yield the step count after each."""
        if self._stored_step_count > update_count:
            strategy.weights, strategy.velocity = self._load_state(strategy.weights, strategy.velocity)
            strategy.generation = self._stored_step_count - update_count
        return self._run_phase(
            lambda: (strategy.take_step(), strategy.weights, strategy.velocity), update_count, generation_count
        )

    def _load_state(self, *template: Any) -> list[Any]:
        assert self._checkpoint is not None
        best_tensors = self._selection.best_policy.tensors
        *state, best_tensors = checkpoints.load_arrays(self._checkpoint, self._run_id, (*template, best_tensors))
        self._selection.add_candidate(Policy(best_tensors))
        return state

    def _run_phase(self, take_step: Callable[[], tuple[Any, ...]], offset: int, length: int) -> Iterator[int]:
        """Run the steps after `offset`. `take_step` returns the new policy, followed by the state to save."""
        validation_interval = max(length // _VALIDATION_COUNT, _MIN_VALIDATION_INTERVAL)
        for step in range(max(self._stored_step_count - offset, 0) + 1, length + 1):
            policy, *state = take_step()
            if is_validation_step := step % validation_interval == 0 or step == length:
                self._selection.add_candidate(policy)
            is_save_due = is_validation_step or time.monotonic() - self._save_time > _CHECKPOINT_INTERVAL
            if self._checkpoint is not None and is_save_due:
                arrays = *state, self._selection.best_policy.tensors
                checkpoints.save_checkpoint(self._checkpoint, self._run_id, arrays, offset + step)
                self._save_time = time.monotonic()
            yield offset + step
