"""Approximation and regularisation of the Hessian of the Lagrangian."""
