import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuralucb_jax as nj
from benchmarks import coverage
from neuralucb_jax.offline import evaluate, warm_start
from neuralucb_jax.offline.estimators import ESTIMATORS, Rounds
from neuralucb_jax.offline.replay import thinning_floor
from tests.helpers import AGENTS, ARMS, KEY, assert_close, blobs, feedback, trained

ENV, LIN = blobs(20_000), AGENTS["lin"]
FEATURES, LABELS = np.asarray(ENV.features), np.asarray(ENV.labels)


def logs(rows, seed):
    """A policy that favours arm 0."""
    rng, policy = np.random.default_rng(seed), np.array([0.6, 0.25, 0.15])
    chosen, actions = rng.integers(len(LABELS), size=rows), rng.choice(ARMS, rows, p=policy)
    return FEATURES[chosen], actions, 1.0 * (actions == LABELS[chosen]), policy[actions]


@pytest.mark.parametrize("method", ["ips", "snips", "doubly_robust", "shrunk_doubly_robust"])
def test_the_95_percent_interval_covers_the_truth_that_often(method):
    agent = LIN.replace(rule=nj.rules.UCB(0.2))
    state = warm_start(agent, agent.init(KEY, FEATURES[0]), *logs(60, 999)[:3])
    truth = jax.vmap(agent.probabilities, (None, 0))(state, FEATURES)[np.arange(len(LABELS)), LABELS].mean()
    estimates = [evaluate(agent, state, *logs(1000, seed), method=method) for seed in range(300)]
    assert 0.91 <= np.mean([abs(value - truth) <= 1.96 * stderr for value, stderr, _ in estimates]) <= 0.985


def test_replay_estimates_what_a_learning_agent_earns_live():
    value, stderr, kept = evaluate(LIN, LIN.init(KEY, FEATURES[0]), *logs(6000, 0), method="replay")
    assert kept == pytest.approx(6000 * 0.15, rel=0.1)
    assert value == pytest.approx(nj.simulate(KEY, LIN, ENV, 900, 8).rewards.mean(), abs=3 * stderr)


def test_one_tiny_propensity_leaves_replay_most_of_its_rounds_and_the_risk_is_reported():
    *columns, propensities = logs(6000, 0)
    propensities[np.argmax(columns[1])] = 0.0007
    with pytest.warns(UserWarning, match=r"1 of them lie below.*risks a bias") as caught:
        kept = evaluate(LIN, LIN.init(KEY, FEATURES[0]), *columns, propensities, method="replay")[2]
    assert kept > 800 and caught[0].filename == __file__


def test_replay_keeps_more_rounds_where_rare_clicks_make_it_noisy():
    rng = np.random.default_rng(0)
    policy = rng.dirichlet([0.5] * ARMS, 3000)
    actions = (rng.random((3000, 1)) > policy.cumsum(axis=1)[:, :-1]).sum(axis=1)
    with pytest.warns(UserWarning, match="risks a bias"):
        rare, common = (
            thinning_floor(policy[np.arange(3000), actions], ARMS, 1.0 * (rng.random(3000) < rate))
            for rate in (0.005, 0.5)
        )
    assert rare > 2 * common


@pytest.mark.parametrize("method", ["shrunk_doubly_robust", "ips", "snips", "replay"])
def test_an_agent_that_met_no_click_still_gets_an_interval(method):
    contexts, actions, _, propensities = logs(3000, 0)
    propensities = np.maximum(propensities, 0.6)  # only those of the first arm matter
    agent, clicks = nj.LinUCB(ARMS), 1.0 * ((actions == 1) & (np.arange(3000) % 50 == 0))
    only_first = np.broadcast_to(np.arange(ARMS) == 0, (3000, ARMS))
    with pytest.warns(UserWarning, match="all paid the same"):
        value, stderr, size = evaluate(
            agent, agent.init(KEY, contexts[0]), contexts, actions, clicks, propensities, method=method, mask=only_first
        )
    assert value == 0 and 2 < 1.96 * stderr * size < 4  # the rule of three


