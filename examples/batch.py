"""Solve one MPC problem from 2,000 initial states at once, then a stream of problems of different shapes."""

import collections

import numpy as np

import flexqp
from flexqp.families import FAMILIES, double_integrator

mpc = double_integrator(seed=0)
b = np.zeros((2000, mpc.b.size))  # The first two entries are the initial position and speed.
b[:, :2] = np.random.default_rng(0).uniform([-4, -0.8], [4, 0.8], (2000, 2))
results = flexqp.solve_batch(mpc.P, mpc.q, A=mpc.A, b=b, lb=mpc.lb, ub=mpc.ub)
print(results)
print("A state from which it cannot brake in time:", b[results.status == "infeasible"][0, :2].round(2))

stream = (family(seed) for family in FAMILIES.values() for seed in range(5))
print(dict(collections.Counter(str(result.status) for result in flexqp.solve_many(stream))))
