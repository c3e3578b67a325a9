"""The point of a triangle that is nearest to (1, 2)."""

import numpy as np

import flexqp

target = np.array([1.0, 2.0])
result = flexqp.solve_qp(P=np.eye(2), q=-target, G=[[1, 1]], h=[2], lb=0)
print(result.status, result.x.round(4))
print("multiplier of the constraint:", result.y_ineq.round(4))
