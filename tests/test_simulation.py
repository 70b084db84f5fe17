import functools
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import neuralucb_jax as nj
from neuralucb_jax._core import sizes
from tests.helpers import AGENTS, ARMS, KEY, assert_close, assert_same, blobs, output_of, python

LIN = AGENTS["lin"]


class Always(struct.PyTreeNode):
    """An agent that owes the library nothing."""

    arm: int

    def init(self, key, context):
        return jnp.int32(0)

    def select(self, key, state, context, mask=None):
        return nj.Decision(self.arm, None, None, 1.0)

    def update(self, state, context, action, reward):
        return state + 1


def test_simulate_is_rollout_for_each_seed_and_point_across_chunks():
    sweep, env = {"exploration": [0.0, 2.0], "rule.epsilon": [0.0, 0.1, 0.5]}, blobs()
    shares = []
    result = nj.simulate(KEY, LIN, env, 1100, 2, sweep=sweep, progress=shares.append)
    assert result.cumulative_regret.shape == (2, 3, 2, 1100)
    assert shares == sorted(shares) and shares[0] < shares[-1] == 1
    agent = LIN.replace(exploration=2.0, rule=nj.rules.UCB(0.1))
    assert_close(jax.tree.map(lambda x: x[1, 1, 1], result), nj.rollout(jax.random.split(KEY)[1], agent, env, 1100)[1])


@pytest.mark.slow
def test_a_rollout_goes_on_from_a_state_in_the_middle_of_a_block():
    agent, env = AGENTS["neural"], blobs()
    start = agent.init(jax.random.split(KEY, 4)[0], env.features[0])
    middle, first = nj.rollout(KEY, agent, env, 15, state=start)
    end, second = nj.rollout(KEY, agent, env, 15, state=middle, start=15)
    assert_close((end, jax.tree.map(np.append, first, second)), nj.rollout(KEY, agent, env, 30))


@pytest.mark.quick("rbg")
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_kinds_of_key_give_a_seed_the_same_run_however_it_is_split(impl):
    key, agent, env = jax.random.key(0, impl=impl), nj.LinTS(), nj.envs.Linear(num_features=2)
    seed = jax.random.split(key)[1]
    start, whole = (
        agent.init(seed, np.ones((4, 2), "f")),
        jax.tree.map(lambda x: x[1], nj.simulate(key, agent, env, 14, 2)),
    )
    middle, first = nj.rollout(seed, agent, env, 7, state=start)
    second = nj.rollout(seed, agent, env, 7, state=middle, start=7)[1]
    assert_close(jax.tree.map(np.append, first, second), whole, 1e-5)


def test_regret_is_against_expected_rewards_for_any_pytree_agent():
    state, trace = nj.rollout(KEY, Always(0), nj.envs.Wheel(noise=5.0), 2000)
    assert state == 2000 and trace.rewards.std() == pytest.approx(5, rel=0.1)
    assert np.unique(trace.regret).tolist() == pytest.approx([0, 48.8])
    assert np.mean(trace.regret > 0) == pytest.approx(1 - 0.9**2, abs=0.03)


def test_rollout_never_bypasses_an_overridden_method():
    class Stubborn(nj.LinUCB):
        @functools.wraps(nj.LinUCB.select)
        def select(self, key, state, context, mask=None):
            return super().select(key, state, context, jnp.arange(ARMS) == 2)

    class Counting(nj.NeuralUCB):
        def train(self, state, num_steps=None):
            return state.replace(num_diverged=state.num_diverged + self.replace(train_steps=1).train_steps)

    assert (nj.rollout(KEY, Stubborn(ARMS), blobs(), 20)[1].actions == 2).all()
    assert nj.rollout(KEY, Counting(ARMS, network=nj.networks.MLP(())), blobs(), 35)[0].num_diverged == 3


@pytest.mark.slow
def test_a_gamma_that_moves_every_round_is_not_frozen_for_a_block():
    class ByHand(type(AGENTS["paper"])):
        def select(self, *arguments):
            return super().select(*arguments)

    agent = AGENTS["paper"].replace(radius=None, optimization_term=True, exploration=0.01, train_every=20)
    fast, plain = (nj.rollout(KEY, one, nj.envs.Linear(), 40)[1] for one in (agent, ByHand(**vars(agent))))
    assert_same(fast.actions, plain.actions)


