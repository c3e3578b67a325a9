"""The continuous-time dynamics and obstacle constraints of the demos."""

from typing import Any

import numpy as np

from flexqp.nlp.models.symbolic import ca

GRAVITY = 9.81
_INERTIA = np.array([0.02, 0.02, 0.04])


def compute_unicycle_derivative(s: Any, u: Any) -> Any:
    """Return the derivative of (x, y, heading). The inputs are the speed and the turn rate."""
    return ca.vertcat(u[0] * ca.cos(s[2]), u[0] * ca.sin(s[2]), u[1])


def compute_quadrotor_derivative(s: Any, u: Any) -> Any:
    """Return the derivative of (position, roll-pitch-yaw, velocity, body rates) for unit mass.

    The inputs are the thrust and three torques.
    """
    (sr, sp, sy), (cr, cp, cy), w = ca.vertsplit(ca.sin(s[3:6])), ca.vertsplit(ca.cos(s[3:6])), s[9:]
    body_z = ca.vertcat(cr * sp * cy + sr * sy, cr * sp * sy - sr * cy, cr * cp)
    yaw_rate = (sr * w[1] + cr * w[2]) / cp
    euler_rates = ca.vertcat(w[0] + sp * yaw_rate, cr * w[1] - sr * w[2], yaw_rate)
    angular_acceleration = (u[1:] - ca.cross(w, w * _INERTIA)) / _INERTIA
    return ca.vertcat(s[6:9], euler_rates, u[0] * body_z - np.array([0, 0, GRAVITY]), angular_acceleration)


def compute_clearances(position: Any, centres: Any, radii: Any) -> Any:
    """Return squared distance minus squared radius for each disc or ball, which is positive outside it."""
    return ca.vertcat(
        *(ca.sumsqr(position - centre) - radius**2 for centre, radius in zip(centres, radii, strict=True))
    )
