"""Seeded trajectory problems by multiple shooting, in the stage order that Fatrop detects."""

from collections.abc import Callable
from typing import Any

import casadi as ca
import numpy as np
from numpy import inf, pi

from benchmarks.nonlinear.case import Case, Task
from flexqp.control import OCP
from flexqp.control.integrators import integrate_rk4
from flexqp.demos import models

HORIZON = 50


def _create_shooting_case(
    name: str,
    compute_derivative: Callable[[Any, Any], Any],
    start: np.ndarray,
    goal: np.ndarray,
    *,
    dt: float,
    q: Any,
    r: Any,
    u_min: Any,
    u_max: Any,
    u_neutral: Any = 0.0,
    s_max: Any = inf,
    q_end: Any = None,
    path: Callable[[Any], Any] = lambda s: ca.SX(0, 1),
    rk4: bool = False,
    straight: bool = False,
) -> Case:
    """Keep path(s) >= 0. Without `q_end` the goal is hard. The guess stays at the start, or goes `straight`."""
    ns, nu = len(start), len(u_min)
    u_neutral, s_max = np.full(nu, u_neutral, float), np.full(ns, s_max, float)
    s_guess = np.linspace(start, goal if straight else start, HORIZON + 1)

    def step(s: Any, u: Any) -> Any:
        return (
            integrate_rk4(lambda at: compute_derivative(at, u), s, dt, 1) if rk4 else s + dt * compute_derivative(s, u)
        )

    def stage_cost(s: Any, u: Any) -> Any:
        return ca.dot(ca.DM(q), (s - goal) ** 2) + ca.dot(ca.DM(r), (u - u_neutral) ** 2)

    def terminal_cost(s: Any) -> Any:
        return 0 if q_end is None else ca.dot(ca.DM(q_end), (s - goal) ** 2)

    def create_ocp(**settings: Any) -> OCP:
        sizes = {"n_states": ns, "n_inputs": nu, "horizon": HORIZON}
        bounds = {"u_min": u_min, "u_max": u_max, "s_min": -s_max, "s_max": s_max}
        ocp = OCP(step, stage_cost=stage_cost, terminal_cost=terminal_cost, **sizes, **bounds, **settings)
        ocp.add_constraint("path", lambda s, u: path(s), lower=0)
        if q_end is None:
            ocp.add_constraint("goal", lambda s: s - goal, 0, 0, terminal=True)
        return ocp

    s, u = ca.SX.sym("s", ns), ca.SX.sym("u", nu)
    stage = ca.Function("stage", [s, u], [step(s, u), stage_cost(s, u), path(s)], {"cse": True})
    states = [ca.SX.sym(f"s{k}", ns) for k in range(HORIZON + 1)]
    x, f, rows = [], terminal_cost(states[-1]), []  # A row is an expression and its upper limit; the lower is zero.
    for k in range(HORIZON):
        x += [states[k], ca.SX.sym(f"u{k}", nu)]
        next_state, cost, clearance = stage(*x[-2:])
        f += cost
        rows += [(states[k + 1] - next_state, 0), (clearance, inf) if k else (states[0] - start, 0)]
    rows.append((states[-1] - goal, 0) if q_end is None else (path(states[-1]), inf))

    def stack_stages(state: np.ndarray, control: Any) -> np.ndarray:
        table = np.c_[np.broadcast_to(state, (HORIZON + 1, ns)), np.broadcast_to(control, (HORIZON + 1, nu))]
        return table.ravel()[:-nu]

    ubg = np.concatenate([np.full(row.numel(), upper, float) for row, upper in rows])
    nlp = {"x": ca.vertcat(*x, states[-1]), "f": f, "g": ca.vertcat(*(row for row, _ in rows))}
    bounds = stack_stages(-s_max, u_min), stack_stages(s_max, u_max), np.zeros_like(ubg), ubg
    return Case(
        name, nlp, stack_stages(s_guess, u_neutral), *bounds, task=Task(create_ocp, stage, start, s_guess, u_neutral)
    )


