"""Termination: the verification of each status, the best iterate, and stall detection."""
