"""Estimates what an agent would earn, from the logs of another policy."""

import functools
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.settings import check_choice
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.base import probabilities_of
from neuralucb_jax.contexts.structure import Field, Structure, fields_of, values_of
from neuralucb_jax.offline import models
from neuralucb_jax.offline.chunks import as_columns, chunks, piece_size
from neuralucb_jax.offline.estimators import (
    ESTIMATORS,
    SINGLE_ROUNDS,
    Estimate,
    Rounds,
    Sampling,
    effective_size,
    mean_of,
    missed_share,
    unseen_error,
)
from neuralucb_jax.offline.replay import replay, thinning_floor

METHODS = (*ESTIMATORS, "replay")
ESTIMATED = (
    "The propensities are estimated from the contexts. That assumes no hidden confounding: the logging policy must "
    "have used nothing that bears on the reward and is not in the contexts."
)


def evaluate(
    agent: Any,
    state: Any,
    contexts: Any,
    actions: ArrayLike,
    rewards: ArrayLike,
    propensities: ArrayLike | None = None,
    *,
    method: str = "shrunk_doubly_robust",
    mask: ArrayLike | None = None,
    key: Array | None = None,
) -> Estimate:
    """Estimates an agent's mean reward, and warns when the logs say too little about it.

    The logging policy must have given every arm that the agent plays a chance, and `state` must not have learned
    from these rows.

    Args:
        agent: any pytree with `select`, and with `update` for "replay". Unless the class that defines `select`, or a
            subclass of it, also defines `probabilities`, they are estimated by calling `select` several times a row.
        state: the agent's state. It is not changed.
        contexts: [rows, ...] in every leaf, each as `select` takes it.
        actions: [rows], what the logging policy played.
        rewards: [rows], what that paid.
        propensities: [rows], the probability that each action had. If None, they are estimated from the contexts,
            with a warning, since that assumes no hidden confounding.
        method: for a fixed agent, "ips", its self-normalised form "snips", "doubly_robust", "shrunk_doubly_robust",
            whose interval is never wider than that of "ips", or "direct", which trusts a fitted model of the rewards.
            For a learning agent, "replay", which keeps the rounds where it agrees with the logs.
        mask: [rows, arms], True where an arm could be played.
        key: the PRNG key for "replay", for the fitted models and for the calls of `select`. By default a fixed one.
    """
    check_choice("method", method, METHODS)
    evaluation = Evaluation(agent, state, contexts, actions, rewards, propensities, mask, key)
    if propensities is None and method != "direct":
        warnings.warn(ESTIMATED, stacklevel=2)
    return evaluation.estimate(method)


class Scored(NamedTuple):
    """Stands for a fixed agent that has already given each arm's probability and mean: [rows, arms]."""

    policy: np.ndarray
    mean: np.ndarray


