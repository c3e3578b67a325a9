"""Nonlinear programs, their independent check, and the solvers that ours is compared with."""
