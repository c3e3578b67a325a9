"""Export the QP of a braking controller, which main.cpp runs in a closed loop."""

import numpy as np
import scipy.sparse as sp

import flexqp

horizon, dt = 20, 0.1
dynamics = np.array([[1.0, dt, dt**2 / 2], [0.0, 1.0, dt]])

# Each stage has the variables (position, velocity, acceleration). The first two equalities fix the initial state.
stages = sp.eye(horizon)
problem = flexqp.Problem(
    P=sp.kron(stages, sp.diags([10.0, 1.0, 0.1])),
    q=np.zeros(3 * horizon),
    A=sp.kron(stages, np.eye(2, 3)) - sp.kron(sp.eye(horizon, k=-1), dynamics),
    b=np.zeros(2 * horizon),
    G=sp.kron(stages, [[1.0, 0.0, 0.0]]),
    h=0.5,  # A position limit, which is the only constraint that may be violated in a conflict.
    priority_eq=np.inf,
    lb=np.tile([-np.inf, -np.inf, -2.0], horizon),
    ub=np.tile([np.inf, np.inf, 2.0], horizon),
)
flexqp.export(problem, "generated", name="brake")
