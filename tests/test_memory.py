"""The replay buffer, and the scales that are read from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.training.losses import SQUARED
from neuralucb_jax.training.replay import Memory, Replay, Rows
from neuralucb_jax.training.scaling import Scaling
from tests.helpers import AGENTS, KEY, feedback


@jax.jit
def added(replay, contexts, rewards):
    return replay.add(Rows(contexts, jnp.zeros(len(rewards), int), rewards), jnp.ones(len(rewards), bool), 1.0, 1.0)


def empty(recent, columns=1):
    return Replay.create(recent, Structure.of(np.zeros((1, columns)), np.float32), has_sample=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_sample_favours_rare_rewards_and_its_weights_restore_the_whole_history(seed):
    times, replay = np.arange(60_000, dtype="f"), empty(4000)
    clicks = np.float32(np.random.default_rng(seed).random(60_000) < 0.02)
    make_room = jax.jit(
        lambda replay: Memory(kept=1.0, least_priority=0.05).make_room(replay, lambda rows: rows.rewards, 1.0)
    )
    for rows in np.arange(60_000).reshape(-1, 600):
        replay = make_room(added(replay, times[rows, None], clicks[rows]))
    (when, _, rewards, *_), weights = replay.take(np.arange(7000)), replay.importance(np.arange(7000))
    assert when[:4000, 0].tolist() == times[:-4001:-1].tolist() and (weights[:4000] == 1).all()
    assert (clicks[np.int32(when[:, 0])] == rewards).all() and rewards[4000:].mean() > 0.15
    assert weights.sum() == pytest.approx(60_000, rel=0.04)
    assert weights @ rewards == pytest.approx(clicks.sum(), rel=0.06)
    assert weights @ (when[:, 0] < 20_000) == pytest.approx(20_000, rel=0.12)


@pytest.mark.parametrize("shape", [(5, 1), (5, 784)])
def test_the_default_state_is_under_twice_a_buffer_of_weighted_rows_and_z(shape):
    state = jax.eval_shape(nj.NeuralUCB().init, KEY, np.zeros(shape, "f"))
    assert num_bytes(state) < 2 * 4 * 10_000 * (shape[1] + 4) + num_bytes(state.covariance)


def test_the_state_of_linucb_holds_no_row():
    agent, (contexts, actions, rewards) = AGENTS["lin"], feedback(AGENTS["lin"], 50)
    state = agent.update_batch(agent.init(KEY, contexts[0]), contexts, actions, rewards)
    assert not any(np.isin(leaf, [*contexts.ravel(), *rewards]).any() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("rate", [1.0, 0.999])
@pytest.mark.parametrize("seed", range(3))
def test_the_scales_leave_out_one_percent_of_outliers_and_keep_rare_and_long_tailed_values(seed, rate):
    rng, n = np.random.default_rng(seed), 1900
    columns = [
        1e4 + rng.normal(size=n),
        rng.lognormal(size=n),
        rng.random(n) < 0.05,
        np.full(n, 7),
        rng.random(n) < 0.005,
    ]
    clean, is_wild = np.float32(np.stack(columns, axis=1)), (rng.random((n, 5)) < 0.01) & (np.arange(5) != 3)
    table = np.where(is_wild, rng.choice([-1e6, 1e6], (n, 5)), clean).astype("f")
    scales = jax.jit(lambda replay, rate: Scaling(excursion=0.0, wide=1e9).fit(replay, rate, SQUARED))(
        added(empty(2000, 4), table[:, :4], table[:, 4]), rate
    )
    weights = ~is_wild * rate ** np.arange(n)[::-1, None]
    mean = np.average(clean, 0, weights)
    spread = np.sqrt(np.average((clean - mean) ** 2, 0, weights))
    np.testing.assert_allclose([*scales.columns[0], scales.rewards.center], mean, rtol=1e-4)
    np.testing.assert_allclose([*1 / scales.columns[1, :3], scales.rewards.spread], spread[[0, 1, 2, 4]], rtol=1e-3)
    assert scales.columns[1, 3] == pytest.approx(Scaling().novelty / 7) and 1 <= scales.rewards.clipped(1e6) < 10
