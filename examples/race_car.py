"""A 1:43 race car maximises its progress along a track, with bounds on input rates and a soft track boundary."""

import casadi as ca
import numpy as np

from flexqp.control import OCP

MASS, INERTIA, FRONT, REAR = 0.041, 27.8e-6, 0.029, 0.033
DT, HORIZON = 0.02, 40


def compute_derivative(s, u):
    """A bicycle model with Pacejka tyres in track coordinates. The inputs are duty cycle and steering angle."""
    distance, offset, heading, vx, vy, yaw_rate = ca.vertsplit(s)
    curvature = 2.5 * ca.tanh(3 * ca.sin(1.3 * distance) ** 3)
    front_force = 0.192 * ca.sin(1.2 * ca.atan(2.579 * (u[1] - ca.atan2(vy + FRONT * yaw_rate, vx))))
    rear_force = 0.1737 * ca.sin(1.2691 * ca.atan(3.3852 * ca.atan2(REAR * yaw_rate - vy, vx)))
    drive_force = (0.287 - 0.0545 * vx) * u[0] - 0.0518 - 0.00035 * vx**2
    progress = (vx * ca.cos(heading) - vy * ca.sin(heading)) / (1 - offset * curvature)
    return [
        progress,
        vx * ca.sin(heading) + vy * ca.cos(heading),
        yaw_rate - curvature * progress,
        (drive_force - front_force * ca.sin(u[1])) / MASS + vy * yaw_rate,
        (rear_force + front_force * ca.cos(u[1])) / MASS - vx * yaw_rate,
        (front_force * FRONT * ca.cos(u[1]) - rear_force * REAR) / INERTIA,
    ]


ocp = OCP(
    compute_derivative,
    n_states=6,
    n_inputs=2,
    horizon=HORIZON,
    dt=DT,
    stage_cost=lambda s, u, du: 2.5 * du[0] ** 2 + 12.5 * du[1] ** 2 + 0.1 * s[1] ** 2 + 0.5 * s[4] ** 2,
    terminal_cost=lambda s: -10 * s[0] + 10 * s[2] ** 2 + 50 * s[1] ** 2,
    u_min=[-0.1, -0.35],
    u_max=[1, 0.35],
    du_min=[-10 * DT, -4 * DT],
    du_max=[10 * DT, 4 * DT],
)
ocp.add_constraint("track", lambda s, u: s[1], -0.12, 0.12, penalty=100, quadratic_penalty=1000)
start = np.array([0, 0.05, 0, 1.2, 0, 0])
guess = start + np.outer(DT * np.arange(HORIZON + 1), [start[3], 0, 0, 0, 0, 0])
plan = ocp.solve(start, s_guess=guess, u_guess=[0.3, 0], u_previous=[0.3, 0])
print(f"{plan.status}: {plan.states[-1, 0]:.1f} m, off the track by {plan.violations['track'].max():.2f} m")
