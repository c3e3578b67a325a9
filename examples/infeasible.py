"""Explain why a problem is infeasible, then choose which constraint is violated."""

from pathlib import Path

import numpy as np

import flexqp

problem = flexqp.read(Path(__file__).with_name("bakery.qps"))
print(flexqp.solve(problem).explain())
print(flexqp.find_conflict(problem).explain())

# The rows are oven_hours, flour_kg, bread_orders and cake_orders. Oven hours are fixed, and cakes matter most.
prioritized = flexqp.solve(problem.replace(priority_ineq=[np.inf, np.inf, 1, 10]))
print("\nwith priorities:", prioritized.status, prioritized.x.round(3))

# Overtime at 20 an hour makes the oven's row soft, and violating it is optimal.
penalized = flexqp.solve(problem.replace(penalty_ineq=[20, np.inf, np.inf, np.inf]))
print("with overtime:", penalized.status, penalized.x.round(3))
