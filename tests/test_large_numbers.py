"""Integers beyond 32 bits, and more observations than float32 or int32 can count."""

import numpy as np
import pandas as pd
import pytest
from flax import struct

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, assert_close, assert_same, trained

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


def test_long_integers_in_logs_environments_and_theory_keep_their_values():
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
    env = Clock(np.full(ARMS, TIME))
    for trace in (nj.rollout(KEY, LIN, env, 1)[1], nj.simulate(KEY, LIN, env, 1)):
        assert trace.rewards.sum() == pytest.approx(TIME)
    assert nj.theory.ntk(np.array([[TIME]]), 1)[0, 0] == pytest.approx(float(TIME) ** 2, rel=1e-5)
