"""On an accelerator, a rollout runs in loops of fixed length, and gives what the CPU's loops give."""

import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax._core import loops
from tests.helpers import AGENTS, ARMS, KEY, assert_close, blobs

rollouts = importlib.import_module("neuralucb_jax.simulation.rollout")
DEFAULTS = {"lin": nj.LinUCB(ARMS), "wide": nj.LinUCB(70), "neural": nj.NeuralUCB(ARMS), "auto": nj.Auto(ARMS)}


def dynamic_tests(function, platform):
    """Counts the branches, and the loops whose condition is anything but a counter below a constant."""
    text = jax.jit(function).trace(KEY).lower(lowering_platforms=(platform,)).as_text()
    fixed = r"(%\w+) = stablehlo.constant [^\n]*\s*(%\w+) = stablehlo.compare +LT, %iterArg\w*, \1,[^\n]*\s*\S+ \2 :"
    conditions = re.findall(r"cond \{(.*?)\} do", text, re.DOTALL)
    return sum(not re.search(fixed, each) for each in conditions) + len(re.findall(r"stablehlo\.(case|if)\b", text))


@pytest.mark.quick("lin", "auto")
@pytest.mark.parametrize("name", DEFAULTS)
def test_a_rollout_for_cuda_has_one_loop_whose_length_is_not_fixed(name):
    agent = DEFAULTS[name]
    env = nj.envs.SharedLinear(num_arms=agent.num_arms, num_features=20)

    def seeds(key):
        return jax.vmap(lambda key: nj.rollout(key, agent, env, 5000)[1])(jax.random.split(key))

    assert dynamic_tests(seeds, "cuda") == 1 < dynamic_tests(seeds, "cpu")


def test_a_large_buffer_is_not_read_at_every_training():
    agent = nj.NeuralUCB(ARMS, buffer_size=10**6)
    assert not rollouts.keeps_a_schedule(agent, False, jax.eval_shape(agent.init, KEY, jnp.zeros(4)))


def test_an_update_for_cuda_trains_only_when_that_is_due():
    agent, context = AGENTS["neural"], jnp.zeros(4)
    assert dynamic_tests(lambda key: agent.update(agent.init(key, context), context, 0, 1.0), "cuda") > 0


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


@pytest.mark.quick("lin", "neural")
@pytest.mark.parametrize("name", ["lin", "neural", "auto"])
def test_fixed_loops_play_the_same_run_and_a_clean_one_needs_one_stretch(name, monkeypatch):
    agent, blocks, play_block = DEFAULTS[name], [], rollouts.play_block

    def counted(*arguments):
        jax.debug.callback(lambda: blocks.append(1))
        return play_block(*arguments)

    def program():
        def run(env, count):
            state = rollouts.first_state(KEY, agent, env, None)
            state, (trace, _) = rollouts.advance(KEY, agent, env, state, 0, count, 500, rollouts.Options(False))
            return state, jax.tree.map(lambda x: jnp.where(jnp.arange(500) < count, x, 0), trace)

        return jax.jit(run).lower(Faulty(blobs(), 0), 0).compile()

    free = program()
    monkeypatch.setattr(loops, "_by_platform", lambda on_cpu, elsewhere: elsewhere)
    monkeypatch.setattr(rollouts, "play_block", counted)
    fixed = program()
    for faults, count in (0, 45), (30, 45):
        assert_close(fixed(Faulty(blobs(), faults), count), free(Faulty(blobs(), faults), count))
    for faults in 0, 500:
        jax.effects_barrier()
        blocks.clear()
        state, _ = jax.block_until_ready(fixed(Faulty(blobs(), faults), 500))
        jax.effects_barrier()
        assert (state.num_observations + state.num_rejected, state.num_rejected) == (500, -(-faults // 7))
        assert len(blocks) == (4 if faults and name != "lin" else 2)  # a stretch of 500 rounds is two blocks
