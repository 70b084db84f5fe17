"""Finds a log's feedback columns (action, reward and propensity)."""

import difflib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.words import LOG_COLUMNS, find, fold, spelling


class Roles(NamedTuple):
    """The names of the columns that hold the feedback."""

    action: str
    reward: str
    propensity: str | None

    def __str__(self) -> str:
        logged = f"propensities in {self.propensity!r}" if self.propensity else "no propensities"
        return f"arms in {self.action!r}, rewards in {self.reward!r}, {logged}"


def expected_names(named: Mapping[str, str | None]) -> list[str]:
    """Lists what the header may call the columns. `named` gives one for each role, or None for the usual names."""
    return [name for role in LOG_COLUMNS for name in _names(named, role)]


def _names(named: Mapping[str, str | None], role: str) -> Sequence[str]:
    return [name] if (name := named.get(role)) else LOG_COLUMNS[role]


def find_roles(present: Sequence[str], named: Mapping[str, str | None]) -> Roles:
    """Finds the columns. The propensities may be absent, unless they are `named`."""
    action, reward = (find(_names(named, role), present, role) for role in ("action", "reward"))
    if named.get("propensity"):
        roles = Roles(action, reward, find(_names(named, "propensity"), present, "propensity"))
    else:
        roles = Roles(action, reward, spelling(LOG_COLUMNS["propensity"], present))
    if len(set(roles)) < len(roles):
        raise ValueError(f"one column cannot have two roles, but it has {roles}.")
    return roles


def propensity_hint(present: Sequence[str], roles: Roles) -> list[str]:
    """Returns a note if a column's name suggests propensities that were not found."""
    others = [name for name in present if name not in roles and not roles.propensity]
    close = [n for n in others if "prob" in fold(n) or difflib.get_close_matches(fold(n), LOG_COLUMNS["propensity"])]
    return [f"if {name!r} holds the propensities, name it under `propensity`" for name in close[:1]]


def read_feedback(columns: Columns, roles: Roles) -> tuple[np.ndarray, np.ndarray | None]:
    """Checks that no feedback is missing, and returns the rewards and the propensities."""
    for role, name in roles._asdict().items():
        if name:
            remedy = "Fill it in, or delete the row. If it is a word that you mean, give `missing` a list without it."
            columns.refuse(name, columns.gaps(name), f"is a missing {role}", remedy)
    remedy = "Write it as one, such as 1, 0 or 0.25."
    rewards = columns.numbers(roles.reward, remedy)
    if not roles.propensity:
        return rewards, None
    propensities = columns.numbers(roles.propensity, remedy)
    impossible = (propensities <= 0) | (propensities > 1)
    columns.refuse(
        roles.propensity, impossible, "is not a propensity in (0, 1]", "Log the probability that the action had."
    )
    return rewards, propensities
