"""Keeps a simulation's progress on disk."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.checkpoints.archive import as_plain, load, read, restore, save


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
        self._partial, self._done = (Path(folder) / f"{digest.hexdigest()[:24]}.{x}.npz" for x in ("partial", "done"))
        self._due = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Says whether to write now. Writing is kept to a small share of the time."""
        return time.monotonic() >= self._due

    def read_done(self, runs: Any) -> Any:
        """Returns the finished results, which are like `runs`, or None."""
        return load(self._done, runs) if self._done.exists() else None

    def read_partial(self, states: Any, runs: Any) -> tuple[int, int, list[Any], Any] | None:
        """Returns what `write_partial` was last given, or None. `states` are like those of one group."""
        if not self._partial.exists():
            return None
        header, arrays = read(self._partial)
        first, start, num_groups = (place := arrays["0"].array).tolist()
        return first, start, *restore(self._partial, header, arrays, (place, [states] * num_groups, runs))[1:]

    def write_partial(self, first: int, start: int, states: list[Any], runs: Any) -> None:
        """Writes the `states` of the groups from the run `first` on, after `start` rounds, and the results so far."""
        began = time.monotonic()
        save(self._partial, (np.array([first, start, len(states)], np.int64), states, runs))
        pause = (time.monotonic() - began) / sizes.SAVING_SHARE_OF_TIME
        self._due = time.monotonic() + max(sizes.LEAST_SECONDS_BETWEEN_SAVES, pause)

    def write_done(self, runs: Any) -> None:
        """Writes the finished results in the place of the partial ones."""
        save(self._done, runs)
        self._partial.unlink(missing_ok=True)
