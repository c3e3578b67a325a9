"""The settings of SQP."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from flexqp.settings import Settings

HESSIANS = ("exact", "gauss-newton", "quasi-newton")


@dataclass(frozen=True, slots=True)
class SQPSettings(Settings):
    """The keywords of `SQP`. `policy`, `method` and `kkt` go to the subproblems."""

    eps_abs: float = 1e-7
    eps_rel: float = 1e-7
    max_iterations: int = 1000
    hessian: str = "exact"
    recorder: Any = None

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        if self.method == "active_set":
            raise ValueError("method is 'active_set', but SQP's nonconvex subproblems need auto, flexqp or interior.")
        if self.hessian not in HESSIANS:
            raise ValueError(f"hessian is {self.hessian!r}, but must be one of {', '.join(HESSIANS)}.")
        if self.recorder is not None and not callable(getattr(self.recorder, "add", None)):
            raise TypeError(f"recorder must be a flexqp.learn.Recorder, not {type(self.recorder).__name__}.")


SETTING_NAMES = frozenset(field.name for field in dataclasses.fields(SQPSettings))


def create_settings(keywords: dict[str, Any]) -> SQPSettings:
    if unknown := keywords.keys() - SETTING_NAMES:
        raise TypeError(f"{min(unknown)!r} is not a setting. The settings are {', '.join(sorted(SETTING_NAMES))}.")
    return SQPSettings(**keywords)
