"""A policy's arms: their names, and their features if they have any."""

import dataclasses
import functools
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from neuralucb_jax.logs.encoder import IDENTITY, Encoder, as_mapping
from neuralucb_jax.logs.values import as_scalar, key_of
from neuralucb_jax.tables.words import fold, listed, unescaped

if TYPE_CHECKING:
    from neuralucb_jax.tables.columns import Columns

Name = str | int | float
OFFERED = (
    "(offered)"  # in a choice's record, the keys of the arms on offer, if the policy has costs and they are not all
)
_WHOLE, _FRACTION = re.compile(r"(0|-?[1-9]\d{0,30})(\.0)?", re.ASCII), re.compile(r"-?\d+\.\d+", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Arms:
    """The arms, each under the key that `key_of` makes of its name. It is immutable.

    Attributes:
        names: the arms' names, in the order of the agent's actions.
        dropped: the keys of the dropped arms, whose rewards may still arrive.
        encoder: the encoder of an arm's features, or None if arms have none.
        features: each arm's features, as last given or logged.
    """

    names: Mapping[str, Name]
    dropped: frozenset[str] = frozenset()
    encoder: Encoder | None = None
    features: Mapping[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def actions(self) -> dict[str, int]:
        """The agent's action for each key."""
        return {key: action for action, key in enumerate(self.names)}

    @functools.cached_property
    def keys(self) -> list[str]:
        """The keys in order."""
        return list(self.names)

    @functools.cached_property
    def packed(self) -> np.ndarray:
        """The encoded features: [arms, ...]."""
        return np.stack([self.encode(self.names[key], self.features[key]) for key in self.names])

    def find(self, name: Any) -> str:
        """Returns the key of a current or a dropped arm, and raises for any other name."""
        if (key := key_of(as_name(name))) not in self.names and key not in self.dropped:
            remedy = "Add it with add_arms" + ", or offer it with its features" * bool(self.encoder)
            raise ValueError(f"There is no arm {name!r}. The arms are {listed(self.names.values())}. {remedy}.")
        return key

    def masks(self, offers: Sequence[Collection[str]]) -> np.ndarray:
        """Returns [offers, arms], True for the keys in each. An empty one stands for all."""
        masks = np.zeros((len(offers), len(self.names)), bool)
        for mask, keys in zip(masks, offers, strict=True):
            mask[[self.actions[key] for key in keys if key in self.actions] if keys else slice(None)] = True
        return masks

    def clean(self, name: Name, features: Any) -> dict[str, Any]:
        """Checks an arm's features, and returns them as JSON can hold them."""
        if self.encoder is None:
            raise ValueError("This policy's arms have no features. Give a list of names, or build it with features.")
        what = f"The arm {name!r}"
        cleaned = self.encoder.clean({**as_mapping(features, what), IDENTITY: name}, what)
        del cleaned[IDENTITY]
        return cleaned

    def encode(self, name: Name, cleaned: Mapping[str, Any]) -> np.ndarray:
        """Packs one arm."""
        assert self.encoder is not None
        return self.encoder.encode({**cleaned, IDENTITY: name})

    def with_played(self, name: Name, cleaned: Mapping[str, Any]) -> Self:
        """Returns the arms after their encoder has learned one arm's categories."""
        assert self.encoder is not None
        learned = self.encoder.with_record({**cleaned, IDENTITY: name})
        return self if learned is self.encoder else dataclasses.replace(self, encoder=learned)

    def adding(self, arms: Iterable[Any] | Mapping[Any, Any]) -> Self:
        """Adds arms at the end. One that is there already keeps its place, and takes the new features."""
        names = keyed(arms)
        if self.encoder is not None and not isinstance(arms, Mapping):
            raise ValueError("This policy's arms have features. Give a dict from each arm's name to its features.")
        given = zip(names, arms.values(), strict=True) if isinstance(arms, Mapping) else ()
        features = {**self.features, **{key: self.clean(names[key], each) for key, each in given}}
        names = {**self.names, **{key: name for key, name in names.items() if key not in self.names}}
        return dataclasses.replace(self, names=names, dropped=self.dropped - keyed(arms).keys(), features=features)

    def dropping(self, keys: set[str]) -> Self:
        """Takes arms away."""
        if not (names := {key: name for key, name in self.names.items() if key not in keys}):
            raise ValueError(f"That would drop all {len(self.names)} arms. Add the new ones first.")
        features = {key: each for key, each in self.features.items() if key in names}
        return dataclasses.replace(self, names=names, dropped=self.dropped | keys, features=features)


def as_name(name: Any) -> Name:
    """Checks an arm's name."""
    is_scalar = isinstance(name, Name | np.generic)
    if not is_scalar or (plain := as_scalar(name)) is None or not key_of(plain):
        raise ValueError(f"An arm's name must be text or a number, and not empty, but it is {reprlib.repr(name)}.")
    return plain


def as_list(arms: Any) -> list[Any]:
    """Lists the names in a list or a dict of arms. One name may stand alone."""
    return list(arms) if isinstance(arms, Iterable) and not isinstance(arms, str) else [arms]


def new_arms(arms: Any) -> list[Any] | Mapping[Any, Any]:
    """Returns arms that are to be added. A number alone is refused, because an agent would take it as a count."""
    if isinstance(arms, int | float | np.number):
        raise ValueError(f'arms must be a list of names, such as ["a", "b"] or [0, 1], but it is the number {arms}.')
    return arms if isinstance(arms, Mapping) else as_list(arms)


def keyed(arms: Any) -> dict[str, Name]:
    """Puts names under their keys, and refuses two that a file could not tell apart."""
    names: dict[str, Name] = {}
    for name in map(as_name, as_list(arms)):
        if (key := key_of(name)) in names:
            raise ValueError(f"The arms {names[key]!r} and {name!r} have the same name. Rename one.")
        names[key] = name
    return names


def names_in_log(cells: Iterable[Any]) -> list[Name]:
    """Reads arms' names from a column's distinct cells. If every cell is a plain number, the names are numbers."""
    texts = [unescaped(str(cell).strip()) for cell in cells]
    if not all(_WHOLE.fullmatch(text) or (_FRACTION.fullmatch(text) and str(float(text)) == text) for text in texts):
        return list(texts)
    return [int(text.removesuffix(".0")) if _WHOLE.fullmatch(text) else float(text) for text in texts]


def in_order(names: Mapping[str, Name]) -> dict[str, Name]:
    """Sorts arms by name, with numbers first."""
    return dict(sorted(names.items(), key=lambda pair: _rank(pair[1])))


def _rank(name: Name) -> tuple[bool, Name]:
    return (True, fold(name)) if isinstance(name, str) else (False, name)


def played(columns: "Columns", action: str) -> tuple[list[Name], np.ndarray]:
    """Returns the distinct names in the action column, and each row's index into them."""
    cells, codes = columns.distinct(action)
    names, spellings = names_in_log(cells), dict[str, str]()
    for name in names:
        written = fold(str(name)).removesuffix(".0")
        if (other := spellings.setdefault(key_of(name), written)) != written:
            raise ValueError(
                f"column {action!r} has the arms {other!r} and {written!r}, which are equal as numbers. "
                "Write them alike if they are one arm, or else rename one."
            )
    return names, codes
