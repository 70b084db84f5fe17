"""Keeps a simulation's progress on disk."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core.settings import describe
from neuralucb_jax.storage.checkpoint import load, save

_LEAST_SECONDS_APART = 1.0


class Journal:
    """Files in a folder, named by a hash of all that decides the result, so that no other run can take them up."""

    def __init__(self, folder: str | os.PathLike[str], run: Any) -> None:
        if jax.process_count() > 1:
            raise ValueError("checkpoint works on one host. Across hosts, split the seeds into several calls instead.")
        digest = hashlib.sha256(repr(_structure(jax.tree.structure(run))).encode())
        for leaf in map(np.asarray, jax.tree.leaves(run)):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
        self._stem = Path(folder) / digest.hexdigest()[:24]
        self._due = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Says whether to write now. Writing is kept to a tenth of the time."""
        return time.monotonic() >= self._due

    def read(self, part: str, like: Any) -> Any:
        """Returns what was written as `part`, or None."""
        path = self._stem.with_suffix(f".{part}.npz")
        return load(path, like) if path.exists() else None

    def write(self, part: str, value: Any) -> None:
        """Writes one part."""
        began = time.monotonic()
        save(self._stem.with_suffix(f".{part}.npz"), value)
        self._due = time.monotonic() + max(_LEAST_SECONDS_APART, 10 * (time.monotonic() - began))

    def keep_only(self, part: str) -> None:
        """Deletes the other parts."""
        for path in self._stem.parent.glob(f"{self._stem.name}.*.npz"):
            if path.suffixes[0] != f".{part}":
                path.unlink()


def _structure(tree: Any) -> Any:
    """Spells out a pytree's classes and static settings, without the addresses that its repr may hold."""
    kind, static = tree.node_data() or (None, None)
    return describe("kind", kind), describe("static", static), [_structure(child) for child in tree.children()]
