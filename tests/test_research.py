"""Rules that give probabilities, ensembles, continuous actions, diagnoses and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuralucb_jax as nj
from neuralucb_jax.learners.monitor import ERROR_ROWS
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, SMALL, assert_close, blobs, feedback, shaped, trained

X = np.float32([0.3, -1.0, 0.5, 0.2])


class HandWritten(nj.rules.ProbabilityRule):
    def probabilities(self, estimates):
        mean = jnp.where(estimates.mask, estimates.mean, -jnp.inf)
        others = jnp.where(
            jnp.arange(len(mean)) == mean.argmax(), 0, 1 / (estimates.mask.sum() + 1e5 * (mean.max() - mean))
        )
        return others.at[mean.argmax()].set(1 - others.sum())


def gap_weighted(means, mask, gamma):
    gaps = np.where(mask, means[mask].max() - means, np.inf)
    others = np.where(gaps > 0, 1 / (mask.sum() + gamma * gaps), 0)
    return others + (gaps == 0) * (1 - others.sum())


def regression(rows=300, scale=1.0, seed=0, **settings):
    agent, rng = nj.LinUCB(ARMS, **settings), np.random.default_rng(seed)
    x, actions = rng.normal(size=(rows, FEATURES)), rng.integers(ARMS, size=rows)
    rewards = scale * (x[np.arange(rows), actions] + 0.5 * rng.normal(size=rows))
    return agent, agent.update_batch(agent.init(KEY, x[0]), x, actions, rewards), (x, actions, rewards)


@given(st.sampled_from([1e-4, 1.0, 1e5]), st.lists(st.booleans(), min_size=ARMS, max_size=ARMS).filter(any))
def test_probabilities_are_their_formulas_under_any_mask_and_in_any_units(scale, mask):
    (agent, state, (*_, rewards)), mask = regression(scale=scale), np.array(mask)
    means, weights = np.float64(agent.select(KEY, state, X).mean), 0.9998 ** np.arange(300)[::-1]
    spread, heat = np.sqrt(np.cov(rewards, aweights=weights, ddof=0)), np.exp(means / (0.3 * scale)) * mask
    for rule, expected in {
        nj.rules.SquareCB(): gap_weighted(means, mask, 2 * np.sqrt(mask.sum() * 300) / spread),
        nj.rules.Softmax(0.3 * scale): heat / heat.sum(),
        HandWritten(): gap_weighted(means, mask, 1e5),
    }.items():
        assert agent.replace(rule=rule).probabilities(state, X, mask) == pytest.approx(expected, rel=1e-3, abs=0)


def test_a_rule_plays_each_arm_as_often_as_its_propensity_says():
    agent, state, _ = regression(rule=nj.rules.SquareCB(0.1))
    decisions = jax.vmap(agent.select, (0, None, None))(jax.random.split(KEY, 40_000), state, X)
    policy = np.asarray(agent.probabilities(state, X))
    assert np.bincount(decisions.action) / 40_000 == pytest.approx(policy, abs=0.008)
    assert_close(decisions.propensity, policy[decisions.action], 1e-6)


def test_under_the_logistic_loss_a_rule_weighs_probabilities_and_not_logits():
    agent = AGENTS["epsilon-diagonal-logistic"]
    state = trained(agent)
    heat = np.exp(np.float64(agent.select(KEY, state, X).mean) / 0.1)
    assert agent.replace(rule=nj.rules.Softmax()).probabilities(state, X) == pytest.approx(heat / heat.sum(), rel=1e-4)


def test_a_score_rule_may_have_a_method_called_probabilities():
    class Old(nj.rules.Rule):
        def probabilities(self, mean):
            return jax.nn.softmax(mean)

        def __call__(self, key, mean, width, num_observations):
            return -self.probabilities(mean)

    agent, state, _ = regression(rule=Old())
    assert (decision := agent.select(KEY, state, X)).action == decision.mean.argmin()


def test_an_ensembles_mean_and_width_are_those_of_its_members():
    agent = nj.Ensemble(ARMS, size=4, normalize=False, regularization=0.3, **SMALL)
    state = trained(agent, 8)
    first, last = (jax.tree.map(np.float64, state.params["params"][f"Dense_{i}"]) for i in (0, 1))
    hidden = X @ first["kernel"] + first["bias"]
    each = np.einsum("mh,mha->ma", np.maximum(hidden, -0.1 * hidden), last["kernel"]) + last["bias"]
    assert_close(agent.select(KEY, state, X)[1:3], (each.mean(axis=0), each.std(axis=0, ddof=1)), 1e-4)


@pytest.mark.slow
def test_an_ensemble_learns_and_stays_unsure_far_from_its_rows():
    agent = nj.Ensemble(ARMS, size=5, network=nj.networks.MLP((16,)), buffer_size=600, rule=nj.rules.Thompson())
    found = nj.compare(KEY, {"a": agent}, {"b": blobs()}, 600, 4, keep_states=True)
    assert found.traces["b"]["a"].regret[:, 300:].mean(axis=1).max() < 0.2
    near, far = (jax.vmap(agent.uncertainty, (0, None))(found.states["b"]["a"], x) for x in (X, 6 * X))
    assert (far.mean(axis=1) > 1.5 * near.mean(axis=1)).all()


def test_an_ensemble_starts_around_pretrained_variables_and_shares_the_frozen_ones():
    network = nj.networks.MLP((8,), num_outputs=ARMS)
    variables, agent = network.init(KEY, X), nj.Ensemble(ARMS, network=network, trainable=["Dense_1"], normalize=False)
    state = agent.init(KEY, X, variables=variables)
    assert_close((decision := agent.select(KEY, state, X)).mean, network.apply(variables, X))
    assert decision.bonus.min() > 0.01 and state.params["params"]["Dense_0"]["bias"].shape == (8,)


def in_a_box(agent, size):
    rng = np.random.default_rng(0)
    shared, actions = rng.normal(size=(80, 2)), rng.uniform(-1, 2, size=(80, 1, size))
    rewards = np.cos(2 * actions[:, 0] - shared[:, :1]).sum(axis=1)
    state = agent.init(KEY, nj.Candidates(shared[0], actions[0]))
    return agent.update_batch(state, nj.Candidates(shared, actions), np.zeros(80, int), rewards), shared


@pytest.mark.slow
@pytest.mark.parametrize("agent", [nj.NeuralUCB(buffer_size=100), nj.KernelUCB(buffer_size=100)])
def test_in_four_dimensions_the_search_beats_thousands_of_random_points(agent):
    (state, contexts), gains = in_a_box(agent, 4), []
    for seed, shared in enumerate(contexts[:8]):
        point = agent.select_continuous(jax.random.key(seed), state, shared, -1.0, np.full(4, 2.0))
        others = np.random.default_rng(seed).uniform(-1, 2, size=(2000, 4))
        _, mean, bonus, _ = agent.select(KEY, state, nj.Candidates(shared, np.vstack([point.context, others])))
        assert_close(point[1:], (mean[0], bonus[0]))
        assert ((point.context >= -1) & (point.context <= 2)).all()
        gains.append((mean + bonus)[0] - (mean + bonus)[1:].max())
    assert np.median(gains) > 0 and min(gains) > -0.1


def test_continuous_actions_follow_epsilon_and_refuse_what_they_cannot_do():
    agent = nj.LinUCB(rule=nj.rules.EpsilonGreedy(0.25))
    (state, (shared, *_)), keys = in_a_box(agent, 1), jax.random.split(KEY, 400)
    points = jax.vmap(lambda key: agent.select_continuous(key, state, shared, 5, 50).context[0])(keys)
    assert np.mean((points > 5) & (points < 50)) == pytest.approx(0.25, abs=0.07)  # a line is highest at an end
    with pytest.raises(ValueError, match="needs the rule UCB or EpsilonGreedy"):
        agent.replace(rule=nj.rules.SquareCB()).select_continuous(KEY, state, shared, 0, 1)
    with pytest.raises(ValueError, match=r"each must be \(\) or \(1,\)"):
        agent.select_continuous(KEY, state, shared, [0, 0], 1)
    with pytest.raises(ValueError, match="low must not be above high"):
        agent.select_continuous(KEY, state, shared, 50, 5)
    with pytest.raises(ValueError, match="without num_arms"):
        AGENTS["lin"].select_continuous(KEY, trained(AGENTS["lin"]), shared, 0, 1)


def test_a_regressions_diagnosis_finds_the_noise_and_notices_a_change():
    agent, state, (x, actions, rewards) = regression(1000)
    found = agent.diagnose(state)
    assert found["noise"] == pytest.approx(0.5, abs=0.05) and found["coverage"] == pytest.approx(0.95, abs=0.05)
    assert (found["plays"].tolist(), found["penalty"]) == (np.bincount(actions).tolist(), 1)
    shifted = agent.update_batch(state, x[:30], actions[:30], rewards[:30] + 20)
    assert agent.diagnose(shifted)["coverage"] < 0.8
    agent, state = agent.drop_arms(state, [0])
    assert agent.diagnose(state)["plays"].tolist() == np.bincount(actions)[1:].tolist()


@pytest.mark.quick("neural", "blend")
@pytest.mark.parametrize(
    "name", ["lin", "neural", "epsilon-diagonal-logistic", "paper", "ensemble-square-cb", "blend", "auto"]
)
def test_a_diagnosis_is_of_predictions_made_before_each_reward(name):
    agent, errors = AGENTS[name], []
    state = agent.init(KEY, feedback(agent, 1)[0][0])
    assert np.isnan(agent.diagnose(state)["error"])
    for context, action, reward in zip(*feedback(agent, 30), strict=True):
        errors.append(reward - agent.select(KEY, state, context).mean[action])
        state = agent.update(state, context, action, reward)
    tolerance = 0.01 if name == "blend" else 1e-4  # a discounted member is judged after it has faded
    found, weights = agent.diagnose(state), (1 - 1 / ERROR_ROWS) ** np.arange(30)[::-1]
    assert found["error"] == pytest.approx(np.sqrt(np.average(np.square(errors), weights=weights)), rel=tolerance)
    assert 0 < found["noise"] < found["error"] and (found["penalty"] > 0).all()


@pytest.mark.quick("kernel-rbf", "neural")
@pytest.mark.parametrize("name", ["lin", "kernel-rbf", "neural", "neural-dual", "ensemble-square-cb", "kernel-records"])
def test_uncertainty_is_the_bonus_without_its_multipliers_and_has_the_slope_of_its_differences(name):
    agent, state, x = AGENTS[name], trained(AGENTS[name]), feedback(AGENTS[name], 1, seed=4)[0][0]
    bonus = agent.select(KEY, state, shaped(agent, x)).bonus
    assert_close(agent.exploration * state.gamma * agent.uncertainty(state, shaped(agent, x)), bonus, 1e-5)

    def total(x):
        return agent.uncertainty(state, shaped(agent, x)).sum()

    step = 2e-3 * np.float32(np.arange(FEATURES) < 2)
    slope = float(np.sum(jax.grad(total)(x) * step))
    assert slope == pytest.approx(float(total(x + step) - total(x - step)) / 2, rel=0.03, abs=1e-6) and slope != 0
    assert np.isfinite(jax.grad(total)(0 * x)).all()


@pytest.mark.slow
def test_a_gradient_through_learning_is_refused_and_forward_mode_works():
    def learned(reward, agent):
        return agent.select(KEY, agent.update(agent.init(KEY, X), X, 0, reward), X).mean[0]

    for name in ("neural", "kernel-rbf"):
        with pytest.raises(ValueError, match=r"[Rr]everse-mode"):
            jax.eval_shape(jax.grad(learned), 1.0, AGENTS[name])
    assert jax.jacfwd(learned)(1.0, AGENTS["kernel-rbf"]) == pytest.approx(0.5)
    assert jax.grad(learned)(1.0, AGENTS["lin"]) == pytest.approx(X @ X / (1 + X @ X))
