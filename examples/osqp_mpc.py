"""A control loop written for OSQP. Only the import differs, and the loop continues through infeasible steps."""

import numpy as np
import scipy.sparse as sp

from flexqp.interop import osqp

STEPS, MAX_POSITION = 10, 1.0
# A cart's speed is the sum of its inputs, and its position the sum of its speeds. The variables are the inputs.
cumulative_sum = np.tril(np.ones((STEPS, STEPS)))
input_to_position = cumulative_sum @ cumulative_sum
P = sp.csc_matrix(np.triu(input_to_position.T @ input_to_position + np.eye(STEPS)))
A = sp.csc_matrix(np.r_[1e3 * np.eye(STEPS), input_to_position])  # Rows with a large scale are violated last.
input_bound = np.full(STEPS, 1e3 * 0.2)

model = osqp.OSQP()
model.setup(
    P,
    np.zeros(STEPS),
    A,
    np.r_[-input_bound, np.full(STEPS, -np.inf)],
    np.r_[input_bound, np.ones(STEPS)],
    verbose=False,
)
position, speed = 0.0, 0.9
for step in range(16):
    free_response = position + speed * np.arange(1, STEPS + 1)
    model.update(q=input_to_position.T @ free_response, u=np.r_[input_bound, MAX_POSITION - free_response])
    result = model.solve()
    speed += result.x[0]
    position += speed
    print(f"step {step:2}: {result.info.status:17} position {abs(position):.2f}, push {result.x[0]:+.2f}")
