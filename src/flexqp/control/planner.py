"""The name by which a `Trajectory` that release 0.1 pickled refers to `get_row_name`."""

from flexqp.control.trajectory import get_row_name as _row_name  # noqa: F401