def test_the_estimators_are_their_formulas():
    contexts, actions, rewards, propensities = columns = logs(1000, 0)
    agent = LIN.replace(rule=nj.rules.UCB(0.2))
    state = warm_start(agent, agent.init(KEY, FEATURES[0]), *logs(60, 999)[:3])
    means = np.float64(contexts) @ np.float64(state.params).reshape(ARMS, -1).T
    policy, played = np.float64(jax.vmap(agent.probabilities, (None, 0))(state, contexts)), (np.arange(1000), actions)
    weights = policy[played] / propensities
    expected = {
        "ips": np.mean(weights * rewards),
        "snips": np.average(rewards, weights=weights),
        "doubly_robust": np.mean(np.sum(policy * means, axis=1) + weights * (rewards - means[played])),
    }
    assert {m: evaluate(agent, state, *columns, method=m).value for m in expected} == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 10**6), st.integers(2, 300), st.sampled_from([0.01, 0.5]))
def test_the_default_interval_is_never_wider_than_that_of_ips(seed, rows, rate):
    rng = np.random.default_rng(seed)
    rounds = Rounds(rng.pareto(1.5, rows), 1.0 * (rng.random(rows) < rate), *rng.normal(size=(2, rows)))
    value, stderr = ESTIMATORS["shrunk_doubly_robust"](rounds)
    assert np.isfinite(value) and stderr <= ESTIMATORS["ips"](rounds)[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*effective sample size")
def test_estimated_propensities_undo_what_the_logging_policy_knew():
    world, found = coverage.World(sharpness=1.5), []
    agent = nj.LinUCB(coverage.ARMS, rule=nj.rules.UCB(0.5))
    state = agent.init(KEY, np.zeros(coverage.FEATURES))  # it plays uniformly
    for seed in range(5):
        (*columns, _), means = world.draw(2000, seed)
        with pytest.warns(UserWarning, match="hidden confounding"):
            value, stderr, _ = evaluate(agent, state, *columns)
        found.append([value, evaluate(agent, state, *columns, method="direct").value, columns[2].mean()] - means.mean())
        assert abs(found[-1][0]) < 3 * stderr
    assert np.mean(found, axis=0)[:2] == pytest.approx([0, 0], abs=0.12) and np.mean(found, axis=0)[2] > 0.4


def test_too_few_of_the_rare_rewards_warn():
    contexts, actions, _, propensities = logs(1000, 0)
    with pytest.warns(UserWarning, match="of the rare rewards"):
        evaluate(
            LIN.replace(rule=nj.rules.UCB(0.2)), trained(LIN), contexts, actions, np.arange(1000) < 4, propensities
        )


@pytest.mark.slow
def test_a_warm_agent_has_less_regret_than_a_cold_one():
    agent = nj.NeuralUCB(ARMS, network=nj.networks.MLP((16,)))
    cold = agent.init(KEY, FEATURES[0])
    warm = warm_start(agent, cold, *logs(2000, 0)[:3])
    assert warm.num_observations == 2000 and cold.num_observations == 0
    warm_regret, cold_regret = (nj.rollout(KEY, agent, ENV, 150, state=s)[1].regret.sum() for s in (warm, cold))
    assert warm_regret < 0.7 * cold_regret


@pytest.mark.slow
def test_warm_start_builds_z_at_the_trained_weights_from_a_memory_map(tmp_path):
    agent = AGENTS["neural"].replace(covariance="full")
    contexts, actions, rewards = feedback(agent, 700)
    rewards[3] = np.nan
    np.save(tmp_path / "x.npy", contexts)
    state = warm_start(agent, trained(agent, 0), np.load(tmp_path / "x.npy", mmap_mode="r"), actions, rewards)
    assert (state.num_observations, state.num_rejected) == (699, 1)
    every = np.asarray(jax.vmap(agent.gradients, (None, 0))(state, contexts), float)
    g = np.delete(every[np.arange(700), actions], 3, axis=0)
    widths = np.sqrt(np.sum(every[0] @ np.linalg.inv(np.eye(g.shape[1]) + g.T @ g) * every[0], axis=1))
    assert_close(agent.select(KEY, state, contexts[0]).bonus / (agent.exploration * state.gamma), widths)


def test_warm_start_trains_for_the_rows_that_it_accepts():
    agent, (contexts, actions, rewards) = AGENTS["neural"], feedback(AGENTS["neural"], 700)
    for accepted in (0, 9):
        kept = np.where(np.arange(700) < accepted, rewards, np.nan)
        state = warm_start(agent, trained(agent, 0), contexts, actions, kept)
        assert accepted / agent.train_every <= state.learner.trainer.tree.steps / agent.train_steps <= accepted


@pytest.mark.slow
def test_the_order_of_a_log_does_not_matter_even_if_its_end_lacks_an_arm():
    agent = nj.NeuralUCB(ARMS, network=nj.networks.MLP((16,)), buffer_size=500)
    contexts, actions, rewards, _ = logs(8000, 0)
    order = np.argsort(-actions, kind="stable")
    state = warm_start(agent, agent.init(KEY, contexts[0]), contexts[order], actions[order], rewards[order])
    chosen = jax.vmap(agent.select, (None, None, 0))(KEY, state, FEATURES[:2000]).action
    best = np.mean(FEATURES[:2000, :ARMS].argmax(axis=1) == LABELS[:2000])
    assert state.num_observations == 8000 and np.mean(chosen == LABELS[:2000]) > 0.97 * best


@pytest.mark.slow
def test_the_papers_agent_retrains_once_for_a_piece_of_the_logs():
    agent = AGENTS["paper"]
    assert_close(
        warm_start(agent, trained(agent, 0), *feedback(agent, 12)).params,
        agent.update_batch(trained(agent, 0), *feedback(agent, 12)).params,
        1e-5,
    )
    broken = agent.replace(learning_rate=1e30)  # every training is counted, since it diverges
    assert warm_start(broken, trained(agent, 0), *feedback(agent, 12)).num_diverged == 1


@pytest.mark.parametrize("method", ["ips", "replay"])
def test_logs_that_never_try_some_of_the_agents_choices_warn(method):
    contexts, actions, ones = FEATURES[:1000], LABELS[:1000] % 2, np.ones(1000)
    state = warm_start(LIN, LIN.init(KEY, FEATURES[0]), *logs(1000, 0)[:3])
    with pytest.warns(UserWarning, match=r"misses about [34]\d% of the agent's choices"):
        evaluate(LIN, state, contexts, actions, 1.0 * (actions == LABELS[:1000]), ones, method=method)


def test_a_table_of_mixed_columns_is_read_as_numbers():
    contexts, *rest = logs(1000, 0)
    assert evaluate(LIN, trained(LIN), contexts.astype(object), *rest) == evaluate(LIN, trained(LIN), contexts, *rest)


def test_a_tiny_effective_sample_warns():
    with pytest.warns(UserWarning, match="effective sample size of"):
        evaluate(LIN, trained(LIN), *logs(30, 0))


@pytest.mark.parametrize(
    ("column", "value", "name"),
    [(3, 0, "propensity"), (3, np.nan, "propensity"), (2, np.inf, "reward"), (1, 3, "action"), (0, np.nan, "context")],
)
def test_a_bad_row_is_named(column, value, name):
    columns = logs(30, 0)
    columns[column][17] = value
    with pytest.raises(ValueError, match=f"The {name} in row 17"):
        evaluate(LIN, trained(LIN), *columns)


class Peeking(nj.LinUCB):
    """It reads the label from the last feature, and tosses a coin between that arm and the next with some chance."""

    chance: float = 0.0

    def select(self, key, state, context, mask=None):
        arm = (context[-1].astype(int) + jax.random.bernoulli(key, self.chance)) % ARMS
        return super().select(key, state, context, jnp.arange(ARMS) == arm)


@pytest.mark.parametrize("method", ["ips", "snips", "doubly_robust", "replay"])
@pytest.mark.parametrize("chance", [0.0, 0.3])
def test_an_overridden_select_is_what_is_evaluated(method, chance):
    actions = np.random.default_rng(1).integers(ARMS, size=3000)
    columns = np.c_[FEATURES[:3000, 1:], LABELS[:3000]], actions, actions == LABELS[:3000], np.full(3000, 1 / ARMS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*all paid the same")
        value, stderr, _ = evaluate(Peeking(ARMS, chance=chance), trained(LIN), *columns, method=method)
    assert value == pytest.approx(1 - chance, abs=3 * stderr + 1e-6) and stderr < 0.04


@pytest.mark.parametrize("method", ["observe", "update", "update_batch"])
def test_warm_start_goes_through_an_overridden_method(method):
    def negating(self, state, context, action, reward, *valid):
        return getattr(nj.LinUCB, method)(self, state, context, action, -reward, *valid)

    agents = type("Negated", (nj.LinUCB,), {method: negating})(ARMS), LIN
    negated, plain = (warm_start(agent, trained(LIN, 0), *logs(600, 0)[:3]) for agent in agents)
    assert negated.num_observations == 600
    assert_close(negated.params, -plain.params)
