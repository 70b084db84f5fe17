"""The default network follows its errors on new rewards, and recovers from what it could not foresee."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax.agents.state import mean_state
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, assert_close, feedback, trained

AGENT = nj.NeuralUCB(ARMS, network=nj.networks.MLP((24,)), buffer_size=2000)
ROUNDS = 6000


@pytest.mark.parametrize("has_ceiling", [False, True])
def test_the_default_gamma_is_the_one_in_the_manual(has_ceiling):
    agent = AGENTS["neural"].replace(learning_rate=0.05)  # it refits at every training, on the newest 16 rows
    contexts, actions, noise = feedback(agent, 300)
    rewards = np.float32((actions == 0) | (actions == 1) & (noise < 0.5) if has_ceiling else 3 * actions + noise)
    state, errors, peak, variance = agent.init(KEY, contexts[0]), [], 0, None
    for n, (context, action, reward) in enumerate(zip(contexts, actions, rewards, strict=True), start=1):
        errors.append(reward - float(agent.select(KEY, state, context).mean[action]))
        state = agent.update(state, context, action, reward)
        if n % 4:
            continue
        recent, arms = np.float64(rewards[:n][-16:]), actions[:n][-16:]
        share = 1 - ((n + 2) / (n + 6)) ** 3  # the first 4 rows are not judged, and 10 are imagined
        variance = recent.var() if n == 4 else variance + share * (np.mean(np.square(errors[-4:])) - variance)
        x, peak = (recent - recent.min()) / np.ptp(recent), max(peak, recent.std())
        q = max(own.var() / max(own.mean() * (1 - own.mean()), 1e-4) for own in (x[arms == a] for a in set(arms)))
        early = 1 / (1 + n / 100)
        deviations = 1.35 * np.sqrt(1 + np.log1p(n / 10_000)) * (1 + 0.7 * early)
        unexplained = float(mean_state(state).normalizer.errors.noise)
        deviations *= 1 + 7 * (3 / ARMS) ** 2 * unexplained**2 * (1 - early) / (1 + n / 500)
        expected = deviations * np.sqrt(variance) + 60 * early * (1 - q) ** 10 * peak
        assert n < 100 or state.gamma == pytest.approx(expected, rel=2e-3)


def test_a_row_enters_z_with_the_logistic_losss_curvature():
    agent = AGENTS["neural"].replace(loss="logistic")
    contexts, actions, noise = feedback(agent, 120)
    state, z = agent.init(KEY, contexts[0]), np.eye(ARMS * 9)
    for context, action, reward in zip(contexts, actions, np.float32(noise < 0.15), strict=True):
        g, decision = np.float64(agent.gradients(state, context)), agent.select(KEY, state, context)
        p, widths = np.float64(decision.mean), np.sqrt(np.sum(g @ np.linalg.inv(z) * g, axis=1))
        upper = 1 / (1 + (1 / p - 1) * np.exp(-agent.exploration * state.gamma * widths))
        assert_close(decision.bonus, upper - p, 2e-4)
        z += p[action] * (1 - p[action]) * np.outer(g[action], g[action])
        state = agent.update(state, context, action, reward)


def test_new_scales_for_the_rewards_leave_the_predictions_where_they_were():
    agent, x = AGENTS["neural"].replace(learning_rate=3e-6), np.ones(FEATURES, "f")
    state, scales, means = agent.init(KEY, x), [], []
    for t, reward in enumerate(np.float32([-9, 9, 0, 0, 40, 30, 20, 50])):
        state = agent.update(state, x * (-1) ** t, np.int32(0), reward)
        scales.append(mean_state(state).normalizer.scaler.scale[-1])
        means.append(agent.select(KEY, state, x).mean)
    assert scales[7] > 2 * scales[3] and np.ptp(means[3]) > 0.5
    assert_close(means[7], means[3])


@pytest.mark.parametrize("name", ["neural", "auto"])
def test_a_value_that_standardising_hides_gets_a_wider_bonus(name):
    agent = AGENTS[name]
    contexts, actions, rewards = feedback(agent, 200)
    contexts[..., 0], contexts[..., 1] = 5, np.clip(contexts[..., 1], -1, 1)
    state = trained(agent, 0)
    for row in zip(contexts, actions, rewards, strict=True):
        state = agent.update(state, *row)
    usual = agent.select(KEY, state, contexts[0]).bonus
    for change in np.float32([[0.1, 0, 0, 0], [0, 1e3, 0, 0]]):
        assert (agent.select(KEY, state, contexts[0] + change).bonus > 2 * usual).all()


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
        "outage": right * (np.abs(np.arange(ROUNDS)[:, None] - 1000) > 400),
    }
    x = np.where(is_wild, 999_999, x) if fault == "wild features" else x
    return nj.envs.Table(*map(np.float32, (x, right, paid.get(fault, right))), shuffle=False)


@functools.cache
def played(fault, seed):
    state, trace = nj.rollout(jax.random.key(seed), AGENT, task(seed, fault), ROUNDS)
    return state, trace.regret[-1500:].mean()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wild rewards", "wild features", "smaller rewards"])
def test_it_recovers_to_within_3_points_of_a_clean_run(fault):
    assert all(played(fault, seed)[1] < played(None, seed)[1] + 0.03 for seed in range(3))


@pytest.mark.slow
def test_a_column_that_was_constant_is_learned_as_well_as_one_that_always_varied():
    """On this harder task the seeds differ by 10 points even in clean runs, so their means are compared."""
    late, clean = ([played(fault, seed)[1] for seed in range(8)] for fault in ("waking column", "awake column"))
    assert np.mean(late) < np.mean(clean) + 0.03 and max(late) < 0.25


def test_only_a_change_of_units_makes_it_forget():
    """Rows are merged, and so stand for several, once there are 3,500 in the buffer."""
    weights = {
        fault: mean_state(played(fault, 0)[0]).replay.weights.sum() for fault in (None, "outage", "smaller rewards")
    }
    assert weights["smaller rewards"] < 4100 and min(weights[None], weights["outage"]) > 5000


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_not_fitted_and_clicks_at_a_rate_of_under_one_percent_are_learned_from(seed):
    rng, x = np.random.default_rng(seed), np.random.default_rng(seed).normal(size=(ROUNDS, FEATURES))
    rates = np.tile([0.001, 0.001, 0.012], (ROUNDS, 1))
    env = nj.envs.Table(*map(np.float32, (x, rates, rng.random(rates.shape) < rates)), shuffle=False)
    state, trace = nj.rollout(jax.random.key(seed), AGENT, env, ROUNDS)
    assert np.mean(trace.actions[-2000:] == 2) > 0.7
    noisy, clean = (mean_state(own).normalizer.errors for own in (state, played(None, seed)[0]))
    assert noisy.noise > 0.9 and noisy.caution > 0.5 and clean.noise < 0.25


@pytest.mark.slow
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
    assert np.mean(wrong) < 0.03 and max(wrong) < 0.15  # a decay that ignores the slowdown gives 0.06 and 0.21


def test_the_jackpot_of_a_wheel_without_noise_is_found():
    trace = nj.simulate(KEY, nj.NeuralUCB(5), nj.envs.Wheel(noise=0), 3000, 4)
    assert trace.regret[:, 2000:].mean(axis=1).max() < 0.2 * 0.19 * 39


@pytest.mark.slow
def test_a_safe_arm_does_not_end_the_search_for_arms_that_pay_in_some_contexts():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(3000, 2))
    rates = np.stack([0.6 * (x[:, 0] < 0.25), 0.6 * (np.abs(x[:, 1] - 0.5) < 0.13), np.full(len(x), 0.25)], axis=1)
    env = nj.envs.Table(x, rates, 1.0 * (rng.random(rates.shape) < rates))
    late = nj.simulate(KEY, nj.Auto(3, loss="logistic"), env, len(x), 96).regret[:, 2000:].sum(axis=1)
    assert np.sum(late > 50) <= 14  # to miss an arm costs about 70. Without the search, a quarter of the seeds do
