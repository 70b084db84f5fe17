"""Reads the arms on offer: a list of names, or an object with each offered arm's features for this request."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from neuralucb_jax._core import sizes
from neuralucb_jax.logs.arms import Arms, Name, keyed
from neuralucb_jax.logs.values import as_entries, is_absent, key_of
from neuralucb_jax.tables.words import flattened, object_in, unescaped

if TYPE_CHECKING:
    from neuralucb_jax.tables.columns import Columns


class Requests(NamedTuple):
    """Encoded requests. Each has a slot for every arm of the policy, or else its own slots with their features."""

    records: np.ndarray  # [rows, ...], packed
    masks: np.ndarray  # [rows, slots], True where an arm is on offer
    features: Any = None  # [rows, slots, ...]
    places: Any = None  # [rows, slots], of each slot's arm among the policy's, or −1

    def take(self, rows: Any) -> Self:
        """Keeps some rows."""
        return self._replace(**{name: x[rows] for name, x in self._asdict().items() if x is not None})

    @property
    def arms(self) -> np.ndarray:
        """The place of each slot's arm: [rows, slots]."""
        return (
            np.arange(self.masks.shape[1], dtype=np.int32)[None].repeat(len(self.masks), 0)
            if self.places is None
            else self.places
        )


class Pairs(NamedTuple):
    """Each pair of a row and an arm that it offers, in the order of the rows."""

    counts: np.ndarray  # [rows]
    names: list[Name]  # the distinct ones
    codes: np.ndarray  # [pairs], into those
    features: "Columns"  # with a row for each pair


def num_slots(num_arms: int) -> int:
    """Pads an offer to a power of two, so that offers of any size need only a few programs."""
    return max(1 << (num_arms - 1).bit_length(), sizes.FEWEST_OFFERED)


def slots_of(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lays rows of pairs out as [rows, slots]. Returns the pair in each slot, and marks those that are no padding."""
    slots = np.arange(counts.max())
    return starts[:, None] + slots % counts[:, None], slots < counts[:, None]


def described_in(value: Any) -> dict[Any, Any] | None:
    """Returns each arm's features, if this is an object or the JSON of one. An arm with None is not on offer."""
    return {name: x for name, x in (object_in(value) or {}).items() if not is_absent(x)} or None


def entries_of(value: Any, known: Collection[str]) -> list[Name]:
    """Reads a list of arms. In text, spaces separate the names too, unless they are part of a `known` key."""
    if isinstance(value, str) and key_of(unescaped(value.strip())) in known:
        return [unescaped(value.strip())]
    if (described := described_in(value)) is not None or isinstance(value, Mapping):
        if any((described or {}).values()):
            raise ValueError("This policy's arms have no features. Offer a list of names, or build it with features.")
        return list(described or ())
    names = as_entries(unescaped(value) if isinstance(value, str) else value, ("",)) or []
    if isinstance(value, str) and value.lstrip().startswith("{") and any(":" in str(name) for name in names):
        raise ValueError(f"The offer {value[:60]!r} is no list of names, and no object in JSON, with double quotes.")
    is_spaced = isinstance(value, str) and len(names) == 1 and key_of(names[0]) not in known
    return list(str(names[0]).split()) if is_spaced else names


def offers_in(columns: "Columns", name: str, known: Iterable[Name]) -> tuple[list[frozenset[str]], np.ndarray]:
    """Returns the sets of keys in a column that lists the arms on offer, and each row's index into them."""
    (cells, codes), keys = columns.lists(name), set(map(key_of, known))
    key = functools.cache(key_of)
    return [frozenset(map(key, entries_of(cell, keys))) for cell in cells], codes.astype(np.int64)


def describes(columns: "Columns", name: str | None) -> bool:
    """Says whether a column gives the offered arms features."""
    return name is not None and any(any((described_in(cell) or {}).values()) for cell in columns.lists(name)[0])


def pairs_in(columns: "Columns", name: str, arms: Arms, is_log: bool = True) -> Pairs:
    """Reads a column that `describes` the arms. A plain list, or an empty cell, offers the known features."""
    cells, codes = columns.lists(name)

    def offer_in(cell: Any) -> dict[Any, Any]:
        if (offer := described_in(cell)) is None:
            names = entries_of(cell, arms.names) or arms.names.values()
            offer = {
                each: arms.features.get(key_of(each), {}) for each in names if is_log or key_of(each) in arms.names
            }
        return offer

    offers, known = list(map(offer_in, cells)), dict[Any, int]()
    is_wrong = np.array([not offer or not all(isinstance(x, Mapping) for x in offer.values()) for offer in offers])
    columns.refuse(name, is_wrong[codes], "does not give each arm an object", 'Write it as {"a": {"score": 0.3}}.')
    for names in dict.fromkeys(map(tuple, offers)):
        keyed(names)
    counts = np.array(list(map(len, offers)))[codes]
    numbers = np.array([known.setdefault(each, len(known)) for code in codes for each in offers[code]])
    flat = [list(map(flattened, offer.values())) for offer in offers]
    as_text = [field.name for field in arms.encoder.vocabularies] if arms.encoder else []
    features = columns.beside([each for code in codes for each in flat[code]], counts, as_text)
    return Pairs(counts, list(known), numbers, features)
