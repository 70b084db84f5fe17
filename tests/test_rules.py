import jax
import numpy as np
import pytest
from scipy.stats import norm

import neuralucb_jax as nj
from neuralucb_jax.rules import UCB, EpsilonGreedy, Rule, Thompson
from tests.helpers import ARMS, FEATURES, KEY, trained

KEYS, X = jax.random.split(KEY, 20_000), np.ones(FEATURES, "f")


class Boltzmann(Rule):
    temperature: float = 0.5

    def __call__(self, key, mean, width, num_observations):
        return mean / self.temperature + jax.random.gumbel(key, mean.shape)


@pytest.mark.parametrize("rule", [UCB(), UCB(0.3), EpsilonGreedy(0.2), Thompson(), Boltzmann()])
@pytest.mark.parametrize("mask", [[True, True, True], [True, False, True]])
def test_probabilities_and_propensities_are_the_frequencies(rule, mask):
    agent, state, mask = nj.LinUCB(ARMS, rule=rule), trained(nj.LinUCB(ARMS)), np.array(mask)
    policy = np.asarray(agent.probabilities(state, X, mask))
    actions = jax.jit(jax.vmap(lambda key: agent.select(key, state, X, mask).action))(KEYS)
    np.testing.assert_allclose(np.bincount(actions, minlength=ARMS) / len(KEYS), policy, atol=0.025)
    decision = agent.select(KEY, state, X, mask)
    assert decision.propensity == pytest.approx(
        policy[decision.action], abs=0.03 if isinstance(rule, Boltzmann) else 1e-6
    )


def test_ties_are_broken_evenly():
    agent = nj.LinUCB(ARMS)
    decisions = jax.vmap(agent.select, (0, None, None))(KEYS, agent.init(KEY, X), X)
    np.testing.assert_allclose(np.bincount(decisions.action) / len(KEYS), 1 / ARMS, atol=0.015)
    np.testing.assert_allclose(decisions.propensity, 1 / ARMS)


def test_thompson_draws_have_the_posteriors_mean_and_a_variance_that_shrinks():
    agent, spreads = nj.LinTS(ARMS, exploration=1), []
    for rounds in (1, 60):  # after one, some arms have one observation and some none
        decision = agent.select(KEY, trained(agent, rounds), X)
        draws = jax.vmap(agent.rule, (0, None, None, None))(KEYS, decision.mean, decision.bonus, rounds)
        np.testing.assert_allclose(draws.mean(axis=0), decision.mean, atol=0.05)
        np.testing.assert_allclose(draws.std(axis=0), decision.bonus, rtol=0.03)
        spreads.append(draws.std(axis=0))
    assert (spreads[1] < spreads[0] / 2).all()


@pytest.mark.parametrize("lengths", [(1, 1), (1e-3, 1), (30, 0.2)])
def test_thompsons_policy_over_two_arms_is_the_normal_distribution_function(lengths):
    agent, x = nj.LinTS(exploration=1), np.diag(lengths).astype("f")
    state = agent.update(agent.init(KEY, x), np.ones((2, 2), "f"), 0, 3.0)
    _, mean, width, _ = agent.select(KEY, state, x)
    assert agent.probabilities(state, x)[0] == pytest.approx(norm.cdf((mean[0] - mean[1]) / np.hypot(*width)), abs=2e-3)


def test_a_rule_may_be_a_function_and_sees_the_count_of_observations():
    agent = nj.NeuralUCB(
        ARMS, network=nj.networks.MLP(()), rule=lambda key, mean, width, n: 1.0 * (np.arange(ARMS) == n % ARMS)
    )
    env = nj.envs.Classification(np.eye(ARMS), np.arange(ARMS))
    assert nj.rollout(KEY, agent, env, 14)[1].actions.tolist() == [t % ARMS for t in range(14)]
