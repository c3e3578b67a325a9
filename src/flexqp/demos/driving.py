"""A car with a positive minimum speed, a nominal controller that ignores the obstacles, and random disturbances."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Array2D, Vector
from flexqp.control import SafetyFilter
from flexqp.demos import models

DT, HORIZON, DECAY = 0.1, 20, 0.2
U_MIN, U_MAX = np.array([1.0, -1.5]), np.array([2.0, 1.5])
_SAFETY_MARGIN, _MAX_DISTURBANCE, _MAX_STEPS = 0.05, 0.04, 150

Filter = Callable[[Vector, Vector], Vector]
"""Maps the state and the nominal input to the applied input."""


class Drive(NamedTuple):
    states: Array2D
    inputs: Array2D
    collided: bool
    finished: bool
    seconds: list[float]  # The duration of each filter call.


def step(s: Any, u: Any) -> Any:
    return s + DT * models.compute_unicycle_derivative(s, u)


class Course:
    """Eight random discs between a start and a goal."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.start, self.goal = np.r_[-6, rng.uniform(-2, 2), rng.uniform(-0.5, 0.5)], np.r_[6, rng.uniform(-2, 2)]
        self.centres, self.radii = rng.uniform([-3.5, -3], [4, 3], (8, 2)), rng.uniform(0.3, 0.8, 8)
        self._disturbances = np.c_[
            rng.uniform(-_MAX_DISTURBANCE, _MAX_DISTURBANCE, (_MAX_STEPS, 2)), np.zeros(_MAX_STEPS)
        ]

    def barrier(self, s: Any) -> Any:
        return models.compute_clearances(s[:2], self.centres, self.radii + _SAFETY_MARGIN)

    def create_filter(self, **settings: Any) -> Filter:
        options: dict[str, Any] = {"u_min": U_MIN, "u_max": U_MAX, "horizon": HORIZON, "decay": DECAY}
        safety_filter = SafetyFilter(step, self.barrier, n_states=3, **options, **settings)
        return lambda state, nominal: safety_filter.filter(state, nominal).u

    def drive(self, filter_input: Filter, clock: Callable[[], float] = perf_counter, goal_radius: float = 0.7) -> Drive:
        """Simulate the closed loop until a collision, arrival within `goal_radius` of the goal, or the step limit."""
        states, inputs, seconds, collided, finished = [self.start], [], [], False, False
        for disturbance in self._disturbances:
            state = states[-1]
            dx, dy = self.goal - state[:2]
            bearing = np.arctan2(dy, dx) - state[2]
            nominal = np.clip([2.0, 2 * np.arctan2(np.sin(bearing), np.cos(bearing))], U_MIN, U_MAX)
            start_time = clock()
            u = np.clip(filter_input(state, nominal), U_MIN, U_MAX)
            seconds.append(clock() - start_time)
            inputs.append(u)
            state = step(state, u).full().ravel() + disturbance
            states.append(state)
            collided = bool((np.linalg.norm(self.centres - state[:2], axis=1) < self.radii).any())
            finished = not collided and bool(np.linalg.norm(self.goal - state[:2]) < goal_radius)
            if collided or finished:
                break
        return Drive(np.array(states), np.array(inputs), collided, finished, seconds)
