"""The QP solver."""
