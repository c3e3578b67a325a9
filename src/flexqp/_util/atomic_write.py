"""Atomic file replacement."""

import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, so that a failure leaves `path` unchanged."""
    if path.exists() and not path.is_file():  # A pipe or a device must be written to, not replaced.
        path.write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".flexqp-{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary_path.exists():
            temporary_path.unlink()