def test_the_program_holds_no_data_and_does_not_grow_with_the_rounds():
    def lines(rows, rounds):
        return len(jax.jit(nj.rollout, static_argnums=3).lower(KEY, LIN, blobs(rows), rounds).as_text())

    assert lines(60_000, 100_000) < 1.05 * lines(600, 1000)


def test_an_interrupted_simulation_goes_on_where_it_stopped(tmp_path):
    def interrupt(share):
        raise KeyboardInterrupt

    arguments, shares = (KEY, LIN, blobs(), 3000, 2), []
    with pytest.raises(KeyboardInterrupt):
        nj.simulate(*arguments, progress=interrupt, checkpoint=tmp_path)
    other = KEY, LIN.replace(exploration=0), *arguments[2:]
    assert_same(nj.simulate(*other, checkpoint=tmp_path), nj.simulate(*other))
    assert_same(nj.simulate(*arguments, progress=shares.append, checkpoint=tmp_path), nj.simulate(*arguments))
    assert shares == pytest.approx([2 / 3, 1])


@pytest.mark.slow
def test_progress_is_not_shared_by_closures_of_one_name(tmp_path):
    for arm in range(2):
        agent = LIN.replace(rule=lambda key, mean, width, count, arm=arm: 1.0 * (jnp.arange(ARMS) == arm))
        assert (nj.simulate(KEY, agent, blobs(), 5, checkpoint=tmp_path).actions == arm).all()


def test_runs_that_do_not_fit_one_batch_keep_their_places(monkeypatch):
    whole = nj.simulate(KEY, LIN, blobs(), 30, 7)
    monkeypatch.setattr(sizes, "CPU_BATCH_BYTES", 2000)
    assert_close(nj.simulate(KEY, LIN, blobs(), 30, 7), whole)


CORES = """
import hashlib, jax, threading, neuralucb_jax as nj
from neuralucb_jax.simulation import devices
threads, gather = set(), devices.gather
devices.gather = lambda tree: threads.add(threading.get_ident()) or gather(tree)
for cores in (1, 3):
    devices.num_cores = lambda: cores
    trace = nj.simulate(jax.random.key(0), nj.LinTS(), nj.envs.Linear(), 1500, 40)
    print(hashlib.sha256(trace.regret).hexdigest(), len(threads), jax.device_count())
"""


@pytest.mark.slow
def test_threads_share_the_seeds_of_one_device_and_change_no_result():
    lines = output_of(python("-c", CORES, JAX_NUM_CPU_DEVICES="1", JAX_PLATFORMS="cpu")).splitlines()
    (first, *alone), (second, threads, devices) = map(str.split, lines)
    assert first == second and alone == ["1", "1"] and int(threads) > 2 and devices == "1"


SPLIT = """
import sys, jax, numpy as np
if len(sys.argv) > 1:
    address = "127.0.0.1:" + sys.argv[1]
    jax.distributed.initialize(
        address, 2, int(sys.argv[2]), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
import neuralucb_jax as nj
trace = nj.simulate(jax.random.key(0), nj.LinUCB(), nj.envs.Linear(), 50, 5)
from neuralucb_jax.simulation import devices
placed = devices.place(devices.mesh_for(8), np.full(1000, np.nan), by_run=False)
assert len({shard.data.unsafe_buffer_pointer() for shard in placed.addressable_shards}) == 1, "one copy serves all"
assert len(sys.argv) > 1 or devices.mesh_for(1).size == 1
print("result", jax.device_count(), *trace.regret.sum(axis=1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_a_seeds_result_does_not_depend_on_the_devices_or_the_hosts(hosts):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    ranks = [(port, 0), (port, 1)] if hosts == 2 else [()]
    processes = [python("-c", SPLIT, *rank, JAX_NUM_CPU_DEVICES=str(hosts), JAX_PLATFORMS="cpu") for rank in ranks]
    expected = nj.simulate(KEY, nj.LinUCB(), nj.envs.Linear(), 50, 5).regret.sum(axis=1)
    for process in processes:
        count, *regrets = map(float, output_of(process).split("result")[1].splitlines()[0].split())
        assert count == hosts**2
        assert_close(np.array(regrets), expected)
