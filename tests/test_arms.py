"""Arms that are added and dropped."""

import jax
import numpy as np
import optax
import pytest

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, SMALL, assert_close, assert_same, feedback, shaped, trained

CHANGING = {
    **{name: AGENTS[name] for name in ("lin", "neural", "neural-dual", "neural-records", "epsilon-diagonal-logistic")},
    "blend": AGENTS["blend"],
    "ntk-head-full": nj.NTKUCB(ARMS, covariance="full", trainable=["Dense_1"], **SMALL),
    "paper": nj.NeuralUCB.paper(4, 2, num_arms=ARMS, train_steps=3, buffer_size=16),
    "ucb0": nj.NeuralUCB0(ARMS, network=nj.networks.NTKMLP(8)),
    "auto": nj.Auto(8),
}
X = np.float32([0.3, -1, 0.5, 1])


@pytest.mark.quick("lin", "neural")
@pytest.mark.parametrize("name", CHANGING)
def test_the_other_arms_do_not_move_and_a_new_one_starts_at_their_average(name, tmp_path):
    agent, x = CHANGING[name], shaped(CHANGING[name], X)
    state, arms = trained(agent, 22), agent.num_arms
    before = agent.select(KEY, state, x)
    more, grown = agent.add_arms(state, 2)
    after = more.select(KEY, grown, x)
    assert_close((after.mean[:arms], after.bonus[:arms]), before[1:3])
    assert_close(after.mean[arms:], before.mean.mean(), 0.02)
    assert (after.bonus[arms:] > before.bonus.min()).all()

    fewer, shrunk = more.drop_arms(grown, [1, arms])
    last, kept = fewer.select(KEY, shrunk, x), np.array([0, *range(2, arms), arms + 1])
    assert_close(last[1:3], (after.mean[kept], after.bonus[kept]))
    assert fewer.update(shrunk, x, arms - 1, 1.0).num_observations == 23  # with as many arms as at first

    nj.save(tmp_path / "state", grown)
    assert_same(nj.load(tmp_path / "state", like=jax.eval_shape(more.init, KEY, x)), grown)
    with pytest.raises(ValueError, match="num_arms"):
        nj.load(tmp_path / "state", like=state)


def test_a_new_arm_of_linucb_has_the_width_of_the_prior():
    agent, state = nj.LinUCB(ARMS, regularization=4).add_arms(trained(nj.LinUCB(ARMS, regularization=4)), 1)
    assert agent.select(KEY, state, X).bonus[-1] == pytest.approx(np.linalg.norm(X) / 2)


def test_an_optimiser_whose_state_is_laid_out_anew_can_gain_arms():
    agent = nj.NeuralUCB(100, optimizer=optax.adafactor, network=nj.networks.MLP((128,)), buffer_size=8)
    grown = jax.eval_shape(lambda key: agent.add_arms(agent.init(key, X), 50)[1], KEY)
    assert grown == jax.eval_shape(agent.replace(num_arms=150).init, KEY, X)


def test_dropping_the_only_arm_with_data_is_no_divergence():
    agent, state = AGENTS["neural"].drop_arms(AGENTS["neural"].observe(trained(AGENTS["neural"], 0), X, 0, 1.0), [0])
    assert agent.train(state).num_diverged == 0


def test_a_kernel_agent_can_drop_arms():
    agent, state = AGENTS["kernel-rbf"], trained(AGENTS["kernel-rbf"])
    before, (fewer, state) = agent.select(KEY, state, X), agent.drop_arms(state, [0])
    assert_close(fewer.select(KEY, state, X)[1:3], (before.mean[1:], before.bonus[1:]))


def test_a_dropped_arms_rows_leave_the_buffer_and_the_others_are_renumbered():
    agent, (contexts, actions, rewards) = AGENTS["neural"], feedback(AGENTS["neural"], 14)
    replay, stays = agent.drop_arms(trained(agent, 14), [1])[1].learner.replay, actions != 1
    assert replay.stored == replay.weights.sum() == stays.sum()
    assert_close(
        replay.take(np.arange(stays.sum())[::-1])[:3], (contexts[stays], actions[stays] // 2, rewards[stays]), 0
    )


@pytest.mark.slow
def test_a_new_arm_is_tried_and_then_kept_only_if_it_is_good():
    def table(rng, *new):
        expected = np.tile([*np.linspace(0.2, 0.6, 10), *new], (2000, 1))
        return nj.envs.Table(rng.normal(size=(2000, FEATURES)), expected, rng.normal(expected, 0.05))

    for seed in range(3):
        rng, key = np.random.default_rng(seed), jax.random.key(seed)
        agent, state = nj.Auto(10).add_arms(nj.rollout(key, nj.Auto(10), table(rng), 3000)[0], 1)
        good, bad = (nj.rollout(key, agent, table(rng, q), 1000, state=state)[1].actions[500:] for q in (0.8, 0.1))
        assert (good == 10).mean() > 0.8 and (bad == 10).mean() < 0.05
