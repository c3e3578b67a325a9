"""Raise the target return of a CVXPY portfolio until the problem is infeasible."""

import cvxpy as cp
import numpy as np

from flexqp.interop.cvxpy import FLEXQP, least_violation

returns, risk = np.array([0.02, 0.05, 0.09]), np.diag([0.01, 0.04, 0.16])
weights, target = cp.Variable(3, name="weights", bounds=[0, 0.6]), cp.Parameter(name="target")
budget, min_return = cp.sum(weights) == 1, returns @ weights >= target
problem = cp.Problem(cp.Minimize(cp.quad_form(weights, risk)), [budget, min_return])

for value in (0.04, 0.06, 0.08):
    target.value = value
    problem.solve(solver=FLEXQP())
    print(f"return {value}: {problem.status}", weights.value)

print(least_violation(problem, {budget: np.inf}))
print("The nearest portfolio:", weights.value.round(2))
