"""Conversion of user input, the standard form, and the error messages for invalid data."""
