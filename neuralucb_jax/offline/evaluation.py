"""Estimates what an agent would earn, from the logs of another policy."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.loops import fori_loop, scan
from neuralucb_jax._core.settings import check_choice
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.base import overrides
from neuralucb_jax.contexts.structure import Field, Structure, fields_of, values_of
from neuralucb_jax.offline.chunks import as_columns, chunks

METHODS = ("doubly_robust", "ips", "snips", "replay")


class Estimate(NamedTuple):
    """An estimate of the mean reward per round.

    Attributes:
        value: the estimate.
        stderr: its standard error. A 95% interval is `value` ± 1.96 `stderr`.
        effective_sample_size: how many of the agent's own rounds the logs are worth.
    """

    value: float
    stderr: float
    effective_sample_size: float


def evaluate(
    agent: Any,
    state: Any,
    contexts: Any,
    actions: ArrayLike,
    rewards: ArrayLike,
    propensities: ArrayLike,
    *,
    method: str = "doubly_robust",
    mask: ArrayLike | None = None,
    key: Array | None = None,
) -> Estimate:
    """Estimates an agent's mean reward, and warns when the logs say too little about it.

    The logging policy must have given every arm that the agent plays a chance, and `state` must not have learned
    from these rows.

    Args:
        agent: any pytree with `select`, and with `update` for "replay". Unless `probabilities` is defined beside its
            `select`, that is called several times for each row.
        state: the agent's state. It is not changed.
        contexts: [rows, ...] in every leaf, each as `select` takes it.
        actions: [rows], what the logging policy played.
        rewards: [rows], what that paid.
        propensities: [rows], the probability that each action had.
        method: for a fixed agent, "ips", its self-normalised form "snips", or "doubly_robust", which takes the agent's
            own means as the model of the rewards. For a learning one, "replay", which keeps the rounds where it
            agrees with the logs.
        mask: [rows, arms], True where an arm could be played.
        key: the randomness of "replay" and of those calls. By default a fixed one.
    """
    check_choice("method", method, METHODS)
    masks = {} if mask is None else {"mask": mask}
    contexts, *logs = as_columns(
        contexts=contexts, actions=actions, rewards=rewards, propensities=propensities, **masks
    )
    key = jax.random.key(0) if key is None else key
    first = jax.tree.map(lambda x: x[0], next(chunks(contexts))[0])
    num_arms = jax.eval_shape(agent.select, key, state, first).mean.shape[0]
    actions, rewards, propensities = _checked(contexts, num_arms, *logs[:3])
    allowed = logs[3] if masks else np.broadcast_to(True, (len(actions), num_arms))

    if method == "replay":
        kept = _replay(
            key, agent, state, chunks(contexts, allowed, actions, rewards, propensities.min() / propensities)
        )
        weights, terms = kept[: len(actions)] / propensities.min(), rewards[kept[: len(actions)]]
    else:
        pieces = enumerate(chunks(contexts, allowed, actions))
        parts = [jax.device_get(_score(key, index, agent, state, *chunk[:-1])) for index, chunk in pieces]
        chosen, predicted, expected = np.concatenate(parts, axis=1, dtype=float)[:, : len(actions)]
        weights = chosen / propensities
        terms = expected + weights * (rewards - predicted) if method == "doubly_robust" else weights * rewards
        if method == "snips":  # linearised around the ratio, so that the terms' spread gives its error
            ratio = terms.sum() / weights.sum() if weights.any() else np.nan
            terms = ratio + weights * (rewards - ratio) / (weights.mean() or 1)
    return _summarise(method, terms, weights, rewards)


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
    marks = (((x >= 0) & (x < size) if size else np.isfinite(x))[valid] for x, valid in chunks(values))
    good = np.concatenate([mark.reshape(len(mark), -1).all(axis=1) for mark in marks])
    return f"context {field.name}".strip(), values, good, f"from 0 to {size - 1}" if size else "finite"


@compiled
def _score(key: Array, index: int, agent: Any, state: Any, contexts: Any, masks: Any, actions: Any) -> Array:
    """Returns [3, rows]: the logged action's probability and predicted reward, and the policy's predicted reward."""

    def one(row: tuple[Array, ...]) -> Array:
        key, context, mask, action = row
        if overrides(agent, "select", unless="probabilities"):
            keys = jax.random.split(key, sizes.SELECT_DRAWS)
            played = jax.vmap(lambda key: agent.select(key, state, context, mask).action)(keys)
            policy = jnp.mean(jax.nn.one_hot(played, len(mask), dtype=jnp.float32), axis=0)
        else:
            policy = agent.probabilities(state, context, mask)
        mean = jnp.nan_to_num(agent.select(key, state, context, mask).mean)
        return jnp.stack([policy[action], mean[action], jnp.sum(policy * mean)])

    keys = jax.random.split(jax.random.fold_in(key, index), len(actions))
    return lax.map(one, (keys, contexts, masks, actions), batch_size=min(sizes.ROWS_SCORED, len(actions))).T


def _replay(key: Array, agent: Any, state: Any, pieces: Any) -> np.ndarray:
    state, kept = jax.tree.map(jnp.copy, state), []
    for index, piece in enumerate(pieces):
        state, matches = _replay_chunk(jax.random.fold_in(key, index), agent, state, piece)
        kept.append(np.asarray(matches))
    return np.concatenate(kept)


@functools.partial(compiled, donate_argnames="state")
def _replay_chunk(key: Array, agent: Any, state: Any, piece: tuple[Array, ...]) -> tuple[Any, Array]:
    def step(state: Any, row: tuple[Array, ...]) -> tuple[Any, Array]:
        key, draw, context, mask, action, reward, chance, valid = row
        # Thinning the likelier actions makes the logs look uniform, which replay needs in order to be unbiased.
        kept = valid & (draw < chance) & (agent.select(key, state, context, mask).action == action)
        return fori_loop(kept.astype(int), lambda _, s: agent.update(s, context, action, reward), state), kept

    select_key, thin_key = jax.random.split(key)
    size = len(piece[-1])
    return scan(step, state, (jax.random.split(select_key, size), jax.random.uniform(thin_key, (size,)), *piece))


def _summarise(method: str, terms: np.ndarray, weights: np.ndarray, rewards: np.ndarray) -> Estimate:
    effective = float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
    # The weights' mean is 1 if the logging policy gave a chance to every arm that the agent plays.
    missed, problem = 1 - weights.mean(), ""
    if effective < tuning.FEW_SAMPLES:
        problem = f"has an effective sample size of {effective:.0f}"
    elif missed > max(tuning.MISSED_STDERRS * weights.std() / np.sqrt(len(weights)), tuning.MISSED_SHARE):
        problem = f"misses about {missed:.0%} of the agent's choices, which the logging policy never makes"
    elif np.ptp(rewards[weights > 0]) == 0 < np.ptp(rewards):
        problem = "rests on rounds that all paid the same"
    if problem:
        advice = "so neither it nor its standard error can be trusted. Log more rounds, or explore more in them."
        warnings.warn(f"The {method} estimate {problem}, {advice}", stacklevel=3)
    stderr = terms.std(ddof=1) / np.sqrt(len(terms)) if len(terms) > 1 else np.inf
    return Estimate(float(terms.mean()) if len(terms) else np.nan, float(stderr), effective)
