"""Presolve, scaling and the convexity test."""
