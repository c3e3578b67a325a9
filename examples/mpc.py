"""Model predictive control of six oscillating masses: set up once, then update and solve at each step."""

import numpy as np

import flexqp
from flexqp.families import masses, masses_dynamics

problem = masses(seed=0)  # Variables x_0, u_0, x_1, ...; the first entries of b fix x_0.
Ad, Bd = masses_dynamics()
state_count, input_count = Bd.shape
solver = flexqp.Solver(problem)
b = problem.b

for step in range(61):
    solver.update(b=b)
    result = solver.solve()
    if step % 10 == 0:
        print(f"step {step:2}: {result.status}, distance from rest {np.linalg.norm(b[:state_count]):.2f}")
    b[:state_count] = Ad @ b[:state_count] + Bd @ result.x[state_count : state_count + input_count]
