"""The conversion of a user's settings to `SolverOptions`."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

from flexqp._jit.calls import get_entry_point
from flexqp.data.solution_layout import METHOD_NAMES
from flexqp.kkt import memory_limit
from flexqp.policy.weights import get_policy_weights
from flexqp.qp.options import AUTOMATIC_METHOD, SolverOptions, create_options
from flexqp.settings import KKT_KINDS, Settings

SETTING_NAMES = frozenset(field.name for field in dataclasses.fields(Settings))
NAMED_POLICIES = ("default", "adaptive", "fixed")


class Configuration(NamedTuple):
    settings: Settings
    options: SolverOptions


def compile_settings(settings: Settings) -> SolverOptions:
    """Return the compiled form of `settings`. Raises ValueError if the policy cannot be loaded."""
    return get_entry_point(create_options)(
        float(settings.eps_abs),
        float(settings.eps_rel),
        int(settings.max_iterations),
        AUTOMATIC_METHOD if settings.method == "auto" else METHOD_NAMES.index(settings.method),
        settings.policy is None and settings.kkt == "auto",
        KKT_KINDS.index(settings.kkt),
        memory_limit.get_max_entries(),
        get_policy_weights("default" if settings.policy is None else settings.policy),
    )


def _create_configuration(**keywords: Any) -> Configuration:
    settings = Settings(**keywords)
    return Configuration(settings, compile_settings(settings))


@functools.lru_cache(32, typed=True)
def _get_cached_configuration(max_factor_entries: int, **keywords: Any) -> Configuration:
    return _create_configuration(**keywords)


def get_configuration(keywords: dict[str, Any]) -> Configuration:
    """Validate the settings in `keywords`. Raises TypeError for an unknown name, and ValueError for a bad value."""
    if not SETTING_NAMES.issuperset(keywords):
        unknown = min(keywords.keys() - SETTING_NAMES)
        raise TypeError(f"{unknown!r} is not a setting. The settings are {', '.join(sorted(SETTING_NAMES))}.")
    is_named_policy = type(policy := keywords.get("policy", "default")) is str and policy in NAMED_POLICIES
    if is_named_policy and all(isinstance(value, Hashable) for value in keywords.values()):  # A file can change.
        return _get_cached_configuration(memory_limit.get_max_entries(), **keywords)
    return _create_configuration(**keywords)
