"""Learn the price of overtime from decisions made under orders that cannot all be met in normal hours."""

import jax
import jax.numpy as jnp

from flexqp.interop.jax import solve_qp


def plan_production(price, orders):
    """Two products should meet their orders and share ten hours. Hours beyond those cost `price` each."""
    return solve_qp(jnp.eye(2), -orders, jnp.ones((1, 2)), 10.0, lb=0.0, penalty_ineq=price).x


plan_batch = jax.vmap(plan_production, (None, 0))
orders = jnp.array([[9.0, 8.0], [12.0, 7.0], [3.0, 4.0]])
observed = plan_batch(1.5, orders)
compute_gradient = jax.jit(jax.grad(lambda price: jnp.square(plan_batch(price, orders) - observed).sum()))

price = 0.1
for _ in range(20):
    price -= 0.1 * compute_gradient(price)
print(f"price of overtime: {price:.3f}")
