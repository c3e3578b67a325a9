"""Moving-horizon estimation of a pendulum's state, stiffness and damping, from noisy positions of its bob."""

import casadi as ca
import numpy as np

from flexqp.control import MPC, OCP

DT, HORIZON = 0.05, 30


def step(s, noise):
    """The state is the angle, its rate, and the two constant parameters. The input is the process noise."""
    rate = s[1] - DT * (s[2] * ca.sin(s[0]) + s[3] * s[1]) + noise
    return ca.vertcat(s[0] + DT * rate, rate, s[2:])


def compute_fit(s, measured):
    return ca.sumsqr((ca.vertcat(ca.sin(s[0]), ca.cos(s[0])) - measured) / 0.05)


rng, states = np.random.default_rng(0), [ca.DM([2, 0, 9.81, 0.3])]
for _ in range(3 * HORIZON):
    states.append(step(states[-1], 0.005 * rng.normal()))
angles = np.array([float(state[0]) for state in states])
measurements = np.c_[np.sin(angles), np.cos(angles)] + 0.05 * rng.normal(size=(angles.size, 2))

prior = np.array([1.5, 0, 7, 0.1])
ocp = OCP(
    step,
    n_states=4,
    n_inputs=1,
    horizon=HORIZON,
    free_start=True,
    initial_cost=lambda s, prior: ca.sumsqr((s - prior) / ca.DM([0.5, 1, 2, 0.2])),
    stage_cost=lambda s, noise, measured: compute_fit(s, measured) + (noise / 0.005) ** 2,
    terminal_cost=compute_fit,
    s_min=[-np.inf, -np.inf, 1, 0],
    parameters={"prior": prior, "measured": [0, 1]},
)
estimator = MPC(ocp)
for k in range(2 * HORIZON + 1):
    plan = estimator.step(prior, prior=prior, measured=measurements[k : k + HORIZON + 1]).plan
    prior = plan.states[1]
print(f"{plan.status}: stiffness {plan.states[-1, 2]:.0f}, angle error {abs(plan.states[-1, 0] - angles[-1]):.1f}")
