"""Terminal and image output for all commands."""

import io
import sys
from pathlib import Path
from typing import Any

from flexqp._util.atomic_write import write_atomically

IMAGE_EXTENSIONS = (".png", ".svg", ".pdf")


def write_stdout(text: str) -> None:
    """Write and flush `text`, escaping the characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def save_figure(figure: Any, path: Path, **options: Any) -> None:
    """Write the Matplotlib `figure` atomically, in the format that the extension of `path` selects."""
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), **options)
    write_atomically(path, image.getvalue())
