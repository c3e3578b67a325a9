"""Each demo solves its problem, and returns a summary line and a figure."""

from typing import Any

import numpy as np

from flexqp import plots
from flexqp.control import OCP, Trajectory
from flexqp.demos import driving, models
from flexqp.nlp.models.symbolic import ca

DemoOutput = tuple[str, Any]
_GOAL_RADIUS = 0.12  # Just above half the distance that the car covers in one step.


def _format_summary(plan: Trajectory) -> str:
    result = plan.result
    return f"{plan.status}: cost {plan.cost:.2f}, {result.iterations} iterations, {1e3 * result.solve_time:.1f} ms"


def run_dubins() -> DemoOutput:
    """Plan a car's path among discs, from an infeasible straight-line guess."""
    start, goal, horizon, dt = np.array([-4.5, -1, 1.2]), np.array([4.5, 1, 0]), 50, 0.1
    discs = np.array([[-2.6, -0.9, 0.8], [-1.7, 1.5, 0.7], [-0.1, 0.35, 0.9], [0.9, -1.9, 0.7], [2.5, 0.2, 0.7]])
    ocp = OCP(
        models.compute_unicycle_derivative,
        n_states=3,
        n_inputs=2,
        horizon=horizon,
        dt=dt,
        stage_cost=lambda s, u: ca.sumsqr(u),
        u_min=[0, -2],
        u_max=[3, 2],
    )
    ocp.add_constraint("discs", lambda s, u: models.compute_clearances(s[:2], discs[:, :2], discs[:, 2] + 0.1), lower=0)
    ocp.add_constraint("goal", lambda s: s - goal, 0, 0, terminal=True)
    plan = ocp.solve(start, s_guess=(guess := np.linspace(start, goal, horizon + 1)))
    names: dict[str, Any] = {"state_names": ["x", "y", "heading"], "control_names": ["speed", "turn rate"]}
    runs = {"plan": plan.states, "guess": guess}
    return _format_summary(plan), plots.trajectory(
        runs, plan.inputs, dt=dt, plane=(0, 1), obstacles=discs, goal=goal[:2], **names
    )


def run_quadrotor() -> DemoOutput:
    """Plan a quadrotor's flight over one bar and under another, ending in a hover."""
    goal, hover, dt = np.r_[6, 0.5, 0.5, np.zeros(9)], np.array([models.GRAVITY, 0, 0, 0]), 0.06
    bars = np.array([[2, -0.3, 0.8], [4.2, 1, 0.7]])
    ocp = OCP(
        models.compute_quadrotor_derivative,
        n_states=12,
        n_inputs=4,
        horizon=50,
        dt=dt,
        stage_cost=lambda s, u: 0.1 * ca.sumsqr(s - goal) + 0.01 * (u[0] - hover[0]) ** 2 + ca.sumsqr(u[1:]),
        terminal_cost=lambda s: 100 * ca.sumsqr(s - goal),
        u_min=[0, -0.5, -0.5, -0.5],
        u_max=[20, 0.5, 0.5, 0.5],
    )
    ocp.add_constraint(
        "bars", lambda s, u: models.compute_clearances(s[[0, 2]], bars[:, :2], bars[:, 2] + 0.1), lower=0
    )
    plan = ocp.solve(np.zeros(12), u_guess=hover)
    return _format_summary(plan), plots.trajectory(
        plan.states[:, :6],
        plan.inputs * [1 / models.GRAVITY, 1, 1, 1],
        dt=dt,
        state_names=["x", "y", "z", "roll", "pitch", "yaw"],
        control_names=["thrust / weight", "roll torque", "pitch torque", "yaw torque"],
        plane=(0, 2),
        obstacles=bars,
        goal=goal[[0, 2]],
    )


def run_safety_filter() -> DemoOutput:
    """Simulate a controller that steers straight at the goal, with and without the safety filter."""
    course = driving.Course(seed=4)
    filters = {"filtered": course.create_filter(), "unfiltered": lambda state, nominal: nominal}
    drives = {label: course.drive(filter_input, goal_radius=_GOAL_RADIUS) for label, filter_input in filters.items()}
    outcomes = [
        f"{label}: {'collided' if drive.collided else 'reached the goal' if drive.finished else 'timed out'}"
        for label, drive in drives.items()
    ]
    figure = plots.trajectory(
        {label: drive.states for label, drive in drives.items()},
        {label: drive.inputs for label, drive in drives.items()},
        dt=driving.DT,
        state_names=["x", "y", "heading"],
        control_names=["speed", "turn rate"],
        plane=(0, 1),
        obstacles=np.c_[course.centres, course.radii],
        goal=course.goal,
    )
    return f"{'; '.join(outcomes)}; {1e3 * np.median(drives['filtered'].seconds):.2f} ms per call", figure
