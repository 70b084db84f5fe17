"""Finds a log's feedback columns (action, reward and propensity), and refuses columns that leak the action."""

import difflib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.words import LOG_COLUMNS, find, fold, listed, spelling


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


def refuse_leaks(
    columns: Columns, features: Mapping[str, bool], actions: np.ndarray, propensities: np.ndarray | None
) -> None:
    """Refuses the columns that were written after the action was chosen, such as the played arm's cost.

    A policy could copy the logged action from them, and would then be credited with rewards that it cannot earn.

    Args:
        columns: the log.
        features: the columns to look at, and whether each is a category.
        actions: [rows].
        propensities: [rows], if they were logged.
    """
    rows = np.random.default_rng(0).permutation(len(actions))[: limits.LEAK_ROWS]

    def leaks_through(name: str) -> bool:
        for values in _entries(columns, name, features[name]):
            known = rows[~np.isnan(values[rows])] if propensities is None else rows
            codes = np.unique(actions[known], return_inverse=True)[1]
            if _is_leak(values[known], features[name], codes, None if propensities is None else propensities[known]):
                return True
        return False

    if leaks := list(filter(leaks_through, features)):
        noun, give, them = ("column", "gives", "it") if len(leaks) == 1 else ("columns", "give", "them")
        raise ValueError(
            f"the {noun} {listed(leaks)} {give} the logged action away, so a policy's value would be wrong. To "
            f"learn from the played arm's own features, name {them} under `arm_features` (`neuralucb fit "
            f"--arm-features`). Otherwise leave {them} out with `drop`."
        )


def _entries(columns: Columns, name: str, is_category: bool) -> np.ndarray:
    """Returns a column, or some entries of its vectors, with NaN for a gap: [entries, rows]."""
    if is_category:
        return np.where(columns.gaps(name), np.nan, columns.categories(name)[0])[None]
    if columns.kind(name) != "vector":
        return columns.numbers(name)[None]
    vectors = columns.vectors(name).T
    return vectors[np.unique(np.linspace(0, len(vectors) - 1, limits.LEAK_ENTRIES).astype(int))]


def _is_leak(values: np.ndarray, is_category: bool, actions: np.ndarray, propensities: np.ndarray | None) -> bool:
    distinct, codes = np.unique(values, return_inverse=True)
    num_arms = int(actions.max(initial=0)) + 1
    if len(distinct) < 2 or len(values) < limits.LEAK_REPEATS * num_arms:
        return False
    if propensities is None or (propensities < 1).any():  # a deterministic logging policy may follow one column
        pairs = len(np.unique(codes * num_arms + actions))
        if pairs == num_arms and np.sort(np.bincount(codes))[-2] >= limits.LEAK_REPEATS:
            return True  # each arm has one value
    if propensities is None:
        means = np.bincount(actions, values) / np.bincount(actions)
        return not is_category and bool(np.var(values - means[actions]) < limits.LEAK_UNEXPLAINED * np.var(values))
    if not is_category and len(distinct) > (bins := limits.LEAK_BINS * num_arms):
        codes = np.searchsorted(np.nanquantile(values, np.arange(1, bins) / bins), values)
    # Nothing known before the choice can predict the action better than its propensity does. So compare the two by
    # log-likelihood, predicting each row's action from the other rows with the same value.
    pair = np.unique(codes * num_arms + actions, return_inverse=True)[1]
    shares = (np.bincount(actions) / len(actions))[actions]
    # If some arms' rows were taken out of the log, the others are more likely there than their propensities say.
    chances = np.clip(propensities * max(np.mean(1 / propensities) / num_arms, 1), shares, 1)
    gains = np.log((np.bincount(pair)[pair] - 1 + shares) / np.bincount(codes)[codes] / chances)
    return bool(gains.mean() > limits.LEAK_NATS + limits.LEAK_STDERRS * gains.std() / np.sqrt(len(gains)))
