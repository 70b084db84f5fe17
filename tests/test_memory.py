"""The replay buffer, and the statistics that are read from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax._core.discount import Discount, NoDiscount
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.base import Rows
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.statistics import describe
from tests.helpers import KEY, assert_close


@jax.jit
def added(replay, contexts, rewards, valid):
    rows = Rows(contexts, jnp.zeros(len(rewards), int), rewards)
    return replay.add_sampling(rows, valid, lambda rewards: rewards + 0.05, 1.0)


def empty(recent, sampled, columns=1):
    return Replay.create(recent, Structure.of(np.zeros((1, columns)), np.float32), sampled)


@pytest.mark.parametrize("seed", range(3))
def test_the_sample_favours_rare_rewards_and_its_weights_restore_the_whole_history(seed):
    times = np.arange(60_000, dtype="f")
    clicks = np.float32(np.random.default_rng(seed).random(60_000) < 0.02)
    replay = added(empty(4000, 3000), times[:, None], clicks, times >= 0)
    (when, _, rewards, _), weights = replay.take(np.arange(7000)), replay.importance(np.arange(7000))
    assert when[:4000, 0].tolist() == times[:-4001:-1].tolist() and (weights[:4000] == 1).all()
    assert (clicks[np.int32(when[:, 0])] == rewards).all() and rewards[4000:].mean() > 0.15
    assert weights.sum() == pytest.approx(60_000, rel=0.04)
    assert weights @ rewards == pytest.approx(clicks.sum(), rel=0.06)
    assert weights @ (when[:, 0] < 20_000) == pytest.approx(20_000, rel=0.12)


def test_a_batch_is_sampled_as_its_rows_would_be_one_by_one():
    x, rewards, draws = np.random.default_rng(0).random((3, 60), np.float32)
    replay = empty(8, 6)
    for row in np.flatnonzero(draws < 0.8)[:, None]:
        replay = added(replay, x[row, None], rewards[row], row >= 0)
    assert_close(added(empty(8, 6), x[:, None], rewards, draws < 0.8), replay, 1e-5)


@pytest.mark.parametrize("shape", [(5, 1), (5, 784)])
def test_the_default_state_is_under_twice_a_plain_buffer_and_z(shape):
    state = jax.eval_shape(nj.NeuralUCB().init, KEY, np.zeros(shape, "f"))
    assert num_bytes(state) < 2 * (4 * 10_000 * (shape[1] + 2) + num_bytes(state.covariance))


@pytest.mark.parametrize("rate", [1.0, 0.998])
@pytest.mark.parametrize("seed", range(3))
def test_statistics_leave_out_one_percent_of_wild_values_and_keep_rare_and_long_tailed_ones(seed, rate):
    rng, n = np.random.default_rng(seed), 1900
    columns = [
        1e4 + rng.normal(size=n),
        rng.lognormal(size=n),
        rng.random(n) < 0.05,
        np.full(n, 7),
        rng.random(n) < 0.003,
    ]
    clean, is_wild = np.float32(np.stack(columns, axis=1)), (rng.random((n, 5)) < 0.01) & (np.arange(5) != 3)
    table = np.where(is_wild, rng.choice([-1e6, 1e6], (n, 5)), clean).astype("f")
    replay = added(empty(2000, 0, 4), table[:, :4], table[:, 4], np.ones(n, bool))
    found = jax.jit(lambda r: describe(r, Discount(jnp.float32(rate)) if rate < 1 else NoDiscount(), jnp.zeros(5)))(
        replay
    )
    weights = ~is_wild * rate ** np.arange(n)[::-1, None]
    mean = np.average(clean, 0, weights)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-4)
    np.testing.assert_allclose(found.variance, np.average((clean - mean) ** 2, 0, weights), rtol=1e-3, atol=1e-9)
    np.testing.assert_array_equal(found.high, np.max(clean, axis=0, where=~is_wild, initial=0))
