"""Nonlinear programs as the SQP iteration sees them: values and derivatives in fixed arrays."""
