"""The command-line options that a suite receives."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PEERS = ("osqp", "piqp", "clarabel", "daqp", "elastiqp")
DEFAULT_TOLERANCE = 1e-8  # The default of flexqp's eps_abs and eps_rel.
_MAX_SIZE_WITHOUT_TIME_LIMIT = 100  # Variables. The iteration limit ends such a solve soon enough.


@dataclass(frozen=True)
class Options:
    data: Path | None = None
    seed: int = 0
    only: str = ""
    peers: tuple[str, ...] = PEERS
    eps: float = 1e-6
    budget: float = 0.1
    time_limit: float = 60.0
    profile: Path | None = None
    output: Path | None = None
    settings: dict[str, str] = field(default_factory=dict)

    def is_selected(self, case: str) -> bool:
        return re.search(self.only, case) is not None

    def select_peers(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.peers)

    def get_flexqp_settings(self, variable_count: int | None = None) -> dict[str, Any]:
        """Return the keywords of a solve. Defaults are omitted, as in a user's call, because keywords cost time."""
        settings: dict[str, Any] = {} if self.eps == DEFAULT_TOLERANCE else {"eps_abs": self.eps, "eps_rel": self.eps}
        if variable_count is None or variable_count > _MAX_SIZE_WITHOUT_TIME_LIMIT:
            settings["time_limit"] = self.time_limit
        return settings | self.settings

    def get_admm_settings(self) -> dict[str, Any]:
        """Return the keywords that select FlexQP without a fallback. It can stall, so its time limit is short."""
        return {"method": "flexqp", "time_limit": min(self.time_limit, 2.0)}
