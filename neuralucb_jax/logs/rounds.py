"""A whole log as arrays, from which a policy can learn in any order."""

import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.logs.arms import Arms, Name
from neuralucb_jax.logs.encoder import Packings
from neuralucb_jax.logs.offers import Requests, offers_in, slots_of
from neuralucb_jax.logs.values import digest_of, key_of
from neuralucb_jax.tables.columns import Columns


class Rounds(NamedTuple):
    """The rows of a log, in the file's order. What the log has no column for is None."""

    records: np.ndarray  # [rows, ...], packed
    features: Any  # [rows, ...], the played arm's
    arms: np.ndarray  # the played arm's place among the policy's, or −1 if it has no such arm
    names: np.ndarray  # the digest of its name
    times: Any
    offers: Any  # each row's index into `offered`, or with `pairs` its first, their number and the played slot
    rewards: np.ndarray  # or losses, as they were logged
    propensities: Any
    weights: Any
    costs: Any
    keys: Any  # this and the next two are digests
    ids: Any  # of a column that is no key, but differs in every row
    units: Any  # of what the arm was drawn once for
    rewarded: Any  # the Unix time at which the reward came, or −∞
    offered: Any = None  # the distinct sets of the keys on offer. An empty one stands for all
    files: Any = None  # the number of rows in each file, by its name, if there are several
    pairs: Any = None  # if each row describes its arms: the digest of each one's key, and its features
    is_sampled: bool = False  # its weights undo a sampling, and so count no rounds
    labels: Any = None  # the commonest values of each category, by their rows in its vocabulary

    @property
    def has_times(self) -> bool:
        """Whether its times tell any rows apart."""
        return self.times is not None and self.times.min() < self.times.max()

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """Returns how many rounds each of these rows stands for."""
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def only(self, is_kept: np.ndarray) -> Self:
        """Leaves out the other rows."""
        if is_kept.all():
            return self
        names = self._fields[: self._fields.index("offered")]
        columns: Any = self[: len(names)]
        pieces = (slice(start, start + sizes.ROWS_IN_PART) for start in range(0, len(is_kept), sizes.ROWS_IN_PART))
        parts = (tuple(x if x is None else x[rows][is_kept[rows]] for x in columns) for rows in pieces)
        return self._replace(**dict(zip(names, on_disk(parts), strict=True)), files={})

    def numbered_units(self, rows: Any) -> np.ndarray | None:
        """Numbers the units of some rows from 0."""
        return None if self.units is None else np.unique(self.units[rows], return_inverse=True)[1]

    def feedback(self, packings: Packings, records: np.ndarray, rows: Any) -> tuple[Any, np.ndarray]:
        """Returns the contexts and the actions for some records, and the arms that were played in these rows."""
        if self.features is None:
            return packings.context(records, None), self.arms[rows]
        return packings.context(records, self.features[rows][:, None]), 0 * self.arms[rows]

    def requests(self, arms: Arms, rows: Any) -> Requests:
        """Returns some rows as requests to a policy with these `arms`."""
        if self.pairs is None:
            return Requests(self.records[rows], self.masks(arms, rows))
        slots, masks = slots_of(*self.offers[rows, :2].T)
        distinct, codes = np.unique(self.pairs[0][slots], return_inverse=True)
        known = {digest_of(key): -2 for key in arms.dropped} | {
            digest_of(key): place for key, place in arms.actions.items()
        }
        places = np.array([known.get(digest, -1) for digest in distinct.tolist()])[codes]
        return Requests(self.records[rows], masks & (places > -2), self.pairs[1][slots], places.clip(-1))

    def slots(self, rows: Any) -> np.ndarray:
        """Returns the slot of the played arm in those requests, or −1."""
        return self.arms[rows] if self.pairs is None else self.offers[rows, 2]

    def masks(self, arms: Arms, rows: Any) -> np.ndarray:
        """Returns [rows, arms], True where one of these `arms` was on offer."""
        if self.offers is None or self.pairs is not None:
            return np.ones((len(self.arms[rows]), len(arms.names)), bool)
        distinct, codes = np.unique(self.offers[rows], return_inverse=True)
        return arms.masks([self.offered[code] for code in distinct])[codes]


def on_disk(parts: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Joins each array's parts in a file that has no name, so that not even a killed process leaves it behind."""
    files: dict[int, Any] = {}
    for part in parts:
        for index, array in enumerate(part):
            if array is not None:
                files[index] = files.get(index) or tempfile.TemporaryFile()  # noqa: SIM115
                files[index].write(np.ascontiguousarray(array).data)
    joined = list(part)
    for index, file in files.items():
        with file:
            file.flush()
            joined[index] = np.asarray(np.memmap(file, part[index].dtype, "r")).reshape(-1, *part[index].shape[1:])
    return joined


def numbered_offers(
    columns: Columns, roles: Any, names: list[Name], codes: np.ndarray, known: dict[Any, int]
) -> np.ndarray:
    """Numbers the sets of arms on offer, and refuses a row that played another arm."""
    sets, own = offers_in(columns, roles.available, names)
    pairs, places = np.unique(own * len(names) + codes, return_inverse=True)
    lacks = np.array(
        [bool(keys := sets[pair // len(names)]) and key_of(names[pair % len(names)]) not in keys for pair in pairs]
    )
    columns.refuse(roles.available, lacks[places], "lacks the arm that was played", "Write both names alike.")
    return np.array([known.setdefault(keys, len(known)) for keys in sets], np.int32)[own]
