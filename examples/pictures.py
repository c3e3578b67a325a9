"""Save a plot of a solve, and one of the motion that it plans, in the current directory."""

from flexqp import plots
from flexqp.families import double_integrator

history = plots.solve_with_history(double_integrator(seed=0))
plots.overview(history).savefig("solve.png")

x = history.result.x  # Position, speed and force for each step, then the last position and speed.
states = list(zip(x[0::3], x[1::3], strict=True))
plots.trajectory(states, x[2::3], state_names=["position", "speed"], control_names=["force"]).savefig("motion.png")
print("Saved solve.png and motion.png.")
