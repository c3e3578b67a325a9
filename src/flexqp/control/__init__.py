"""Optimal control on SQP: trajectories, model predictive control and a safety filter."""

from flexqp.control.mpc import MPC, Action
from flexqp.control.ocp import OCP
from flexqp.control.safety import FilteredInput, SafetyFilter
from flexqp.control.trajectory import Trajectory

__all__ = ["MPC", "OCP", "Action", "FilteredInput", "SafetyFilter", "Trajectory"]
