"""QPs from further real uses. They live outside the package so that no policy is trained on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.spatial.distance import cdist

from flexqp.problem import Problem


def generate_dispatch(seed: int, plants: int = 8, lines: int = 4, hours: int = 12) -> Problem:
    """Economic dispatch in MW, with ramp limits and line limits through shift factors."""
    rng = np.random.default_rng(seed)
    capacity = rng.uniform(50, 500, plants)
    load = 0.6 + 0.2 * np.sin(2 * np.pi * np.arange(hours) / 24)
    shift = rng.uniform(-0.5, 0.5, (lines, plants)) * (rng.random((lines, plants)) < 0.4)
    shift -= (shift != 0) * (shift @ capacity / np.maximum((shift != 0) @ capacity, 1.0))[:, None]
    ramps = sp.kron(sp.eye(hours - 1, hours, k=1) - sp.eye(hours - 1, hours), sp.eye(plants))
    limit = np.r_[np.tile(0.1 * capacity, hours - 1), np.tile(rng.uniform(30, 150, lines), hours)]
    return Problem(
        P=sp.diags(np.tile(rng.uniform(0.004, 0.04, plants), hours), format="csc"),
        q=np.tile(rng.uniform(10, 50, plants), hours),
        G=sp.vstack([ramps, sp.kron(sp.eye(hours), sp.csr_matrix(shift), format="csr")], format="csc"),
        h=limit,
        h_lower=-limit,
        A=sp.kron(sp.eye(hours), np.ones((1, plants)), format="csc"),
        b=load * capacity.sum(),
        lb=np.tile(0.1 * capacity, hours),
        ub=np.tile(capacity, hours),
    )


def generate_kernel_svm(seed: int, samples: int = 60) -> Problem:
    """The dual of a support vector machine with a Gaussian kernel and an intercept."""
    rng = np.random.default_rng(seed)
    points = rng.standard_normal((samples, 6))
    label = np.sign(points[:, 0] * points[:, 1] + 0.3 * rng.standard_normal(samples))
    P = np.exp(-cdist(points, points, "sqeuclidean") / 6) * np.outer(label, label)
    return Problem(P, -np.ones(samples), A=label[None], b=np.zeros(1), lb=np.zeros(samples), ub=np.full(samples, 10.0))


def generate_whole_body(seed: int, joints: int = 12, contacts: int = 4) -> Problem:
    """A legged robot's inverse dynamics. Variables: accelerations, then contact forces in friction pyramids."""
    rng = np.random.default_rng(seed)
    dofs, forces = joints + 6, 3 * contacts
    root = rng.standard_normal((dofs, dofs))
    inertia = root @ root.T / dofs + np.diag(np.r_[np.full(3, 40.0), np.full(3, 3.0), np.full(joints, 0.1)])
    feet = rng.uniform([-0.4, -0.3, -0.5], [0.4, 0.3, -0.5], (contacts, 3))
    feet[:, :2] -= feet[:, :2].mean(axis=0)
    base = np.vstack([np.hstack([np.eye(3), np.cross(foot, np.eye(3)).T]) for foot in feet])
    legs = scipy.linalg.block_diag(*(0.3 * np.linalg.qr(rng.standard_normal((3, 3)))[0] for _ in feet))
    jacobian = np.hstack([base, legs, np.zeros((forces, joints - forces))])
    bias = np.r_[0.0, 0.0, 40 * 9.81, np.zeros(3), 3 * rng.standard_normal(joints)]
    dynamics = np.hstack([inertia, -jacobian.T])
    pyramid = np.kron(np.eye(contacts), [[1, 0, -0.6], [-1, 0, -0.6], [0, 1, -0.6], [0, -1, -0.6]])
    weight = np.r_[np.full(6, 100.0), np.ones(joints), np.full(forces, 1e-3)]
    return Problem(
        P=np.diag(weight) + 1e-3 * dynamics[6:].T @ dynamics[6:],
        q=-weight * np.r_[5 * rng.standard_normal(6), 30 * rng.standard_normal(joints), np.zeros(forces)],
        G=np.vstack([dynamics[6:], np.hstack([np.zeros((4 * contacts, dofs)), pyramid])]),
        h=np.r_[60 - bias[6:], np.zeros(4 * contacts)],
        h_lower=np.r_[-60 - bias[6:], np.full(4 * contacts, -np.inf)],
        A=np.vstack([dynamics[:6], np.hstack([jacobian, np.zeros((forces, forces))])]),
        b=np.r_[-bias[:6], np.zeros(forces)],
    )


