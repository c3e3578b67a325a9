"""The processors that machine code is compiled for, and which of them the host can run."""

import hashlib

from numba.core.registry import cpu_target

_V2_FEATURES = ("cx16", "sahf", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2")
_V3_FEATURES = (*_V2_FEATURES, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4_FEATURES = (*_V3_FEATURES, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

PORTABLE_TARGETS = {
    name: ",".join(f"+{feature}" for feature in features)
    for name, features in (("x86-64-v4", _V4_FEATURES), ("x86-64-v3", _V3_FEATURES), ("x86-64-v2", _V2_FEATURES))
}
"""LLVM's CPU name and feature string for each x86-64 microarchitecture level, from the fastest to the slowest."""


def list_compatible_targets(cpu_name: str, features: str) -> list[str]:
    """Return the names of the targets that a processor can run: its own, and then portable ones by preference."""
    enabled_features = set(features.split(","))
    levels = [name for name, required in PORTABLE_TARGETS.items() if enabled_features.issuperset(required.split(","))]
    if PORTABLE_TARGETS.get(cpu_name) == features:
        return levels
    return [f"{cpu_name}-{hashlib.sha256(features.encode()).hexdigest()[:8]}", *levels]


def list_host_targets() -> list[str]:
    """Return `list_compatible_targets` for the processor that Numba compiles for."""
    _, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return list_compatible_targets(cpu_name, features)
