"""Trains a network on a log that is too long for its replay buffer, as supervised learning does.

It takes shuffled epochs in large batches, at a rate that falls whenever held-out rows stop gaining. The buffer could
not keep what that finds, so θ then becomes the anchor of the penalty, and the log's Fisher information its strength.
That is a Laplace approximation of the posterior, as in elastic weight consolidation (Kirkpatrick and others, 2017).
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from neuralucb_jax._core import discount, tuning
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import all_finite, take, tree_where
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.inputs import as_feedback
from neuralucb_jax.learners.adaptive import Adaptive
from neuralucb_jax.learners.state import State
from neuralucb_jax.offline.chunks import Fetch, chunks, piece_size
from neuralucb_jax.training.descent import Descent
from neuralucb_jax.training.replay import Rows, fold_of, uniform_hash
from neuralucb_jax.training.trainers import Data, Optimizer

Progress = Callable[[str], Any]
Block = tuple[Rows, Array]  # [batches, rows] of the network's inputs, and their weights


def is_long(agent: Agent, state: State, num_rows: int) -> bool:
    """Says whether an agent has a network whose buffer is far too small for what it remembers of a log."""
    return any(
        _remembered(network, num_rows) >= tuning.LONG_LOG * max(network.buffer_size, 10 * tuning.EPOCH_BATCH)
        for network, _ in _networks(agent, state)
    )


def split(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Holds out the last rows. A row that is repeated goes wholly with its first copy."""
    count, firsts = (
        min(int(tuning.EPOCH_HELD_SHARE * len(rows)), tuning.EPOCH_MOST_HELD),
        np.zeros(rows.max() + 1, np.int32),
    )
    firsts[rows[::-1]] = np.arange(len(rows), dtype=np.int32)[::-1]
    is_held = (places := firsts[rows]) >= max(np.partition(places, -count)[-count], 1)
    return rows[~is_held], rows[is_held]


