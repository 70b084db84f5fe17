"""What a policy keeps in order to recognise the rows that it has learned. `repeats` does the work."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np


class Sketch(NamedTuple):
    """The smallest hashes of some rows, which are a random sample that any later log can be compared with."""

    hashes: np.ndarray  # sorted, with repeats
    num_rows: int  # of which they are a sample


class Learned(NamedTuple):
    """Its size is bounded."""

    fingerprints: tuple[tuple[int, int], ...] = ()  # of the newest logs, each after its number of rows
    sketches: Mapping[str, Sketch] = MappingProxyType({})  # by what tells the rows apart
    salt: int = 0  # of their hashes, so that two policies' files cannot be matched. It is drawn with the first
    until: float | None = None  # the time after which `wait` last left rows for a later log
    newest: float | None = None  # and the time of the newest of those
