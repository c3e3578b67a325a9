"""A car tracks a circular reference, and avoids a disc that lies on it."""

import casadi as ca
import numpy as np

from flexqp.control import MPC, OCP

DT, HORIZON = 0.1, 20


def compute_next_state(s, u):
    """The state is position and heading, and the inputs are speed and turn rate."""
    return s + DT * ca.vertcat(u[0] * ca.cos(s[2]), u[0] * ca.sin(s[2]), u[1])


ocp = OCP(
    compute_next_state,
    n_states=3,
    n_inputs=2,
    horizon=HORIZON,
    stage_cost=lambda s, u, target: ca.sumsqr(s[:2] - target) + 0.01 * ca.sumsqr(u),
    u_min=[0, -2],
    u_max=[2, 2],
    parameters={"target": [0, 0]},
)
ocp.add_constraint("disc", lambda s, u: ca.sumsqr(s[:2] - [0, 2.1]), lower=0.4**2, penalty=100)
controller, state, clearance = MPC(ocp, real_time=True), np.array([2, 0, np.pi / 2]), np.inf

for k in range(80):
    angles = 0.5 * DT * (k + np.arange(HORIZON + 1))
    targets = 2 * np.c_[np.cos(angles), np.sin(angles)]  # One for each stage.
    state = compute_next_state(state, controller.step(state, target=targets).u).full().ravel()
    clearance = min(clearance, np.linalg.norm(state[:2] - [0, 2.1]))
print(f"{np.linalg.norm(state[:2] - targets[1]):.1f} from the target, and never within {clearance:.1f} of the disc")
