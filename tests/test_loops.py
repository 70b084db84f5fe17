"""A rollout is a scan that rarely waits for a test, and it plays what the methods would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, KEY, SMALL, assert_close, blobs


def dynamic_tests(program, times=1):
    """Counts how often a jaxpr tests a loop's or a branch's condition if no such loop makes a turn."""
    total = 0
    for step in program.eqns:
        if step.primitive.name in ("while", "cond"):
            total += times
        else:
            inner = (value for value in step.params.values() if hasattr(value, "eqns"))
            total += sum(dynamic_tests(value, times * step.params.get("length", 1)) for value in inner)
    return total


@pytest.mark.parametrize(("agent", "trainings"), [(nj.LinUCB(ARMS), 0), (nj.NeuralUCB(ARMS), 20), (nj.Auto(ARMS), 20)])
def test_a_rollout_makes_at_most_one_dynamic_test_for_each_training(agent, trainings):
    program = jax.make_jaxpr(lambda env: nj.rollout(KEY, agent, env, 200))(blobs()).eqns[-1]
    (blocks,) = (step for step in program.params["jaxpr"].eqns if step.primitive.name == "while")
    assert dynamic_tests(blocks.params["body_jaxpr"]) == trainings


def test_forward_mode_passes_through_a_rollout():
    def outcome(scale):
        env = nj.envs.Table(blobs(20).features, np.eye(ARMS)[blobs(20).labels])
        state = nj.rollout(KEY, AGENTS["lin"], env.replace(contexts=scale * env.contexts), 20)[0]
        return jnp.sum(state.params)

    assert_close(jax.jacfwd(outcome)(1.0), (outcome(1.001) - outcome(0.999)) / 0.002, 0.02)


class Faulty(nj.envs.Environment):
    """Its rewards are NaN in every 7th of the first `faults` rounds."""

    inner: nj.envs.Classification
    faults: int
    num_arms = ARMS

    def draw(self, key, instance, t):
        drawn = self.inner.draw(key, self.inner.init(KEY), t)
        return drawn._replace(rewards=jnp.where((t < self.faults) & (t % 7 == 0), np.nan, drawn.rewards))


@pytest.mark.slow
@pytest.mark.parametrize("train_every", [4, 70])
def test_after_rejected_rewards_it_trains_when_update_would(train_every):
    class ByHand(nj.NeuralUCB):
        def update(self, state, context, action, reward):
            return super().update(state, context, action, reward)

    env, settings = Faulty(blobs(), 30), {**SMALL, "train_every": train_every}
    runs = []
    for agent in (nj.NeuralUCB(ARMS, **settings), ByHand(ARMS, **settings)):
        middle = nj.rollout(KEY, agent, env, 45, state=agent.init(KEY, np.zeros(4, "f")))[0]
        runs.append(nj.rollout(KEY, agent, env, 45, state=middle, start=45))
    assert_close(*runs)
    assert (runs[0][0].num_observations, runs[0][0].num_rejected) == (85, 5)
