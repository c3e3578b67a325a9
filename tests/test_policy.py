import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from known_solutions import assert_optimal

from flexqp import Policy, solve
from flexqp.families import masses

STORED = Path(__file__).parent / "stored" / "version1.safetensors"


def test_a_saved_policy_loads_unchanged(tmp_path):
    policy = Policy(Policy.default().tensors, {"note": "Zürich", "seed": 3})
    policy.save(path := tmp_path / "policy.safetensors")
    loaded = Policy.load(path)
    assert loaded.recipe == policy.recipe
    np.testing.assert_equal(loaded.tensors, policy.tensors)
    np.testing.assert_array_equal(solve(masses(0), policy=path).x, solve(masses(0), policy="default").x)


def test_a_file_of_format_version_1_still_converges_quickly():
    """The weights are valid only for the features of their format version."""
    for seed in range(5):
        assert_optimal(masses(seed), result := solve(masses(seed), policy=STORED, method="flexqp"))
        assert result.factorizations <= 6


def test_a_file_of_format_version_2_keeps_its_decisions():
    policy = Policy.load(STORED.with_name("version2.safetensors"))
    results = [solve(masses(seed), policy=policy) for seed in range(5)]
    for seed, result in enumerate(results):
        assert_optimal(masses(seed), result)
    assert sum(result.iterations for result in results) <= 40  # Ordinary rounds take about 100.


def test_the_bundled_policy_names_its_recipe():
    assert Policy.default().recipe["command"].startswith("python -m flexqp.learn.bundle")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"format_version": "3"}, {}, "newer than 2; upgrade"),
        ({"format": "other"}, {}, "does not name the format"),
        ({"recipe": "{"}, {}, "not a policy"),
        ({}, {"start": np.zeros(3, np.float32)}, r"start must have shape \(4,\), got shape \(3,\)"),
        ({}, {"equality.gates": np.zeros((100, 1, 4), np.float32)}, "from 1 to 64"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, metadata, tensors, message):
    metadata = {"format": "flexqp-policy", "format_version": "1", "recipe": json.dumps({})} | metadata
    safetensors.numpy.save_file(Policy.default().tensors | tensors, path := tmp_path / "policy", metadata)
    with pytest.raises(ValueError, match=message):
        Policy.load(path)


@pytest.mark.parametrize("length", [0, 7, 100, -1])
def test_a_truncated_file_is_rejected(tmp_path, length):
    (path := tmp_path / "policy").write_bytes(STORED.read_bytes()[:length])
    with pytest.raises(ValueError, match="not a policy that can be read"):
        Policy.load(path)
