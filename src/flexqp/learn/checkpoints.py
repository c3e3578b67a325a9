"""The state of a training run on disk: its arrays as safetensors, and its step count in the metadata."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from flexqp._util.atomic_write import write_atomically

FORMAT_VERSION = 2  # Version 1 has gradient steps only, and a validation cost, which loading ignores.


def save_checkpoint(path: Path, run_id: str, arrays: Any, step_count: int) -> None:
    """Write the pytree `arrays` atomically. `run_id` identifies the problems, the options and the initial weights."""
    tensors = {str(index): np.array(leaf, order="C") for index, leaf in enumerate(jax.tree.leaves(arrays))}
    metadata = {"format": "flexqp-checkpoint", "format_version": str(FORMAT_VERSION), "run": run_id}
    write_atomically(path, safetensors.numpy.save(tensors, metadata | {"facts": json.dumps({"done": step_count})}))


def read_progress(path: Path) -> tuple[str, int]:
    """Return the `run_id` and the step count. Raises `ValueError` if the file is not a supported checkpoint."""
    with _open_checkpoint(path) as file:
        return file.metadata()["run"], int(json.loads(file.metadata()["facts"])["done"])


def load_arrays(path: Path, run_id: str, template: Any) -> Any:
    """Return the arrays in a pytree like `template`. Raises `ValueError` if the checkpoint has another `run_id`."""
    with _open_checkpoint(path) as file:
        if file.metadata()["run"] != run_id:
            raise ValueError("it belongs to a run with other problems, options or initial weights")
        leaves, structure = jax.tree.flatten(template)
        arrays = [file.get_tensor(str(index)).reshape(np.shape(leaf)) for index, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, arrays)


@contextlib.contextmanager
def _open_checkpoint(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "flexqp-checkpoint":
                raise ValueError("it is not a checkpoint")
            if (version := int(metadata["format_version"])) > FORMAT_VERSION:
                raise ValueError(f"its format version is {version}, newer than {FORMAT_VERSION}")
            yield file
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot resume from {path}: {error}. Delete it, or pass another checkpoint.") from None
