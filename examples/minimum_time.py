"""The fastest lane change of a car, from rest to rest. The final time is a variable."""

import casadi as ca
import numpy as np

from flexqp.control import OCP

HORIZON, WHEELBASE = 50, 2.7
GOAL = np.array([20, 4, 0, 0])


def compute_derivative(s, u):
    """The state is position, heading, speed and steering angle. The inputs are acceleration and steering rate."""
    return [s[3] * ca.cos(s[2]), s[3] * ca.sin(s[2]), s[3] * ca.tan(s[4]) / WHEELBASE, u[0], u[1]]


ocp = OCP(
    compute_derivative,
    n_states=5,
    n_inputs=2,
    horizon=HORIZON,
    dt=0.2,  # The guess of the final time is horizon * dt.
    final_time=(0.5, 60),
    terminal_cost=lambda s, final_time: final_time,
    u_min=[-4, -0.6],
    u_max=[2.5, 0.6],
    s_min=[-np.inf, -np.inf, -np.inf, -3, -0.6],
    s_max=[np.inf, np.inf, np.inf, 10, 0.6],
)
ocp.add_constraint("goal", lambda s: s[:4], GOAL, GOAL, terminal=True)
plan = ocp.solve(np.zeros(5), s_guess=np.linspace([0, 0, 0, 1, 0], [*GOAL[:3], 1, 0], HORIZON + 1))
print(f"{plan.status}: {plan.final_time:.2f} s")
