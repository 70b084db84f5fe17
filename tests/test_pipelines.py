"""What an RL loop relies on: novelty, a level that all arms share, and actions in a box."""

import numpy as np
import pytest

import neuralucb_jax as nj
from benchmarks import pipelines
from tests.helpers import ARMS, KEY, SMALL, assert_close, assert_same, feedback, trained


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"network": pipelines.CNN()}], ids=["default", "cnn"])
def test_an_unseen_image_is_the_more_uncertain_however_bright_it_is(settings):
    for brightness in (0.01, 1.0, 255.0):
        assert pipelines.over_seeds(pipelines.novelty, 2, nj.NeuralUCB(1, **settings), brightness).min() > 0.9


@pytest.mark.slow
def test_the_rarest_flag_adds_the_deviation_that_its_count_leaves_and_dense_numbers_add_nothing():
    agent, x = nj.NeuralUCB(2, **SMALL), np.float32([[7, 0, 0, 1]] * 9 + [[5, 3, 0, 1]] * 3)
    state = agent.update_batch(agent.init(KEY, x[0]), x, np.arange(12) // 11, np.zeros(12), weights=np.full(12, 2.0))
    blind = state.replace(learner=state.learner.replace(flags=None))
    every = (1 / 16 + np.array([22, 2])) ** -0.5  # no reward has varied, so the prior is at its widest
    for probe, counts in (([6, 0, 0, 2], [22, 2]), ([6, 1, 0, 2], [4, 2]), ([6, 1, 9, 0], [0, 0])):
        added = agent.uncertainty(state, np.float32(probe)) - agent.uncertainty(blind, np.float32(probe))
        assert_close(added, (1 / 16 + np.array(counts)) ** -0.5 - every)


@pytest.mark.slow
@pytest.mark.optimized
def test_returns_that_move_for_all_arms_are_not_credited_to_the_arm_in_play():
    agent = nj.Auto(pipelines.ARMS, discount=0.999)
    shares = [pipelines.over_seeds(pipelines.best_share, 12, agent, rise).mean() for rise in (0.0, 20.0, -20.0)]
    assert (np.array(shares) > [0.82, 0.68, 0.75]).all()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_an_arm_that_is_no_longer_played_moves_with_the_level_in_the_rewards_units(loss):
    """Arm 1 pays 0.1 more. It is not played while the rate of arm 0 rises from 0.2 to 0.7."""
    agent, rng = nj.Auto(2, loss=loss, discount=0.9997), np.random.default_rng(0)
    state, rates = agent.init(KEY, None), np.r_[np.full(60, 0.2), np.linspace(0.2, 0.7, 10), np.full(10, 0.7)]
    for index, rate in enumerate(rates):
        arms = rng.integers(2, size=100) * (index < 60)
        state = agent.update_batch(state, None, arms, 1.0 * (rng.random(100) < rate + 0.1 * arms))
    played, unplayed = agent.select(KEY, state, None).mean
    assert played == pytest.approx(0.7, abs=0.08) and unplayed > 0.6


@pytest.mark.slow
def test_the_level_moves_only_under_a_discount_and_no_faster_for_heavy_rows():
    agent = nj.NeuralUCB(ARMS, **SMALL)
    state, (contexts, actions, rewards) = trained(agent, 12), feedback(agent, 12)
    assert_same(agent.update_batch(state, contexts, actions, rewards + 1).learner.level, np.float32(0))
    rows, fading = (state, contexts, actions, rewards + 1), agent.replace(discount=0.999)
    level = fading.update_batch(*rows).learner.level
    assert level > 0.1
    assert_close(fading.update_batch(*rows, weights=np.full(12, 1e6)).learner.level, level)


@pytest.mark.slow
@pytest.mark.optimized
def test_continuous_actions_do_not_stick_to_the_end_of_their_range():
    actions = pipelines.over_seeds(pipelines.actions_in_a_box, 6, nj.Auto(), 5.0)
    assert np.abs(actions[:, -pipelines.LAST :] - 5).mean(axis=1).max() < pipelines.WIDTH / 10
