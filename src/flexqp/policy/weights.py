"""`Policy`: the weights of the networks, and their files."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from flexqp._util.atomic_write import write_atomically
from flexqp.policy import lstm
from flexqp.policy.decision import (
    DECISION_FEATURE_COUNT,
    DECISION_NETWORK_NAMES,
    SCHEDULE_OUTPUT_COUNT,
    create_rule_tensors,
)
from flexqp.policy.formulas import FEATURE_COUNT, GLOBAL_FEATURE_COUNT, ROW_OUTPUT_COUNT

FORMAT_VERSION = 2  # Version 1 has no decision networks.
MAX_WIDTH = 64  # The limit on the hidden units of a network and on the steps of a round.
ROUND_NETWORK_NAMES = ("inequality", "equality", "relaxation")
NETWORK_NAMES = ROUND_NETWORK_NAMES + DECISION_NETWORK_NAMES
BUNDLED_POLICY_PATH = Path(__file__).with_name("default.safetensors")
VERSION_1_POLICY_PATH = Path(__file__).with_name("version1.safetensors")


def _get_network_sizes(steps: int) -> dict[str, tuple[int, int]]:
    """Return the input and output counts of each network, in the order of `NETWORK_NAMES`."""
    return {
        "inequality": (FEATURE_COUNT, ROW_OUTPUT_COUNT),
        "equality": (FEATURE_COUNT, ROW_OUTPUT_COUNT),
        "relaxation": (GLOBAL_FEATURE_COUNT, steps),
        "schedule": (DECISION_FEATURE_COUNT, SCHEDULE_OUTPUT_COUNT),
        "fallback": (DECISION_FEATURE_COUNT, 1),
    }


def get_tensor_shapes(hidden: tuple[int, ...], steps: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor, for the `hidden` sizes of the first `NETWORK_NAMES`, and `steps` per round."""
    layout: dict[str, tuple[int, ...]] = {"start": (4,), "first_relaxation": (2, steps)}
    for (name, (inputs, outputs)), unit_count in zip(_get_network_sizes(steps).items(), hidden, strict=False):
        layout[f"{name}.gates"] = (unit_count, inputs + unit_count + 1, 4)
        layout[f"{name}.head"] = (outputs, inputs + unit_count + 1)
    return layout


class Policy:
    """Learned weights that set FlexQP's parameters and schedule. They affect a solve's speed, not its solution.

    Args:
        tensors: The weights by name, with the shapes of `get_tensor_shapes`. Without those of the decision
            networks, the hand-written rule decides.
        recipe: JSON-serialisable metadata that describes the training.

    Raises:
        ValueError: A tensor is missing or has the wrong shape.
    """

    def __init__(self, tensors: Mapping[str, Any], recipe: Mapping[str, Any] | None = None) -> None:
        self.tensors = {name: np.array(value, np.float32, order="C") for name, value in tensors.items()}
        self.recipe = dict(recipe or {})
        tensors = create_rule_tensors() | self.tensors
        try:
            hidden = tuple(tensors[f"{name}.gates"].shape[0] for name in NETWORK_NAMES)
            steps = tensors["first_relaxation"].shape[1]
        except (KeyError, IndexError) as error:
            raise ValueError(f"A policy tensor is missing or has too few axes: {error}.") from None
        if not all(1 <= size <= MAX_WIDTH for size in (*hidden, steps)):
            raise ValueError(f"Hidden sizes and steps must be from 1 to {MAX_WIDTH}, got {hidden} and {steps}.")
        for name, shape in get_tensor_shapes(hidden, steps).items():
            if (actual_shape := getattr(tensors.get(name), "shape", None)) != shape:
                raise ValueError(f"Policy tensor {name} must have shape {shape}, got shape {actual_shape}.")
        self.compiled = _compile_weights(lstm.LEARNED, tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.tensors, self.recipe)

    def __repr__(self) -> str:
        return f"Policy({sum(tensor.size for tensor in self.tensors.values())} weights)"

    @classmethod
    def default(cls) -> Policy:
        """Return the bundled policy."""
        return cls.load(BUNDLED_POLICY_PATH)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Read the safetensors file at `path`. Raises `ValueError` unless it is a policy of a supported version."""
        try:
            with safe_open(os.fspath(path), "np") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != "flexqp-policy":
                    raise ValueError("its metadata does not name the format flexqp-policy")
                if (version := int(metadata.get("format_version", ""))) > FORMAT_VERSION:
                    raise ValueError(f"its format version is {version}, newer than {FORMAT_VERSION}; upgrade flexqp")
                return cls({name: file.get_tensor(name) for name in file.keys()}, json.loads(metadata["recipe"]))
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a policy that can be read: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy atomically to `path`, as a safetensors file."""
        metadata = {"format": "flexqp-policy", "format_version": str(FORMAT_VERSION), "recipe": json.dumps(self.recipe)}
        write_atomically(Path(path), safetensors.numpy.save(self.tensors, metadata))


@functools.cache
def load_version_1_policy() -> Policy:
    """Return the weights for rounds without polishing, from which the bundled policy and old checkpoints start."""
    return Policy.load(VERSION_1_POLICY_PATH)


def _compile_weights(rule: int, tensors: Mapping[str, Any]) -> lstm.Weights:
    layers = tuple(tensors[f"{name}.{part}"].ravel() for name in NETWORK_NAMES for part in ("gates", "head"))
    return lstm.create_weights(
        rule, layers, *(tensors[name].ravel().astype(float) for name in ("start", "first_relaxation"))
    )


@functools.cache
def _get_builtin_weights(name: str) -> lstm.Weights:
    if name == "default":
        return Policy.default().compiled
    rule, steps = (lstm.ADAPTIVE, 8) if name == "adaptive" else (lstm.FIXED, 25)
    tensors = {key: np.zeros(shape, np.float32) for key, shape in get_tensor_shapes((1, 1, 1), steps).items()}
    # The outputs for rho of about 0.3 and 300 cold, and of 1000 and 0.001 warm; and for alpha = 1.6.
    tensors["start"][:] = (-0.25, 1.2, 1.5, -1.5) if name == "adaptive" else (-0.25, 1.2, -0.25, -0.25)
    tensors["first_relaxation"][:] = 0.72
    return _compile_weights(rule, tensors | create_rule_tensors())


def get_policy_weights(policy: Any) -> lstm.Weights:
    """Return the compiled weights for the `policy` setting. Raises `ValueError` if the setting is invalid."""
    if type(policy) is str and policy in ("default", "adaptive", "fixed"):
        return _get_builtin_weights(policy)
    if isinstance(policy, Policy):
        return policy.compiled
    if not (isinstance(policy, str | os.PathLike) and os.path.isfile(policy)):
        raise ValueError(f"policy is {policy!r}, but must be default, adaptive, fixed, a Policy or a policy file.")
    return Policy.load(policy).compiled
