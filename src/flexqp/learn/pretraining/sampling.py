"""Random sizes and matrices for the generators of training problems."""

from typing import Any

import numpy as np
from numpy.random import Generator


def sample_size(rng: Generator, low: float, high: float) -> int:
    return round(sample_log_uniform(rng, low, high))


def sample_log_uniform(rng: Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def sample_seed(rng: Generator) -> int:
    """Return a seed outside the range that the benchmarks use."""
    return int(rng.integers(2**40, 2**41))


def generate_hessian(rng: Generator, n: int, rank: int, condition: float) -> Any:
    root = rng.standard_normal((rank, n)) * sample_log_uniform(rng, condition**-0.5, 1, (rank, 1))
    return root.T @ root / rank
