"""The scenarios that `flexqp demo` solves and plots."""
