"""Models of the logging policy and of the rewards, for logs that lack propensities and for the direct method.

They are cross-fitted: the rows are dealt into folds, and each fold is predicted by models that never saw it. A model is
linear first, and then gains a hidden layer. Both stages use early stopping on another fold, so a model is only as
flexible as the logs support.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from neuralucb_jax._core import tuning
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.contexts.nodes import is_category
from neuralucb_jax.contexts.structure import fields_of
from neuralucb_jax.training.trainers import descend


class Inputs(NamedTuple):
    """What the models see of some rounds."""

    shared: Any  # [rows, features], from the context
    own: Any  # [rows, arms, 2], the agent's probability and mean of each arm, since it may resemble the logging policy
    masks: Any  # [rows, arms]


class Models(NamedTuple):
    """The fitted models."""

    weights: dict[str, Array]  # each is [2, folds, ...], for the actions and for the rewards
    means: tuple[Array, ...]  # of `shared`, `own` and the rewards
    scales: tuple[Array, ...]


def features_of(contexts: Any) -> np.ndarray:
    """Flattens rows of contexts. A category becomes one-hot, and beyond a limit its values share columns."""
    blocks = []
    for node in fields_of(contexts):
        if is_category(node):
            size, index = min(node.size, tuning.MODEL_CATEGORIES), node.index.reshape(len(node.index), -1)
            blocks.append(np.zeros((len(index), size)))
            np.add.at(blocks[-1], (np.arange(len(index))[:, None], index % size), 1)
        else:
            blocks.append(node.reshape(len(node), -1))
    return np.concatenate(blocks, axis=1, dtype=np.float32)


def folds_of(num_rows: int) -> np.ndarray:
    """Deals the rows evenly into folds, in an order that is always the same."""
    return np.random.default_rng(0).permutation(num_rows).astype(np.int32) % tuning.MODEL_FOLDS


@compiled
def fit(key: Array, inputs: Inputs, actions: Any, rewards: Any, folds: Any) -> Models:
    """Fits both models for each fold."""
    columns = inputs.shared, inputs.own.reshape(-1, 2), rewards
    # A rare category's z-score would be huge, so a column is scaled by at least a share of its range.
    spreads = [jnp.maximum(x.std(axis=0), tuning.MODEL_LEAST_SPREAD * jnp.ptp(x, axis=0)) for x in columns[:2]]
    scales = tuple(jnp.where(spread > 0, spread, 1) for spread in (*spreads, rewards.std()))
    models = Models({}, tuple(x.mean(axis=0) for x in columns), scales)
    rows = _standard(models, inputs), actions, (rewards - models.means[2]) / scales[2]

    def one(is_reward: Array, fold: Array) -> dict[str, Array]:
        is_check = folds == (fold + 1) % tuning.MODEL_FOLDS
        return _train(key, rows, is_reward, (folds != fold) & ~is_check, is_check)

    tasks = jnp.repeat(jnp.arange(2) == 1, tuning.MODEL_FOLDS), jnp.tile(jnp.arange(tuning.MODEL_FOLDS), 2)
    weights = lax.map(lambda task: one(*task), tasks)
    return models._replace(weights=jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), weights))


@compiled
def predict(models: Models, inputs: Inputs, folds: Array) -> tuple[Array, Array]:
    """Returns each arm's propensity and mean reward, by the models of each row's fold: [rows, arms] twice."""
    outputs = jax.vmap(jax.vmap(_outputs, (0, None)), (0, None))(models.weights, _standard(models, inputs))
    logits, rewards = outputs[:, folds, jnp.arange(len(folds))]
    return jax.nn.softmax(logits, where=inputs.masks > 0), models.means[2] + models.scales[2] * rewards


def _standard(models: Models, inputs: Inputs) -> Inputs:
    shared, own = ((x - m) / s for x, m, s in zip(inputs[:2], models.means, models.scales, strict=False))
    return Inputs(shared, own, inputs.masks)


def _outputs(weights: dict[str, Array], inputs: Inputs, is_linear: bool = False) -> Array:
    linear = weights["bias"] + inputs.shared @ weights["slopes"] + inputs.own @ weights["own"]
    return (
        linear
        if is_linear
        else linear + jax.nn.relu(inputs.shared @ weights["in"] + weights["offset"]) @ weights["out"]
    )


def _train(key: Array, rows: Any, is_reward: Array, is_train: Array, is_check: Array) -> dict[str, Array]:
    inputs, actions, rewards = rows
    (count, width), num_arms, hidden = inputs.shared.shape, inputs.masks.shape[1], tuning.MODEL_HIDDEN
    plays, sums = (jnp.zeros(num_arms, rewards.dtype).at[actions].add(x * is_train) for x in (1.0, rewards))
    keys = jax.random.split(key, 4)
    shapes = {"slopes": (width, num_arms), "own": (2,), "out": (hidden, num_arms)}
    weights = {name: jnp.zeros(shape, rewards.dtype) for name, shape in shapes.items()} | {
        "bias": jnp.where(is_reward, sums / (plays + 1), jnp.log(plays + 0.5)),
        "in": jax.random.normal(keys[0], (width, hidden), rewards.dtype) / width**0.5,
        "offset": jax.random.normal(keys[1], (hidden,), rewards.dtype) / 2,
    }
    learned = jnp.argsort(~is_train)
    checked = jnp.argsort(~is_check)[: min(max(count // tuning.MODEL_FOLDS, 1), tuning.MODEL_CHECKED_ROWS)]

    def loss(weights: dict[str, Array], picks: Array, is_linear: bool) -> Array:
        inputs, actions, rewards = jax.tree.map(lambda x: x[picks], rows)
        outputs = _outputs(weights, inputs, is_linear)
        played = jnp.take_along_axis(outputs, actions[:, None], axis=1)[:, 0]
        surprise = jax.nn.logsumexp(outputs, axis=1, where=inputs.masks > 0) - played
        return jnp.mean(jnp.where(is_reward, (played - rewards) ** 2 / 2, surprise))

    def stage(key: Array, weights: dict[str, Array], is_linear: bool) -> dict[str, Array]:
        # The rate rises, so that early stopping has small steps to choose from, and falls, so that the noise dies away.
        steps = tuning.MODEL_CHECKS * tuning.MODEL_STEPS
        rate = tuning.MODEL_RATES[is_linear]
        adam = optax.adam(optax.warmup_cosine_decay_schedule(0, rate, steps // 4, steps))
        optimizer = optax.chain(adam, optax.GradientTransformation(lambda weights: weights, _averaging))

        def check(carry: Any, picks: Array) -> tuple[Any, None]:
            def slope_at(weights: Any, index: Array) -> tuple[Any, dict[str, Any]]:
                return jax.grad(loss)(weights, learned[picks[index]], is_linear), {}

            weights, state, _ = descend(lambda _: optimizer, carry[1], carry[0], slope_at, tuning.MODEL_STEPS)
            tried = loss(state[1], checked, is_linear), state[1]
            return (weights, state, tree_where(tried[0] < carry[2][0], tried, carry[2])), None

        shape = tuning.MODEL_CHECKS, tuning.MODEL_STEPS, tuning.MODEL_BATCH
        start = weights, optimizer.init(weights), (loss(weights, checked, is_linear), weights)
        return lax.scan(check, start, jax.random.randint(key, shape, 0, is_train.sum()))[0][2][1]

    return stage(keys[3], stage(keys[2], weights, is_linear=True), is_linear=False)


def _averaging(updates: Any, average: Any, params: Any = None) -> tuple[Any, Any]:
    """Passes an optimiser's updates on, and keeps a Polyak average of the weights as its state."""
    return updates, optax.incremental_update(optax.apply_updates(params, updates), average, 1 / tuning.MODEL_STEPS)
