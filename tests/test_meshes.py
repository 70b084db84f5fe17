"""The library inside a caller's mesh, over the two devices that the tests have."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import neuralucb_jax as nj
from tests.helpers import AGENTS, KEY, assert_close, assert_same, blobs, feedback, stack, trained

SPLIT, WHOLE, KEYS = PartitionSpec("devices"), PartitionSpec(), jax.random.split(KEY)


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("devices",))


def choices(agent, key, state, contexts, *_):
    return agent.select(key, state, contexts[0]), agent.select_batch(key, state, contexts)


def everything(agent, key, state, contexts, actions, rewards):
    state, env = agent.update_batch(state, contexts, actions, rewards), blobs().replace(per_arm=not agent.num_arms)
    return state, choices(agent, key, state, contexts), nj.rollout(key, agent, env, 5)[1]


def in_a_shard_map(mesh, program, agent, state):
    """Gives each device its own key and rows, and all of them one state."""

    def on_device(state, keys, *rows):
        return jax.tree.map(lambda x: x[None], program(agent, keys[0], state, *rows))

    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(WHOLE, *[SPLIT] * 4), out_specs=SPLIT)
    return jax.jit(mapped)(state, *jax.device_put((KEYS, *feedback(agent, 14)), NamedSharding(mesh, SPLIT)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "program"), [("lin", everything), ("epsilon-diagonal-logistic", choices)])
def test_each_device_of_a_shard_map_gets_what_it_would_alone(mesh, name, program):
    agent, state = AGENTS[name], trained(AGENTS[name], 0)
    halves = zip(KEYS, *(np.split(column, 2) for column in feedback(agent, 14)), strict=True)
    alone = stack([program(agent, key, state, *rows) for key, *rows in halves])
    assert_close(jax.device_get(in_a_shard_map(mesh, program, agent, state)), alone)


@pytest.mark.quick("neural")
@pytest.mark.parametrize("name", ["kernel-rbf", "neural", "paper"])
def test_the_other_means_and_widths_have_the_types_that_a_shard_map_wants(mesh, name):
    agent = AGENTS[name]
    state = jax.eval_shape(agent.init, KEY, feedback(agent, 1)[0][0])
    assert jax.eval_shape(lambda state: in_a_shard_map(mesh, everything, agent, state), state)[0].gamma.shape == (2,)


def test_a_batch_may_be_sharded_over_explicit_axes(mesh):
    agent, state, rows = AGENTS["lin"], trained(AGENTS["lin"]), feedback(AGENTS["lin"], 8)
    expected = agent.select_batch(KEY, state, rows[0]), agent.update_batch(state, *rows)
    sharded = jax.device_put(rows, NamedSharding(mesh, SPLIT))
    assert_close(agent.select_batch(KEY, state, sharded[0]), expected[0])
    assert_same(agent.init(jax.device_put(KEY, NamedSharding(mesh, WHOLE)), rows[0][0]), trained(agent, 0))
    logs = jax.device_put(feedback(agent, 560), NamedSharding(mesh, SPLIT))
    assert nj.offline.warm_start(agent, state, *logs).num_observations == 570
    with jax.set_mesh(mesh):
        assert_close(agent.update_batch(state, *sharded), expected[1])


def test_simulate_ignores_the_callers_mesh(mesh):
    expected = nj.simulate(KEY, AGENTS["lin"], blobs(), 30, 2)
    with jax.set_mesh(mesh):
        assert_same(nj.simulate(jax.random.key(0), AGENTS["lin"], blobs(), 30, 2), expected)
