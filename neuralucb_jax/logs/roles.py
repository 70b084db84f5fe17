"""Finds the columns of a log that hold the feedback, and checks them."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from neuralucb_jax.tables.columns import Columns
from neuralucb_jax.tables.words import LOG_COLUMNS, find, fold, spelling, words_in

_WEIGHT_WORDS = {"weight", "impressions", "count", "views", "trials", "n"}


class LogOptions(NamedTuple):
    """How any log is read. `Policy.from_logs` documents each."""

    action: str | None = None
    reward: str | None = None
    propensity: str | None = None
    weight: str | None = None
    available: str | None = None
    cost: str | None = None
    time: str | None = None
    key: str | None = None
    rewards: Any = None
    default_reward: float | None = None
    minimize: bool | None = None
    encoding: str | None = None
    drop: Any = None
    unit: str | None = None
    combine: str | None = None
    wait: Any = None

    def or_else(self, others: Mapping[str, Any]) -> Self:
        """Fills in those that were not given."""
        return self._replace(**{n: others[n] for n in self._fields if n in others and getattr(self, n) is None})

    def names_for(self, role: str) -> Sequence[str]:
        """Lists what a role's column may be called."""
        return [name] if (name := getattr(self, role)) else LOG_COLUMNS.get(role, ())


class Roles(NamedTuple):
    """The names of the columns that hold the feedback."""

    action: str
    reward: str
    propensity: str | None
    weight: str | None
    available: str | None
    cost: str | None

    def __str__(self) -> str:
        kinds = "arms", "rewards", "propensities", "weights", "the arms on offer", "costs"
        found = [f"{kind} in {name!r}" for kind, name in zip(kinds, self, strict=True) if name]
        return ", ".join(found + ["no propensities"] * (not self.propensity))


class Feedback(NamedTuple):
    """Each is [rows], or None if the log has no such column."""

    rewards: np.ndarray  # or losses
    propensities: Any
    weights: Any
    costs: Any  # NaN where it is not known


def find_roles(present: Sequence[str], options: LogOptions) -> Roles:
    """Finds the columns. Those of the actions and the rewards must be there, and any other that is named."""

    def column(role: str) -> Any:
        is_needed = role in ("action", "reward") or getattr(options, role)
        names = options.names_for(role)
        return find(names, present, f"{role} (`--{role}`)") if is_needed else spelling(names, present)

    roles = Roles(*map(column, Roles._fields))
    if len(set(filter(None, roles))) < sum(map(bool, roles)):
        raise ValueError(f"one column cannot have two roles, but it has {roles}.")
    return roles


def read_feedback(columns: Columns, roles: Roles, default_reward: float | None) -> Feedback:
    """Checks that no feedback is missing or impossible."""
    remedies = dict.fromkeys(
        ("action", "propensity", "weight"),
        "Fill it in, or delete the row. If it is a word that you mean, give `missing` a list without it.",
    )
    if default_reward is None:
        remedies["reward"] = "If that means that nothing happened, pass `default_reward=0` (`--default-reward 0`)."
    for role, remedy in remedies.items():
        if name := getattr(roles, role):
            columns.refuse(name, columns.gaps(name), f"is a missing {role}", remedy)
    numeric = roles.reward, roles.propensity, roles.weight, roles.cost
    found = Feedback(*(name and columns.numbers(name, "Write it as one, such as 1, 0 or 0.25.") for name in numeric))  # type: ignore[arg-type]
    if roles.propensity:
        is_wrong, remedy = (found.propensities <= 0) | (found.propensities > 1), "Log the action's probability."
        columns.refuse(roles.propensity, is_wrong, "is not a propensity in (0, 1]", remedy)
    for name, values in ((roles.weight, found.weights), (roles.cost, found.costs)):
        if name:
            columns.refuse(name, values < 0, "is negative", "Mend it, or delete the row.")
    return found._replace(rewards=np.nan_to_num(found.rewards, nan=default_reward or 0))


def check_direction(roles: Roles, minimize: bool | None) -> None:
    """Asks which way is better, if the rewards are named like something to avoid."""
    if minimize is None and {"cost", "costs", "loss", "losses"} & {*words_in(roles.reward)}:
        raise ValueError(
            f"column {roles.reward!r} is named like something to avoid. Say whether less is better, with "
            "`minimize=True` (`--minimize`) or `minimize=False` (`--maximize`)."
        )


def hints(sample: Columns, names: Sequence[str], roles: Roles, rewards: np.ndarray) -> list[str]:
    """Names the columns that may have a role. One is refused if the rewards are rates over its counts."""
    close = [n for n in names if "prob" in fold(n) or difflib.get_close_matches(fold(n), LOG_COLUMNS["propensity"])]
    close = [name for name in close if sample.kind(name) == "number"]
    notes = [f"if {name!r} holds the propensities, name it under `propensity`" for name in close[:1]]
    notes *= not roles.propensity
    for name in (name for name in names if _WEIGHT_WORDS & {*words_in(name)[-1:]} and not roles.weight):
        if sample.kind(name) == "number" and (counts := sample.numbers(name)).min() > 0:
            advice = f"if {name!r} says how many rounds a row stands for, name it under `weight` (`--weight`)"
            totals = (counts * rewards)[rewards % 1 != 0]
            if len(totals) > 1 and np.mean(np.abs(totals - np.round(totals)) < 0.05) > 0.75 and counts.max() > 10:
                raise ValueError(f"the rewards look like rates: {advice}, and otherwise under `keep` (`--keep`).")
            notes += [advice] * (fold(name) in ("weight", "sample_weight", "impressions"))
    return notes
