"""The names of variables and rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from flexqp._util.text import escape_control_characters


@dataclass(frozen=True, slots=True)
class Names:
    """Names for explanations and files. The entries of a group that is None are identified by index.

    Attributes:
        variables: One name for each variable.
        ineq: One name for each row of G.
        eq: One name for each row of A.

    The attributes keep the names verbatim. The `format_` methods escape control characters, for display.
    """

    variables: Sequence[str] | None = None
    ineq: Sequence[str] | None = None
    eq: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for group in ("variables", "ineq", "eq"):
            if isinstance(names := getattr(self, group), str):
                raise ValueError(f"names.{group} is one string, but must be a list with a name for each entry.")
            if names is not None:
                object.__setattr__(self, group, tuple(map(str, names)))

    def check_sizes(self, **sizes: int) -> None:
        """Raise a ValueError if the length of a group differs from its entry in `sizes`."""
        for group, size in sizes.items():
            if (names := getattr(self, group)) is not None and len(names) != size:
                raise ValueError(f"names.{group} has {len(names)} entries, but the problem's shape needs {size}.")

    def format_variable(self, index: int) -> str:
        return escape_control_characters(self.variables[index]) if self.variables else f"x[{index}]"

    def format_inequality(self, index: int) -> str:
        return escape_control_characters(self.ineq[index]) if self.ineq else f"inequality G[{index}]"

    def format_equality(self, index: int) -> str:
        return escape_control_characters(self.eq[index]) if self.eq else f"equality A[{index}]"

    def format_bound(self, index: int, is_upper: bool) -> str:
        return f"{'upper' if is_upper else 'lower'} bound of {self.format_variable(index)}"