class Evaluation:
    """An agent and some logs, as `evaluate` takes them. It scores the logs once for any number of methods."""

    def __init__(
        self,
        agent: Any,
        state: Any,
        contexts: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        propensities: ArrayLike | None,
        mask: ArrayLike | None = None,
        key: Array | None = None,
        sampling: Sampling = SINGLE_ROUNDS,
    ) -> None:
        columns = {"contexts": contexts, "actions": actions, "rewards": rewards}
        columns |= {name: x for name, x in {"propensities": propensities, "mask": mask}.items() if x is not None}
        columns = dict(zip(columns, as_columns(**columns), strict=True))
        self._agent, self._state, self._contexts = agent, state, columns["contexts"]
        self._key = jax.random.key(0) if key is None else key
        first = jax.tree.map(lambda x: x[0], next(chunks(self._contexts))[0])
        known = agent if isinstance(agent, Scored) else jax.eval_shape(agent.select, self._key, state, first)
        num_arms, count = known.mean.shape[-1], len(columns["actions"])
        self._sampling = sampling
        feedback = columns["actions"], columns["rewards"], columns.get("propensities", np.ones(count))
        self._actions, self._rewards, logged = _checked(self._contexts, num_arms, *feedback)
        self._logged = None if propensities is None else logged
        self._masks = columns.get("mask", np.broadcast_to(True, (count, num_arms)))

    @property
    def propensities(self) -> np.ndarray:
        """The logged ones, or else the estimated."""
        return np.minimum(self._fitted[3], 1) if self._logged is None else self._logged

    @property
    def missed(self) -> float:
        """The share of the fixed agent's choices that the logging policy never makes, or 0 if chance explains it."""
        return missed_share(self.rounds("ips").weights, self._sampling)

    def rounds(self, method: str) -> Rounds:
        """Returns what one of the estimators needs."""
        chosen, predicted, expected = self._fitted[:3] if self._logged is None or method == "direct" else self._own
        return Rounds(chosen / self.propensities, self._rewards, predicted, expected, self._sampling)

    def estimate(self, method: str) -> Estimate:
        """Applies one of `METHODS`."""
        rewards = self._rewards
        if method == "replay":
            floor = thinning_floor(self.propensities, np.sum(self._masks, axis=1).clip(1), rewards)
            columns = self._contexts, self._masks, self._actions, rewards, floor / self.propensities
            kept = replay(self._key, self._agent, self._state, *columns)
            subject, weights, (value, stderr) = "The replay estimate", kept / floor, mean_of(rewards[kept])
        else:
            value, stderr = ESTIMATORS[method](rounds := self.rounds(method))
            subject, weights = "The estimate", rounds.weights
        size = effective_size(subject, weights, rewards, self._sampling)
        return Estimate(value, stderr or unseen_error(weights, rewards), size)

    @functools.cached_property
    def _own(self) -> np.ndarray:
        """[3, rows]: the logged action's probability and predicted reward, and the reward that the agent expects."""
        if isinstance(self._agent, Scored):
            return _reduced(self._actions, *self._agent)
        parts = [_reduced(actions, policy, mean) for (*_, actions), policy, mean in self._scored(slice(None))]
        return np.concatenate(parts, axis=1)[:, : len(self._actions)]

    @functools.cached_property
    def _fitted(self) -> np.ndarray:
        """[4, rows]: as `_own` but with a fitted model's predicted rewards, and then the estimated propensity."""
        count, (shares, counts, units), rng = len(self._actions), self._sampling, np.random.default_rng(1)
        folds = models.folds_of(count) if units is None else models.folds_of(units.max() + 1)[units]
        width = models.features_of(jax.tree.map(lambda x: x[:1], self._contexts)).size + 3 * self._masks.shape[1]
        num_rounds = int((counts := np.broadcast_to(counts, count)).sum())
        size = min(num_rounds, tuning.MODEL_ROWS, sizes.VALUES_IN_MODEL // width)
        chances = shares / count if np.ndim(shares) else None
        rows = np.sort(rng.choice(count, size, replace=chances is not None, p=chances))
        # The rounds of one row fall into every fold, or no model would have seen its arm in its context.
        own = np.where(counts[rows] >= tuning.MODEL_FOLDS**2, models.folds_of(size), folds[rows])
        sample = jax.tree.map(lambda *x: np.concatenate(x)[:size], *(_inputs(*piece) for piece in self._scored(rows)))
        fitted, parts = models.fit(self._key, sample, self._actions[rows], self._rewards[rows], own), []
        for piece, policy, mean in self._scored(slice(None), folds):
            actions = piece[2]
            chances, fitted_mean = jax.device_get(models.predict(fitted, _inputs(piece, policy, mean), piece[3]))
            logged = np.maximum(chances[np.arange(len(actions)), actions], 1 / num_rounds)
            parts.append(np.vstack([_reduced(actions, policy, fitted_mean), logged]))
        return np.concatenate(parts, axis=1)[:, :count]

    def _scored(self, rows: Any, *others: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """Yields padded pieces of contexts, masks, actions and `others`, and the agent's probabilities and means."""
        columns = jax.tree.map(operator.itemgetter(rows), (self._contexts, self._masks, self._actions, *others))
        if isinstance(self._agent, Scored):
            for *piece, policy, mean, _ in chunks(*columns, *(scores[rows] for scores in self._agent)):
                yield piece, policy, mean
            return
        for index, (*piece, _) in enumerate(chunks(*columns)):
            yield piece, *jax.device_get(_score(self._key, index, self._agent, self._state, *piece[:2]))


def _inputs(piece: Any, policy: np.ndarray, mean: np.ndarray) -> models.Inputs:
    return models.Inputs(models.features_of(piece[0]), np.stack([policy, mean], axis=-1, dtype=np.float32), piece[1])


def _reduced(actions: np.ndarray, policy: np.ndarray, mean: np.ndarray) -> np.ndarray:
    played = np.arange(len(actions)), actions
    return np.stack([policy[played], mean[played], np.sum(policy * mean, axis=1, dtype=float)], dtype=float)


def _checked(contexts: Any, num_arms: int, actions: Any, rewards: Any, propensities: Any) -> tuple[np.ndarray, ...]:
    actions, rewards, propensities = np.asarray(actions), np.asarray(rewards, float), np.asarray(propensities, float)
    for name, values, good, wanted in (
        ("propensity", propensities, (propensities > 0) & (propensities <= 1), "in (0, 1]"),
        ("reward", rewards, np.isfinite(rewards), "finite"),
        ("action", actions, np.isin(actions, np.arange(num_arms)), f"from 0 to {num_arms - 1}"),
        *map(_check_of, Structure.of(contexts).fields, fields_of(contexts)),
    ):
        if not good.all():
            row = int(np.argmin(good))
            shown = np.array2string(np.asarray(values[row]), threshold=8)
            raise ValueError(f"The {name} in row {row} is {shown}, but it must be {wanted}. Mend or drop that row.")
    return actions.astype(np.int32), rewards, propensities


def _check_of(field: Field, node: Any) -> tuple[str, Any, np.ndarray, str]:
    """Returns the name and the values of a field of the contexts, its good rows, and what makes them good."""
    values, size = values_of(node), field.vocabulary
    pieces = chunks(values, size=piece_size(values, len(values), sizes.ROWS_IN_PART))
    marks = (((x >= 0) & (x < size) if size else np.isfinite(x))[valid] for x, valid in pieces)
    good = np.concatenate([mark.reshape(len(mark), -1).all(axis=1) for mark in marks])
    return f"context {field.name}".strip(), values, good, f"from 0 to {size - 1}" if size else "finite"


@compiled
def _score(key: Array, index: int, agent: Any, state: Any, contexts: Any, masks: Any) -> tuple[Array, Array]:
    """Returns each arm's probability and predicted reward: [rows, arms] twice."""

    def one(row: tuple[Array, ...]) -> tuple[Array, Array]:
        key, context, mask = row
        policy = probabilities_of(agent, key, state, context, mask, sizes.SELECT_DRAWS)
        return policy, jnp.nan_to_num(agent.select(key, state, context, mask).mean)

    keys = jax.random.split(jax.random.fold_in(key, index), len(masks))
    return lax.map(one, (keys, contexts, masks), batch_size=min(sizes.ROWS_SCORED, len(masks)))
