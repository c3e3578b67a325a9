"""Utilities that are not specific to optimisation."""
