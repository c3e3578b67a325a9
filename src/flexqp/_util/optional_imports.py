"""The error for a missing optional package."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Re-raise a ModuleNotFoundError from the enclosed imports, saying that `feature` needs the extra `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{feature} needs the package {error.name}. Install it with: pip install "flexqp[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error
