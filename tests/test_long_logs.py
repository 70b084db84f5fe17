"""A log that is too long for the replay buffer is learned by epochs, and stays learned."""

import jax
import numpy as np
import pytest

import neuralucb_jax as nj
from tests.helpers import KEY

pytestmark = pytest.mark.slow
AGENT = nj.NeuralUCB(3, buffer_size=500, exploration=0)
MIXING = np.random.default_rng(0).normal(size=(4, 3))


def log(rows, seed, sign=1):
    """Returns the log, and each arm's mean. From the buffer's rows alone, it would miss three quarters of the gain."""
    rng = np.random.default_rng(seed)
    x, actions = rng.normal(size=(rows, 4)).astype("f"), rng.integers(3, size=rows)
    means = sign * (np.abs(x @ MIXING) / np.linalg.norm(MIXING, axis=0) - 0.8)
    return (x, actions, means[np.arange(rows), actions] + 3 * rng.normal(size=rows)), means


def missed(agent, state, sign=1):
    (x, *_), means = log(2000, 99, sign)
    actions = jax.vmap(agent.select, (None, None, 0))(KEY, state, x).action
    return np.mean(means.max(axis=1) - means[np.arange(2000), actions]) / np.mean(
        means.max(axis=1) - means.mean(axis=1)
    )


@pytest.fixture(scope="module")
def state():
    contexts, actions, rewards = log(160_000, 10)[0]
    contexts[5], rewards[7] = np.nan, np.inf
    return nj.offline.warm_start(AGENT, AGENT.init(KEY, contexts[0]), contexts, actions, rewards)


def test_it_learns_what_its_buffer_could_not_and_live_rounds_do_not_undo_that(state):
    """Other seeds miss 0.027 ± 0.014, or 0.57 without the epochs and 0.15 if the log does not lengthen the average."""
    assert (state.num_observations, state.num_rejected) == (159_998, 2) and missed(AGENT, state) < 0.08
    for seed in (1, 2):
        state = nj.offline.warm_start(AGENT, state, *log(5000, seed)[0])
    assert missed(AGENT, state) < 0.08


def test_a_discount_lets_go_of_it(state):
    contexts, actions, _ = (later := log(5000, 1, -1))[0]
    agent = AGENT.replace(discount=0.995)
    assert (
        missed(agent, nj.offline.warm_start(agent, state, contexts, actions, later[1][np.arange(5000), actions]), -1)
        < 0.1
    )


def test_a_new_arm_is_not_held_by_it(state):
    (contexts, actions, rewards), (agent, state) = log(5000, 1)[0], AGENT.add_arms(state, 1)
    is_new = np.arange(5000) % 4 == 0
    state = nj.offline.warm_start(agent, state, contexts, np.where(is_new, 3, actions), np.where(is_new, 4, rewards))
    assert agent.select(KEY, state, contexts[0]).mean[3] == pytest.approx(4, abs=0.5)