def generate_convex_regression(seed: int, samples: int = 15, features: int = 2) -> Problem:
    """Fit a convex function to noisy samples. Variables: its value and a subgradient at each sample."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1, 1, (samples, features))
    observed = (points**2).sum(axis=1) + 0.2 * rng.standard_normal(samples)
    i, j = np.nonzero(~np.eye(samples, dtype=bool))
    columns = np.c_[i, j, samples + features * i[:, None] + np.arange(features)]
    values = np.c_[np.ones(i.size), -np.ones(i.size), points[j] - points[i]]
    G = sp.csc_matrix((values.ravel(), (np.repeat(np.arange(i.size), features + 2), columns.ravel())))
    P = sp.diags(np.r_[np.ones(samples), np.full(samples * features, 1e-4)], format="csc")
    return Problem(P, np.r_[-observed, np.zeros(samples * features)], G, np.zeros(i.size))


def generate_radiotherapy(seed: int, beams: int = 5, width: int = 12) -> Problem:
    """Beamlet intensities that give a tumour 60 Gy and cap the dose to an organ and to other tissue."""
    rng = np.random.default_rng(seed)
    voxels = np.stack(np.meshgrid(*2 * [np.linspace(-1, 1, width + 4)]), axis=-1).reshape(-1, 2)
    voxels = voxels[np.hypot(*voxels.T) < 1]
    blocks = []
    for angle in 2 * np.pi * (np.arange(beams) + rng.random()) / beams:
        depth, across = voxels @ [np.cos(angle), np.sin(angle)] + 1, voxels @ [-np.sin(angle), np.cos(angle)]
        offset = (across[:, None] - np.linspace(-0.6, 0.6, width)) * width / 1.2
        blocks.append(np.exp(-0.5 * depth[:, None] - offset**2) * (abs(offset) < 2))
    dose = sp.csr_matrix(np.hstack(blocks))
    centre = rng.uniform(-0.1, 0.1, 2)
    organ = np.hypot(*(voxels - centre - [0.4, 0.0]).T) < 0.25
    tumour = (np.hypot(*(voxels - centre).T) < 0.4) & ~organ
    weight = np.where(tumour, 1.0, 0.02) / tumour.sum()
    P = (dose.T @ sp.diags(weight) @ dose).toarray()
    max_dose = np.where(tumour, 64.0, np.where(organ, 20.0, 45.0))
    return Problem((P + P.T) / 2, -60 * dose.T @ (weight * tumour), dose.tocsc(), max_dose, lb=np.zeros(beams * width))


def generate_filter_design(seed: int, taps: int = 16) -> Problem:
    """A linear-phase low-pass filter of least squared error, with a limit on the peak error."""
    edge = np.random.default_rng(seed).uniform(0.8, 1.6)
    grid = np.linspace(0, np.pi, 10 * taps)
    grid = grid[abs(grid - edge) > 5.0 / taps]
    response, target = np.cos(np.outer(grid, np.arange(taps))), (grid < edge).astype(float)
    peak = 0.6 * abs(response @ np.linalg.lstsq(response, target)[0] - target).max()
    return Problem(response.T @ response, -response.T @ target, response, target + peak, h_lower=target - peak)


def generate_index_tracking(seed: int, assets: int = 30, sectors: int = 4) -> Problem:
    """Rebalance towards an index under sector and turnover limits. Variables: weights, then trade sizes."""
    rng = np.random.default_rng(seed)
    sector = rng.integers(sectors, size=assets)
    days = 2 * assets
    returns = 0.01 * (rng.standard_normal((days, 1)) + rng.standard_normal((days, sectors))[:, sector])
    covariance = 252 * np.cov(returns + 0.015 * rng.standard_normal((days, assets)), rowvar=False)
    index, holdings = rng.dirichlet(np.ones(assets), 2)
    member = sp.csr_matrix((np.ones(assets), (sector, np.arange(assets))), shape=(sectors, assets))
    sector_limit = abs(member @ (holdings - index)) / 2 + 0.01
    I = sp.eye(assets)
    return Problem(
        P=sp.block_diag([100 * covariance, sp.csc_matrix((assets, assets))], format="csc"),
        q=np.r_[-100 * covariance @ index, np.full(assets, 0.002)],
        G=sp.bmat([[I, -I], [-I, -I], [None, np.ones((1, assets))], [member, None]], format="csc"),
        h=np.r_[holdings, -holdings, 0.5, member @ index + sector_limit],
        h_lower=np.r_[np.full(2 * assets + 1, -np.inf), member @ index - sector_limit],
        A=sp.csc_matrix(np.r_[np.ones(assets), np.zeros(assets)]),
        b=np.ones(1),
        lb=np.zeros(2 * assets),
    )


FAMILIES: dict[str, Callable[..., Problem]] = {
    family.__name__.removeprefix("generate_"): family
    for family in (
        generate_dispatch,
        generate_kernel_svm,
        generate_whole_body,
        generate_convex_regression,
        generate_radiotherapy,
        generate_filter_design,
        generate_index_tracking,
    )
}

LARGE: dict[str, dict[str, Any]] = {
    "dispatch": {"plants": 54, "lines": 20, "hours": 48},
    "kernel_svm": {"samples": 800},
    "whole_body": {"joints": 90, "contacts": 16},
    "convex_regression": {"samples": 100, "features": 3},
    "radiotherapy": {"beams": 9, "width": 40},
    "filter_design": {"taps": 128},
    "index_tracking": {"assets": 400, "sectors": 11},
}
