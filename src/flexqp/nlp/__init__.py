"""Sequential quadratic programming on the elastic QP."""