def dubins(seed: int, straight: bool = False) -> Case:
    """A unicycle among five discs near the straight route."""
    rng = np.random.default_rng(seed)
    start, goal = rng.uniform([-5, -5, -pi], [-3, 5, pi]), rng.uniform([3, -5, -pi], [5, 5, pi])
    discs: list[tuple[np.ndarray, float]] = []
    while len(discs) < 5:
        centre = start[:2] + rng.uniform() * (goal - start)[:2] + rng.normal(size=2)
        radius = rng.uniform(0.3, 1.0)
        if min(np.linalg.norm(centre - end[:2]) for end in (start, goal)) > radius + 0.3:
            discs.append((centre, radius))
    weights = {"q": [1, 1, 0.1], "r": [0.1, 0.1], "q_end": [100, 100, 10]}
    return _create_shooting_case(
        f"dubins{seed}", models.compute_unicycle_derivative, start, goal, dt=0.1, u_min=[-4, -3],
        u_max=[4, 3], straight=straight,
        path=lambda s: models.compute_clearances(s[:2], *zip(*discs, strict=True)), **weights,
    )  # fmt: skip


def dubins_straight(seed: int) -> Case:
    """The same from a guess that runs through the discs."""
    return dubins(seed, straight=True)


def quadrotor(seed: int) -> Case:
    rng = np.random.default_rng(seed)
    start, goal = rng.uniform(-1, 1, 12) * np.repeat([3, 0.5, 1, 0.5], 3), np.r_[rng.uniform(-3, 3, 3), np.zeros(9)]
    q = np.repeat([1, 1, 0.1, 0.1], 3)
    return _create_shooting_case(
        f"quadrotor{seed}", models.compute_quadrotor_derivative, start, goal, dt=0.05,
        q=q, r=[0.01, 1, 1, 1], q_end=100 * q,
        u_min=[0, -0.5, -0.5, -0.5], u_max=[20, 0.5, 0.5, 0.5], u_neutral=[models.GRAVITY, 0, 0, 0],
    )  # fmt: skip


def cartpole(seed: int) -> Case:
    """A swing-up on a short rail, to a hard goal. The state is position, angle from hanging, and their rates."""
    rng = np.random.default_rng(seed)
    mass, length = rng.uniform([0.1, 0.4], [0.4, 0.7])

    def compute_derivative(s: Any, u: Any) -> Any:
        sin, cos = ca.sin(s[1]), ca.cos(s[1])
        acceleration = (u[0] + mass * sin * (length * s[3] ** 2 + models.GRAVITY * cos)) / (1 + mass * sin**2)
        return ca.vertcat(s[2], s[3], acceleration, -(acceleration * cos + models.GRAVITY * sin) / length)

    start = np.r_[rng.uniform([-0.5, -0.3], [0.5, 0.3]), 0, 0]
    return _create_shooting_case(
        f"cartpole{seed}", compute_derivative, start, np.array([0, pi, 0, 0]), dt=0.05, rk4=True,
        q=[1, 1, 0.1, 0.1], r=[0.1], u_min=[-12], u_max=[12], s_max=[1.5, inf, inf, inf],
    )  # fmt: skip


def parking(seed: int) -> Case:
    """A unicycle at rest with a hard goal to its side. Its linearisation cannot move sideways at all."""
    rng = np.random.default_rng(seed)
    goal = np.r_[rng.uniform(-1, 1) * (seed % 2), rng.uniform(1, 3) * rng.choice([-1, 1]), 0]
    return _create_shooting_case(
        f"parking{seed}", models.compute_unicycle_derivative, np.zeros(3), goal, dt=0.1,
        q=[0.1, 0.1, 0.1], r=[1, 1], u_min=[-2, -1.5], u_max=[2, 1.5],
    )  # fmt: skip


FAMILIES = {family.__name__: family for family in (dubins, quadrotor, cartpole)}
INCONSISTENT_STARTS = {family.__name__: family for family in (dubins_straight, parking)}
