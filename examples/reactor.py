"""A stirred reactor in SI units. Its cooling jacket is 50 times as fast as a stage, so the dynamics are stiff."""

import casadi as ca
import numpy as np

from flexqp.control import OCP

STATE_SETPOINT, INPUT_SETPOINT = np.array([500, 350, 300]), np.array([0.1 / 60, 41667])


def compute_derivative(s, u):
    """The state is concentration, temperature and jacket temperature. The inputs are flow and cooling power."""
    reaction_rate, heat_flow = 1.2e9 * ca.exp(-8750 / s[1]) * s[0], 833.33 * (s[1] - s[2])
    heating = u[0] / 0.1 * (350 - s[1]) + 5e4 / 239e3 * reaction_rate - heat_flow / 23900
    return [u[0] / 0.1 * (1000 - s[0]) - reaction_rate, heating, (heat_flow - u[1]) / 50]


def compute_state_cost(s):
    return ca.sumsqr((s - STATE_SETPOINT) / np.array([100, 5, 100]))


ocp = OCP(
    compute_derivative,
    n_states=3,
    n_inputs=2,
    horizon=30,
    dt=3.0,
    integrator="collocation",
    stage_cost=lambda s, u: compute_state_cost(s) + 0.1 * ca.sumsqr((u - INPUT_SETPOINT) / np.array([1e-3, 3e4])),
    terminal_cost=lambda s: 10 * compute_state_cost(s),
    u_min=[5e-4, 0],
    u_max=[3e-3, 1.5e5],
    s_min=[0, 280, 200],
    s_max=[1000, 400, 400],
)
plan = ocp.solve([682.2, 333.9, 290.8], u_guess=INPUT_SETPOINT)
print(f"{plan.status}: cost {plan.cost:.1f}, final temperature {plan.states[-1, 1]:.0f} K")