def train(
    agent: Agent,
    before: State,
    seen: State,
    fetch: Fetch,
    rows: np.ndarray,
    ticks: np.ndarray,
    held: np.ndarray,
    progress: Progress,
) -> State:
    """Trains each network of a state that has `seen` these rows, each at a tick of its clock, and not the `held`."""
    priors = (own.learner.trainer.tree for _, own in _networks(agent, before))

    def trained(network: Adaptive, state: State) -> State:
        count, rng = _remembered(network, len(rows)), np.random.default_rng(0)
        most = piece_size(fetch(rows[:1])[0], min(count, len(held)), tuning.EPOCH_STAGE_ROWS)
        batch = min(tuning.EPOCH_BATCH, most)
        size = most // batch * batch

        def blocks(rows: np.ndarray, ticks: np.ndarray, order: np.ndarray) -> Iterator[Block]:
            for start in range(0, len(order) - size + 1, size):
                part = order[start : start + size]
                played = _played(agent, seen, *next(chunks(*fetch(rows[part]), size=size))[:-1])
                yield _prepared(network, state, batch, *played, ticks[part])

        def epoch() -> Iterator[Block]:
            return blocks(rows, ticks, rng.permutation(np.arange(len(rows) - count, len(rows), dtype=np.int32)))

        stream = (block for _ in itertools.count() for block in epoch())
        rounds = count * float(state.learner.replay.mean_weight)
        stage = max(min(count, tuning.EPOCH_STAGE_ROWS) // size, 1)
        prior = next(priors).replace(steps=state.learner.trainer.tree.steps)
        judges = list(blocks(held, np.zeros(len(held), np.int32), np.arange(len(held))))
        theta = _descended(
            network,
            state,
            prior,
            rounds,
            stage * size / count,
            lambda: itertools.islice(stream, stage),
            judges,
            progress,
        )
        return _anchored(network, state, prior, rounds, theta, _fisher(network, state, theta, next(stream)))

    return agent.assemble().map_networks(seen, trained)


def _networks(agent: Agent, state: State) -> list[tuple[Adaptive, State]]:
    found: list[tuple[Adaptive, State]] = []
    agent.assemble().map_networks(state, lambda *pair: found.append(pair) or pair[1])  # type: ignore[func-returns-value]
    return found


def _remembered(network: Adaptive, num_rows: int) -> int:
    return min(round(float(discount.total(network.discount, jnp.float32(num_rows)))), num_rows)


def _descended(
    network: Adaptive,
    state: State,
    prior: Descent,
    count: float,
    share_of_epoch: float,
    stage: Callable[[], Iterator[Block]],
    judges: list[Block],
    progress: Progress,
) -> Any:
    """Returns the θ that did best on the `judges`."""

    def judged(theta: Any) -> float:
        return sum(float(_summed_loss(network, state, theta, block)) for block in judges)

    best = theta = network.model(state).theta(state.params)
    trainer = prior.replace(trainer=state.learner.trainer.tree.trainer, offset=optax.tree.zeros_like(theta))
    least, waited, decays = judged(theta), 0, 0
    for index in range(tuning.EPOCH_MOST_STAGES):
        for block in stage():
            theta, trainer = _steps(network, state, trainer, theta, block, count, tuning.EPOCH_DECAY**decays)
        loss = judged(theta)
        best, least, waited = (theta, loss, 0) if loss < least else (best, least, waited + 1)
        if waited == tuning.EPOCH_PATIENCE or tuning.EPOCH_MOST_STAGES - index <= 5 * (tuning.EPOCH_DECAYS - decays):
            progress(f"Trained for {(index + 1) * share_of_epoch:.1f} epochs")
            if (decays := decays + 1) > tuning.EPOCH_DECAYS:
                break
            waited = 0
    return best


@compiled
def _played(agent: Agent, state: State, contexts: Any, actions: Array, rewards: Array, weights: Any = 1.0) -> Block:
    """Returns the played arms' rows and their weights. A sound row of the weight 0 stands in for each bad one."""
    contexts = (player := agent.player(state)).contexts(state, contexts, batched=True, learns=True)
    rows, are_sound, *_ = player.feedback(contexts, *as_feedback(actions, rewards, actions.shape, state.gamma.dtype))
    places = jnp.where(are_sound, jnp.arange(len(actions)), jnp.argmax(are_sound))
    return jax.tree.map(lambda x: x[places], rows), are_sound * jnp.asarray(weights, state.gamma.dtype)


@functools.partial(compiled, static_argnums=2)
def _prepared(network: Adaptive, state: State, batch: int, rows: Rows, weights: Array, ticks: Any) -> Block:
    folds = None if state.learner.replay.rows.folds is None else fold_of(ticks)
    levels = jax.tree.map(lambda level: jnp.full_like(rows.rewards, level), state.learner.level)
    rows = network.standardised(state, rows._replace(folds=folds, levels=levels))
    return jax.tree.map(
        lambda x: x.reshape(-1, batch, *x.shape[1:]), (rows, weights / state.learner.replay.mean_weight)
    )


def _loss(network: Adaptive, state: State, theta: Any, batch: Block) -> Array:
    return jnp.mean(batch[1] * network.losses(state, network.model(state), theta, batch[0]))


@compiled
def _summed_loss(network: Adaptive, state: State, theta: Any, block: Block) -> Array:
    return jnp.sum(jax.lax.map(functools.partial(_loss, network, state, theta), block))


@compiled
def _steps(
    network: Adaptive, state: State, trainer: Descent, theta: Any, block: Block, count: float, share: float
) -> tuple[Any, Descent]:
    usual, steps, loss = network.recipe.trainer, len(block[1]), functools.partial(_loss, network, state)
    assert isinstance(usual, Optimizer)
    penalties = trainer.penalties(network.recipe.penalty(network, state), 1, count)
    slowed = Optimizer(usual.build, share * usual.rate_at(trainer.steps))
    data = Data(functools.partial(take, block), jnp.asarray(count), trainer.steps)
    *new, diverged = trainer.run(slowed, theta, theta, loss, penalties, data, steps, 2.0 * steps)
    return tree_where(diverged | ~all_finite(new), (theta, trainer), (new[0], new[1].replace(steps=trainer.steps)))


@compiled
def _fisher(network: Adaptive, state: State, theta: Any, block: Block) -> Any:
    """Returns the mean over the rows of the curvature times g². With random signs, one gradient serves a batch."""

    def signed(theta: Any, index: Array) -> Array:
        rows, weights = take(block, index)
        means = network.means(state, network.model(state), theta, rows)
        signs = jnp.sign(uniform_hash(index * len(means) + jnp.arange(len(means))) - 0.5)
        weights = signs * jax.lax.stop_gradient(weights * network.loss.curvature(means)) ** 0.5
        return jnp.vdot(weights, means) / state.learner.scales.rewards.unit

    def add(index: Array, total: Any) -> Any:
        return jax.tree.map(lambda total, g: total + g**2 / block[1].size, total, jax.grad(signed)(theta, index))

    return jax.lax.fori_loop(0, len(block[1]), add, optax.tree.zeros_like(theta))


def _anchored(network: Adaptive, state: State, prior: Descent, count: float, theta: Any, fisher: Any) -> State:
    own, evidence = state.learner, prior.evidence + count
    trainer = own.trainer.tree.replace(
        offset=optax.tree.zeros_like(theta),
        anchor=theta,
        fisher=optax.incremental_update(fisher, prior.fisher, count / evidence),
        evidence=evidence,
    )
    own = own.replace(trainer=own.trainer.holding(trainer), correction=optax.tree.zeros_like(own.correction))
    return state.replace(params=network.model(state).with_theta(state.params, theta), learner=own)
