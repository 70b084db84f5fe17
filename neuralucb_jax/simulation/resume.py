"""Keeps a simulation's progress on disk."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any

import jax

from neuralucb_jax._core import sizes
from neuralucb_jax.checkpoints.archive import as_plain, load, save


class Journal:
    """Files in a folder, named by a hash of all that decides the result, so that no other run can take them up.

    That is the text of the lowered `programs`, which holds the code and the static settings, and their `inputs`.
    """

    def __init__(self, folder: str | os.PathLike[str], programs: list[jax.stages.Lowered], inputs: Any) -> None:
        if jax.process_count() > 1:
            raise ValueError("checkpoint works on one host. Across hosts, split the seeds into several calls instead.")
        digest = hashlib.sha256("".join(program.as_text() for program in programs).encode())
        for leaf in map(as_plain, jax.tree.leaves(inputs)):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
        self._stem = Path(folder) / digest.hexdigest()[:24]
        self._due = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Says whether to write now. Writing is kept to a small share of the time."""
        return time.monotonic() >= self._due

    def read(self, part: str, like: Any) -> Any:
        """Returns what was written as `part`, or None."""
        path = self._stem.with_suffix(f".{part}.npz")
        return load(path, like) if path.exists() else None

    def write(self, part: str, value: Any) -> None:
        """Writes one part."""
        began = time.monotonic()
        save(self._stem.with_suffix(f".{part}.npz"), value)
        pause = (time.monotonic() - began) / sizes.SAVING_SHARE_OF_TIME
        self._due = time.monotonic() + max(sizes.LEAST_SECONDS_BETWEEN_SAVES, pause)

    def keep_only(self, part: str) -> None:
        """Deletes the other parts."""
        for path in self._stem.parent.glob(f"{self._stem.name}.*.npz"):
            if path.suffixes[0] != f".{part}":
                path.unlink()
