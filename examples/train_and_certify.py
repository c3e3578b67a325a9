"""Tune the solver to one controller's problems, then certify the result. Needs `pip install "flexqp[learn]"`."""

import numpy as np

import flexqp
from flexqp import families, learn


def record_episodes(seeds, steps=5):
    """Record closed loops from random states. Each is one episode, independent of the others."""
    recorder, (Ad, Bd) = learn.Recorder(), families.masses_dynamics(4)
    for seed in seeds:
        problem = families.masses(seed, k=4)
        solver, b = flexqp.Solver(problem, recorder=recorder), problem.b
        noise = np.random.default_rng(seed).normal(0, 0.2, (steps, 8))
        for disturbance in noise:
            force = solver.solve().x[8:10]
            b[:8] = Ad @ b[:8] + Bd @ force + disturbance  # The first equalities fix the current state.
            solver.update(b=b)
    return recorder


# These counts keep the example short. The defaults gain more, and give tighter bounds.
policy = learn.train(record_episodes(range(40)), updates=40, rounds=5)
print()
print(learn.certify(record_episodes(range(1000, 1200)), policy, rounds=1, factorizations=4, updates=0, draws=1000))
