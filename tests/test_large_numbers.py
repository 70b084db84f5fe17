"""Integers beyond 32 bits, and more observations than float32 or int32 can count."""

import jax
import numpy as np
import pandas as pd
import pytest
from flax import struct

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, assert_close, assert_same, feedback, taught, trained

LIN, TIME = AGENTS["lin"], 1_700_000_000_000
LONG = np.array([TIME, -TIME, 3, 0])


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, pd.Series, lambda x: tuple(x), np.abs, np.uint64])
def test_a_context_of_long_integers_is_the_same_as_one_of_floats(form):
    state, context = trained(LIN), form(np.abs(LONG) if form is np.uint64 else LONG)
    floats = np.float32(context)
    assert_close(LIN.select(KEY, state, context=context), LIN.select(KEY, state, floats), 1e-6)
    assert_close(LIN.update(state, context, 0, np.int64(TIME)), LIN.update(state, floats, 0, float(TIME)), 1e-6)


@pytest.mark.parametrize("action", [2**32, np.int64(2**32), np.uint64(2**63), np.array(1 - 2**32), 10**30])
def test_an_action_beyond_32_bits_is_rejected(action):
    state = trained(LIN)
    assert_same(LIN.update(state, np.ones(FEATURES, "f"), action, 1.0), state.replace(num_rejected=np.int32(1)))


def test_long_integers_keep_their_values_in_logs_and_theory_and_are_named_in_an_environment():
    class Clock(struct.PyTreeNode):
        times: np.ndarray

        def init(self, key):
            return None

        def draw(self, key, instance, t):
            return nj.envs.Round(np.ones(FEATURES, "f"), self.times[:ARMS], self.times[:ARMS])

    start, actions = trained(LIN, 0), np.array([0, 2**32 + 1])
    state = nj.offline.warm_start(LIN, start, np.stack([LONG, LONG]), actions, np.array([TIME, TIME]))
    assert state.num_rejected == 1
    assert_close(state.params[0], [0.5, -0.5, 0, 0])
    assert_close(state, LIN.update_batch(start, np.stack([LONG, LONG]), actions, np.array([TIME, TIME])))
    with pytest.warns(UserWarning, match=r"env\.times holds integers beyond 32 bits"):
        nj.rollout(KEY, LIN, Clock(np.full(ARMS, TIME)), 0)
    assert nj.theory.ntk(np.array([[TIME]]), 1)[0, 0] == pytest.approx(float(TIME) ** 2, rel=1e-5)


def with_count(state, count):
    return state.replace(learner=state.learner.replace(replay=state.learner.replay.replace(count=np.int32(count))))


@pytest.mark.parametrize("name", ["neural", "lin-per-arm-radius"])
def test_the_counts_stop_at_their_largest_value_and_learning_goes_on(name):
    agent, most = AGENTS[name], np.int32(2**31 - 1)
    state = trained(agent, 20).replace(num_observations=most - 3, num_rejected=most)
    if name == "neural":  # its buffer's own count is about to be wound back
        state = with_count(state, 2**30 // 28 * 28 + 4)
    context = feedback(agent, 1)[0][0]
    state = agent.update(state, context, np.int32(-1), np.float32(0))
    state = taught(agent, state, context)
    assert (state.num_observations, state.num_rejected) == (most, most)
    assert np.isfinite(state.gamma) and agent.select(KEY, state, context).action >= 0


def test_the_scales_still_move_after_40_million_rows():
    agent, (contexts, actions, rewards) = AGENTS["neural"], feedback(AGENTS["neural"], 400)
    state, many = with_count(trained(agent, 40), 4e7), np.int32(4e7)
    state = agent.update_batch(state.replace(num_observations=many), 1005 + contexts, actions, rewards, actions >= 0)
    scales = state.learner.scales
    np.testing.assert_allclose(scales.columns[0] - 1005, contexts[-16:].mean(axis=0), atol=1e-3)
    assert scales.rewards.spread == pytest.approx(rewards[-16:].std(), rel=1e-4)


@pytest.mark.parametrize("form", ["ridge", "diagonal"])
def test_steps_below_the_rounding_of_z_and_of_the_weights_add_up(form):
    """One long vector stands for 10⁸ observations."""
    network = {"network": nj.networks.MLP(()), "covariance": "diagonal", "normalize": False, "buffer_size": 1}
    agent = (nj.LinUCB if form == "ridge" else nj.NeuralUCB)(exploration=1, **({} if form == "ridge" else network))
    rows, one = 200_000, np.ones((1, 1), "f")
    start = agent.observe(agent.init(KEY, one), 1e4 * one, 0, 1e4)
    end = jax.lax.fori_loop(0, rows, lambda _, state: agent.observe(state, one, 0, 2.0), start)
    before, after = (agent.select(KEY, state, 1e6 * one) for state in (start, end))
    if form == "ridge":
        assert after.mean[0] / before.mean[0] - 1 == pytest.approx(rows / 1e8, rel=0.01)
        assert end.covariance.log_det - start.covariance.log_det == pytest.approx(rows / 1e8, rel=0.01)
    else:
        assert end.covariance.sums[0][1, 0] - start.covariance.sums[0][1, 0] == pytest.approx(rows, rel=1e-3)
