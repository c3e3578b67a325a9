"""SQP subproblems of generated control problems, for the training of the bundled policy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from flexqp.control import MPC, OCP, SafetyFilter
from flexqp.learn.episodes import Example
from flexqp.nlp.models.symbolic import ca
from flexqp.problem import Problem

_EXAMPLES_PER_RUN = 4  # The examples of one run are strongly correlated.


class _ExampleRecorder(list[Example]):
    def add(self, problem: Problem, warm: bool) -> None:
        self.append((self[-1][1] if warm and self else None, problem))


def _create_bicycle_dynamics(rng: Generator) -> Callable[..., Any]:
    """Return dynamics with the states position, heading and speed, and the inputs steering and acceleration."""
    wheelbase = rng.uniform(0.3, 1.5)
    return lambda s, u: [s[3] * ca.cos(s[2]), s[3] * ca.sin(s[2]), s[3] * u[0] / wheelbase, u[1]]


def _create_obstacle_constraints(rng: Generator) -> Callable[..., Any]:
    count = rng.integers(1, 6)
    shapes = list(zip(rng.uniform([2, -1.5], [7, 1.5], (count, 2)), rng.uniform(0.3, 1.0, (count, 2)), strict=True))
    return lambda s, u=None: [ca.sumsqr((s[:2] - centre) / axes) - 1 for centre, axes in shapes]


def _create_regulator(
    rng: Generator, dynamics: Any, goal: Any, u_max: Any, dt: float, settings: Any, **limits: Any
) -> OCP:
    """Return an OCP with random quadratic stage costs, a larger terminal cost, and sometimes a terminal constraint."""
    q, r = 10 ** rng.uniform(-1, 0.5, len(goal)), 10 ** rng.uniform(-2, 0, len(u_max))
    terminal_weight = 10 ** rng.uniform(0, 2)
    ocp = OCP(
        dynamics,
        n_states=len(goal),
        n_inputs=len(u_max),
        horizon=int(rng.integers(12, 40)),
        dt=dt,
        stage_cost=lambda s, u: ca.dot(ca.DM(q), (s - goal) ** 2) + ca.dot(ca.DM(r), u**2),
        terminal_cost=lambda s: terminal_weight * ca.dot(ca.DM(q), (s - goal) ** 2),
        u_min=-np.array(u_max),
        u_max=u_max,
        **limits,
        **settings,
    )
    if rng.random() < 0.35:
        ocp.add_constraint("goal", lambda s: s - goal, 0, 0, terminal=True)
    return ocp


def _create_car_ocp(rng: Generator, settings: Any) -> tuple[OCP, Any]:
    goal, max_state = np.r_[9, rng.uniform(-2, 2), rng.uniform(-1, 1), 0], [np.inf] * 3 + [rng.uniform(3, 6)]
    ocp = _create_regulator(
        rng,
        _create_bicycle_dynamics(rng),
        goal,
        [rng.uniform(0.5, 1.5), rng.uniform(2, 6)],
        0.2,
        settings,
        s_max=max_state,
    )
    ocp.add_constraint(
        "obstacles", _create_obstacle_constraints(rng), 0, penalty=np.inf if rng.random() < 0.7 else 100.0
    )
    return ocp, np.r_[0, rng.uniform(-1, 1, 2), rng.uniform(0, 2)]


def _create_pendulum_ocp(rng: Generator, settings: Any) -> tuple[OCP, Any]:
    """A chain of pendulums joined by springs, with a weak motor on every other one."""
    count, spring = int(rng.integers(1, 5)), rng.uniform(1, 5)
    coupling = spring * np.diff(np.eye(count), axis=0).T @ np.diff(np.eye(count), axis=0)

    def dynamics(s: Any, u: Any) -> Any:
        return ca.vertcat(s[count:], np.eye(count)[:, ::2] @ u - 5 * ca.sin(s[:count]) - coupling @ s[:count])

    goal, torque = np.repeat([np.pi, 0], count), [rng.uniform(3, 12)] * ((count + 1) // 2)
    return _create_regulator(rng, dynamics, goal, torque, 0.15, settings), rng.uniform(-0.7, 0.7, 2 * count)


def _create_lander_ocp(rng: Generator, settings: Any) -> tuple[OCP, Any]:
    """A rocket in the plane: position, tilt and their rates; thrust beyond its weight, and torque."""

    def dynamics(s: Any, u: Any) -> Any:
        return ca.vertcat(s[3:], -(4 + u[0]) * ca.sin(s[2]), (4 + u[0]) * ca.cos(s[2]) - 4, u[1])

    ocp = _create_regulator(rng, dynamics, np.zeros(6), [rng.uniform(2, 4), rng.uniform(1, 6)], 0.15, settings)
    ocp.add_constraint("glide slope", lambda s, u: s[1] + 0.1 - 0.1 * s[0] ** 2, 0)
    return ocp, rng.uniform([-3, 2, -0.6, -1, -1, -0.5], [3, 5, 0.6, 1, 1, 0.5])


def _record_safety_filter(rng: Generator, recorder: _ExampleRecorder) -> None:
    dynamics, state = _create_bicycle_dynamics(rng), np.r_[0, rng.uniform(-1, 1), 0, 2]

    def step(s: Any, u: Any) -> Any:
        return s + 0.1 * ca.vertcat(*dynamics(s, u))

    limits = {"u_min": [-1, -1], "u_max": [1, 2], "horizon": int(rng.integers(8, 20)), "decay": rng.uniform(0.1, 0.5)}
    safety_filter = SafetyFilter(step, _create_obstacle_constraints(rng), n_states=4, recorder=recorder, **limits)  # type: ignore[arg-type]
    for _ in range(25):
        state = safety_filter.filter(state, [-state[2], 3 - state[3]]).states[1] + 0.02 * rng.standard_normal(4)


def _record_random_run(rng: Generator) -> _ExampleRecorder:
    recorder, scenario = _ExampleRecorder(), rng.random()
    if scenario < 0.2:
        _record_safety_filter(rng, recorder)
        return recorder
    create_ocp = (_create_car_ocp, _create_car_ocp, _create_pendulum_ocp, _create_lander_ocp)[rng.integers(4)]
    ocp, state = create_ocp(rng, {"recorder": recorder, "max_iterations": 16})
    controller = MPC(ocp, real_time=rng.random() < 0.5)
    for _ in range(6 if scenario < 0.4 else 1):
        if plan := controller.step(state).plan:
            state = plan.states[1] + 0.02 * rng.standard_normal(state.size)
    return recorder


def generate_sqp_examples(seed: int, count: int) -> list[Example]:
    """Return `count` convex subproblems, each paired with the problem that provided its warm start, or None."""
    rng, examples = np.random.default_rng(seed), list[Example]()
    while len(examples) < count:
        recorded = _record_random_run(rng)
        examples += [recorded[k] for k in rng.permutation(len(recorded))[:_EXAMPLES_PER_RUN]]
    return examples[:count]
