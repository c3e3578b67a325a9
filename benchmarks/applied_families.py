"""QPs from robotics and finance. They are outside the package, so that no policy is trained on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import piqp
import scipy.sparse as sp

from flexqp.problem import Problem

CONTROL_PERIOD = 2e-3  # Seconds.
TASK_WEIGHTS = np.repeat([100.0, 1.0, 0.1], 3)
TASK_PRIORITIES = np.repeat([np.inf, 1e3, 1.0], 3)


class KinematicsStep(NamedTuple):
    """Three position tasks, most important first: jacobian @ x = velocity for joint velocities lb <= x <= ub."""

    jacobian: np.ndarray
    velocity: np.ndarray
    lb: np.ndarray
    ub: np.ndarray


def generate_barrier_qp(seed: int, obstacle_count: int = 3) -> Problem:
    """Return the least change to a planar velocity that satisfies one control barrier condition per disc."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, obstacle_count)
    distances = rng.uniform(1.02, 1.6, obstacle_count)
    offsets = distances[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    nominal_velocity = rng.uniform(-1.5, 1.5, 2)
    return Problem(np.eye(2), -nominal_velocity, 2 * offsets, distances**2 - 1, lb=-np.ones(2), ub=np.ones(2))


def _compute_forward_kinematics(angles: np.ndarray, links: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the stacked positions of `links` on a serial arm of length 1, and their Jacobian."""
    joint_count = angles.size
    axes = np.eye(3)[np.arange(joint_count)[::-1] % 3]
    rotation, origins, directions = np.eye(3), np.zeros((joint_count + 1, 3)), np.zeros((joint_count, 3))
    for joint, (axis, angle) in enumerate(zip(axes, angles, strict=True)):
        skew = np.cross(np.eye(3), axis)
        directions[joint] = rotation @ axis
        rotation = rotation @ (np.eye(3) + np.sin(angle) * skew + (1 - np.cos(angle)) * skew @ skew)
        origins[joint + 1] = origins[joint] + rotation[:, 2] / joint_count
    blocks = [np.cross(directions, origins[link] - origins[:-1]).T * (np.arange(joint_count) < link) for link in links]
    return origins[links].ravel(), np.ascontiguousarray(np.vstack(blocks))


def generate_kinematics_steps(seed: int, joint_count: int, step_count: int) -> Iterator[KinematicsStep]:
    """Yield the control steps of a serial arm whose tip and two inner links track sinusoidal targets."""
    angles = np.random.default_rng(seed).uniform(-0.7, 0.7, joint_count)
    links = [joint_count, 2 * joint_count // 3 + 1, joint_count // 2 + 1]
    initial_positions, _ = _compute_forward_kinematics(angles, links)
    amplitudes, frequencies, phases = np.repeat([0.1, 0.2, 0.3], 3), np.tile([3, 5, 7], 3), np.repeat([0, 1, 2], 3)
    for step in range(step_count):
        positions, jacobian = _compute_forward_kinematics(angles, links)
        targets = initial_positions + amplitudes * np.sin(frequencies * CONTROL_PERIOD * step + phases)
        velocity = 5 * (targets - positions)
        lb, ub = np.maximum(-1.5, 20 * (-1 - angles)), np.minimum(1.5, 20 * (1 - angles))
        yield KinematicsStep(jacobian, velocity, lb, ub)
        angles = angles + CONTROL_PERIOD * np.clip(np.linalg.lstsq(jacobian, velocity, rcond=1e-3)[0], lb, ub)


def generate_weighted_ik(seed: int, joint_count: int = 7) -> Problem:
    """Return a random one of the first 50 steps of an arm, with its tasks as a weighted least-squares cost."""
    *_, step = generate_kinematics_steps(seed, joint_count, 1 + int(np.random.default_rng(seed).integers(50)))
    weighted = step.jacobian.T * TASK_WEIGHTS
    P = weighted @ step.jacobian + 1e-3 * np.eye(joint_count)
    return Problem(P, -weighted @ step.velocity, lb=step.lb, ub=step.ub)


def create_prioritized_ik(step: KinematicsStep) -> Problem:
    """Return the step with its tasks as prioritised equalities. It is usually infeasible."""
    P, q = np.eye(step.lb.size), np.zeros(step.lb.size)
    return Problem(P, q, A=step.jacobian, b=step.velocity, lb=step.lb, ub=step.ub, priority_eq=TASK_PRIORITIES)


def generate_backtest(
    seed: int, period_count: int = 30, asset_count: int = 500, factor_count: int = 20
) -> Iterator[Problem]:
    """Yield factor-model portfolios with trading costs, a turnover limit and sector limits. Only q and h change.

    The variables are the weights w, the factor exposures B'w and the trades |w - holdings|. The holdings are PIQP's
    solution of the previous period.
    """
    rng, n, k = np.random.default_rng(seed), asset_count, factor_count
    loadings = 0.003 * rng.standard_normal((n, k)) + 0.01 * (np.arange(k) == 0)
    variances = rng.uniform(0.01, 0.03, n) ** 2
    returns = 3e-4 * rng.standard_normal(n)
    sectors, identity = sp.csr_matrix(np.eye(10)[rng.integers(0, 10, n)].T), sp.eye(n)
    P = sp.diags(np.r_[10 * variances, np.full(k, 10), np.zeros(n)], format="csc")
    trade_rows = [[identity, sp.csr_matrix((n, k)), -identity], [-identity, None, -identity]]
    G = sp.bmat([*trade_rows, [None, None, np.ones((1, n))], [sectors, None, None], [-sectors, None, None]], "csc")
    A = sp.bmat([[loadings.T, -sp.eye(k), sp.csr_matrix((k, n))], [np.ones((1, n)), None, None]], "csc")
    b, holdings = np.r_[np.zeros(k), 1], np.full(n, 1 / n)
    lb, ub = np.r_[np.zeros(n), np.full(k + n, -np.inf)], np.r_[np.full(n, 10 / n), np.full(k + n, np.inf)]
    sector_margin = 0.03 * np.sqrt(500 / n)  # It follows the deviation of the sector sizes, so that they can meet it.
    for _ in range(period_count):
        q = np.r_[-returns, np.zeros(k), np.full(n, 2e-4)]
        h = np.r_[holdings, -holdings, 0.1, np.full(10, 0.1 + sector_margin), np.full(10, sector_margin - 0.1)]
        yield Problem(P, q, G, h, A, b, lb, ub)
        solver = piqp.SparseSolver()
        solver.setup(P, q, A, b, G, None, h, lb, ub)
        solver.solve()
        holdings = solver.result.x[:n].copy()
        returns = 0.9 * returns + 1.3e-4 * rng.standard_normal(n)
