"""Blends and their ridge regression, against float64 NumPy and on the tasks that they are for."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import neuralucb_jax as nj
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.simulation.sweep import stack_agents
from neuralucb_jax.training.calibration import Calibration
from neuralucb_jax.training.regression import Regression
from tests.helpers import ARMS, FEATURES, KEY, assert_close, feedback

MEMBERS = nj.LinUCB(ARMS), nj.LinUCB(ARMS, regularization=100, exploration=3)
AUTO = nj.Auto(ARMS)


def test_a_blend_mixes_its_members_by_their_errors_on_rows_not_yet_learned():
    blend, (contexts, actions, noise) = nj.Blend(MEMBERS, exploration=2), feedback(MEMBERS[0], 60)
    rewards, errors = np.float32(0.5 * contexts[:, 0] + 2 * noise - 1), []
    states = [member.init(KEY, contexts[0]) for member in MEMBERS]
    for context, action, reward in zip(contexts, actions, rewards, strict=True):
        errors.append(
            [(m.select(KEY, s, context).mean[action] - reward) ** 2 for m, s in zip(MEMBERS, states, strict=True)]
        )
        states = [m.update(s, context, action, reward) for m, s in zip(MEMBERS, states, strict=True)]
    memory = (np.arange(2, 62) / 61) ** 2
    losses = memory @ np.float64(errors)
    weights = softmax(-losses / (8 * losses.min() / memory.sum()))
    own = [member.select(KEY, state, contexts[0]) for member, state in zip(MEMBERS, states, strict=True)]

    state = blend.init(KEY, contexts[0])
    for row in zip(contexts, actions, rewards, strict=True):
        state = blend.update(state, *row)
    decision = blend.select(KEY, state, contexts[0])
    assert 0.6 < weights[0] < 0.95
    assert_close(state.params, tuple(member.params for member in states))
    assert_close(decision.mean, weights @ np.float64([one.mean for one in own]))
    assert_close(decision.bonus, 2 * weights @ np.float64([one.bonus for one in own]))


def learned(effect, seed=0):
    """Returns the state after 4,000 linear rows in awkward units, and those rows in both units."""
    rng, (x, actions, _) = np.random.default_rng(seed), feedback(AUTO, 4000, seed)
    slopes = effect * rng.choice([-1, 1], (ARMS, FEATURES))
    rewards = np.sum(slopes[actions] * x, axis=1) + actions + rng.normal(size=4000)
    raw = np.float32(x * [1e-3, 1, 1e3, 1e5] + [0, -7, 5e3, 0]), actions, np.float32(100 * rewards + 300)
    state = AUTO.init(KEY, x[0])
    for rows in np.arange(4000).reshape(-1, 50):
        state = AUTO.update_batch(state, *(column[rows] for column in raw))
    return state, raw, np.c_[np.ones(4000), x].astype(float)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_auto_finds_the_linear_posterior_under_the_true_prior_whatever_the_units(seed):
    state, (contexts, actions, rewards), u = learned(effect=0.1, seed=seed)
    decision, tuned = AUTO.select(KEY, state, contexts[0]), Calibration()
    search = tuned.search * (100**2 / rewards.var()) ** 2 / (1 + (4000 / tuned.search_rows) ** 2)
    for arm in range(ARMS):
        own = actions == arm
        inverse = np.linalg.inv(u[own].T @ u[own] + np.diag([0] + [1 / 0.1**2] * FEATURES))
        deviation = 100 * np.sqrt(u[0] @ inverse @ u[0])
        assert decision.mean[arm] == pytest.approx(u[0] @ inverse @ u[own].T @ rewards[own], abs=0.5 * deviation)
        # The estimates of the noise, of its square in the search and of λ are good to about 2% together.
        assert decision.bonus[arm] == pytest.approx(Regression().exploration * (1 + search) * deviation, rel=4 * 0.02)


def test_the_regressions_lambda_follows_the_size_of_the_true_slopes():
    useless, weak, strong = (
        np.median([AUTO.diagnose(learned(e, seed)[0])["penalty"][0] for seed in range(3)]) for e in (0, 0.1, 1)
    )
    assert useless > 1000 and 70 < weak < 140 and 0.8 < strong < 1.25


@pytest.mark.parametrize("seed", range(3))
def test_the_regression_shrinks_a_useless_feature_more_than_a_useful_one(seed):
    ridge = learned(np.array([1, 0, 1, 0]), seed)[0].learner.ridge[1:]
    assert ridge[1::2].min() > 2 * ridge[::2].max()


def test_a_wild_reward_hardly_moves_the_means_or_the_bonuses():
    state, (contexts, actions, rewards), _ = learned(effect=0.1)
    clean, wild = (
        AUTO.select(
            KEY, AUTO.update_batch(state, contexts[:50], actions[:50], np.float32([first, *rewards[1:50]])), contexts[1]
        )
        for first in (rewards[0], 1e9)
    )
    np.testing.assert_allclose(wild.mean, clean.mean, atol=0.1 * rewards.std())
    np.testing.assert_allclose(wild.bonus, clean.bonus, rtol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("discount", [1.0, 0.99])
def test_auto_learns_a_line_from_one_large_batch(discount):
    agent, (x, actions, noise) = AUTO.replace(discount=discount), feedback(AUTO, 2000)
    state = agent.update_batch(agent.init(KEY, x[0]), x, actions, 10 + actions * x[:, 0] + 0.1 * noise)
    assert_close(agent.select(KEY, state, np.ones(FEATURES, "f")).mean - 10.05, np.arange(ARMS), 0.05)


@pytest.mark.parametrize("shape", [(10, 784), (200, 768)])
def test_on_a_wide_context_auto_needs_at_most_twice_the_memory_of_its_network(shape):
    sizes = [
        num_bytes(jax.eval_shape(kind(shape[0]).init, KEY, np.ones(shape[1], "f"))) for kind in (nj.Auto, nj.NeuralUCB)
    ]
    assert sizes[0] < 2 * sizes[1]


@pytest.mark.slow
def test_a_warm_start_does_not_hold_a_networks_untrained_start_against_it():
    x, actions, _ = feedback(AUTO, 3000)
    blend = nj.Blend((nj.LinUCB(ARMS), nj.NeuralUCB(ARMS, network=nj.networks.MLP((16,)))))
    x[:, -1] = 1
    state = nj.offline.warm_start(blend, blend.init(KEY, x[0]), x, actions, 10 + (actions - 1) * np.abs(x[:, 0]))
    assert blend.diagnose(state)["weights"][1] > 0.99


def test_a_members_setting_can_be_swept():
    agents, grid = stack_agents(nj.Blend(MEMBERS), {"members.1.exploration": [0.5, 2]})
    assert grid == (2,) and [member.exploration.tolist() for member in agents.members] == [[1, 1], [0.5, 2]]
    assert nj.Blend(MEMBERS).replace(members=[nj.LinUCB(5)]).num_arms == 5


@pytest.mark.slow
def test_auto_has_less_regret_than_its_network_where_a_linear_model_is_right():
    def regret(agent):
        env = nj.envs.SharedLinear(num_arms=ARMS, num_features=FEATURES)
        return sum(nj.rollout(jax.random.key(seed), agent, env, 1000)[1].regret.sum() for seed in range(4))

    assert regret(nj.Auto(ARMS)) < 0.75 * regret(nj.NeuralUCB(ARMS))
