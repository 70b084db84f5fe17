"""The default network follows its errors on new rewards, and recovers from what it could not foresee."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, assert_close, feedback

AGENT = nj.NeuralUCB(ARMS, network=nj.networks.MLP((24,)), buffer_size=2000)
ROUNDS = 6000


def test_a_row_enters_z_with_the_logistic_losss_curvature():
    agent = AGENTS["neural"].replace(loss="logistic", covariance="full")
    contexts, actions, noise = feedback(agent, 120)
    state, z = agent.init(KEY, contexts[0]), np.eye(5 * 8 + ARMS * 9)
    for context, action, reward in zip(contexts, actions, np.float32(noise < 0.15), strict=True):
        g, decision = np.float64(agent.gradients(state, context)), agent.select(KEY, state, context)
        p = np.float64(decision.mean)
        widths = np.sqrt(np.sum(g @ np.linalg.inv(z) * g, axis=1) / (p * (1 - p)))
        upper = 1 / (1 + (1 / p - 1) * np.exp(-agent.exploration * state.gamma * widths))
        assert_close(decision.bonus, upper - p, 2e-4)
        z += np.outer(g[action], g[action])
        state = agent.update(state, context, action, reward)


def task(seed, fault):
    """A curved classification, whose last column is constant. Its regret is the share of mistakes."""
    rng, is_late = np.random.default_rng(seed), np.arange(ROUNDS)[:, None] >= 2000
    x, is_wild = rng.normal(size=(ROUNDS, FEATURES)) * [1, 1, 1, 0], rng.random((ROUNDS, 1)) < 0.01
    labels = np.argmax(np.abs(x[:, :1]) * [1, 0, 0] + x[:, 1:2] * [0, 1, -1], axis=1)
    if fault in ("waking column", "awake column"):
        x[:, 3:] = (is_late | (fault == "awake column")) * rng.integers(2, size=(ROUNDS, 1))
    right = np.eye(ARMS)[(labels + np.int32(x[:, 3])) % ARMS]
    paid = {
        "wild rewards": np.where(is_wild, 1e6, right),
        "smaller rewards": np.where(is_late, right / 100, right),
    }
    x = np.where(is_wild, 999_999, x) if fault == "wild features" else x
    return nj.envs.Table(*map(np.float32, (x, right, paid.get(fault, right))), shuffle=False)


@functools.cache
def played(fault, seed, discount=1.0):
    state, trace = nj.rollout(jax.random.key(seed), AGENT.replace(discount=discount), task(seed, fault), ROUNDS)
    return state, trace.regret[-1500:].mean()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wild rewards", "wild features", "waking column"])
def test_it_recovers_to_within_3_points_of_a_clean_run(fault):
    clean = "awake column" if fault == "waking column" else None
    assert all(played(fault, seed)[1] < played(clean, seed)[1] + 0.03 for seed in range(3))


@pytest.mark.slow
def test_under_a_discount_a_change_of_units_fades():
    assert all(played("smaller rewards", seed, 0.998)[1] < played(None, seed, 0.998)[1] + 0.03 for seed in range(3))


@pytest.mark.slow
def test_an_outage_after_a_long_log_erases_nothing():
    rng, agent = np.random.default_rng(0), nj.Auto(ARMS, loss="logistic")
    x, actions = rng.normal(size=(40_600, FEATURES)), rng.integers(ARMS, size=40_600)
    rates = 0.3 / (1 + np.exp(-2 * x[:, :ARMS]))
    rewards = (rng.random(len(x)) < rates[np.arange(len(x)), actions]) * (np.arange(len(x)) < 40_000)
    before = nj.offline.warm_start(agent, agent.init(KEY, x[0]), x[:40_000], actions[:40_000], rewards[:40_000])
    after = before
    for rows in np.arange(40_000, 40_600).reshape(-1, 100):
        after = agent.update_batch(after, x[rows], actions[rows], rewards[rows])

    def value(state):
        return rates[np.arange(5000), jax.vmap(agent.select, (None, None, 0))(KEY, state, x[:5000]).action].mean()

    assert value(before) > 0.98 * rates.max(axis=1).mean() and value(after) > 0.99 * value(before)


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_not_fitted_and_clicks_at_a_rate_of_under_one_percent_are_learned_from(seed):
    rng, x = np.random.default_rng(seed), np.random.default_rng(seed).normal(size=(ROUNDS, FEATURES))
    rates = np.tile([0.001, 0.001, 0.012], (ROUNDS, 1))
    env = nj.envs.Table(*map(np.float32, (x, rates, rng.random(rates.shape) < rates)), shuffle=False)
    state, trace = nj.rollout(jax.random.key(seed), AGENT, env, ROUNDS)
    assert np.mean(trace.actions[-2000:] == 2) > 0.7
    noisy, clean = (own.learner.errors.noise_share for own in (state, played(None, seed)[0]))
    assert noisy > 0.9 and clean < 0.25


@pytest.mark.slow
@pytest.mark.optimized
def test_a_network_that_starts_slowly_is_not_held_flat():
    class Pooling(nn.Module):
        @nn.compact
        def __call__(self, image):
            return nn.Dense(2)(nn.relu(nn.Conv(8, (3, 3))(image)).mean(axis=(0, 1)))

    rng = np.random.default_rng(0)
    labels, bars = rng.integers(2, size=2000), np.eye(8)[rng.integers(8, size=2000)][:, :, None]
    images = bars + rng.normal(0, 0.4, (2000, 8, 8))
    env = nj.envs.Classification(np.where(labels[:, None, None], images.mT, images)[..., None], labels)
    traces = [nj.rollout(key, nj.NeuralUCB(2, network=Pooling()), env, 2000)[1] for key in jax.random.split(KEY, 8)]
    wrong = [trace.regret[-400:].mean() for trace in traces]
    assert max(wrong) < 0.03


@pytest.mark.slow
@pytest.mark.optimized
def test_a_safe_arm_does_not_end_the_search_for_arms_that_pay_in_some_contexts():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(3000, 2))
    rates = np.stack([0.6 * (x[:, 0] < 0.25), 0.6 * (np.abs(x[:, 1] - 0.5) < 0.13), np.full(len(x), 0.25)], axis=1)
    env = nj.envs.Table(x, rates, 1.0 * (rng.random(rates.shape) < rates))
    late = nj.simulate(KEY, nj.Auto(3, loss="logistic"), env, len(x), 96).regret[:, 2000:].sum(axis=1)
    assert np.sum(late > 50) <= 6  # to miss an arm costs about 70
