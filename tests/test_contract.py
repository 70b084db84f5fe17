"""What holds for every agent. What the shared steps of a round decide is tested on a few assemblies."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from hypothesis import given
from hypothesis import strategies as st

import neuralucb_jax as nj
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, assert_close, assert_same, feedback, shaped, stack, trained


def over(*names):
    return pytest.mark.parametrize("name", names)


every_agent = over(*AGENTS)
# Between them, these have every learner, form of Z, loss and kind of context.
PARTS = "lin-ts-discount", "kernel-records", "neural-dual", "ntk-full", "epsilon-diagonal-logistic"
PARTS += "ensemble-square-cb", "authors", "blend", "auto-candidates"
each_part, assemblies = over(*PARTS), over("lin", "kernel-rbf", "neural")

ROUNDS = 22  # several trainings, and more than the buffers hold


class Coins(nj.envs.Environment):
    """Rewards from 0 to 1, and a mask that is now and then empty."""

    shared: bool = struct.field(pytree_node=False)
    kind: type = struct.field(pytree_node=False)

    def draw(self, key, instance, t):
        noise = jax.random.normal(key, (ARMS + 1, FEATURES))
        rewards = jax.nn.sigmoid(noise[:ARMS, 0])
        mask = (noise[ARMS, :ARMS] > -1) & (t != 5)
        return nj.envs.Round(shaped(self.kind, noise[0] if self.shared else noise[:ARMS]), rewards, rewards, mask)


def env_of(agent):
    return Coins(agent.num_arms is not None, type(agent))


def step(agent, state, key, drawn):
    decision = agent.select(key, state, drawn.context, drawn.mask)
    return agent.update(state, drawn.context, decision.action, drawn.rewards[decision.action]), decision


@functools.cache
def by_hand(name, seed=0):
    """Plays as `rollout` says it does. Returns each round's state, key, draw and decision, and the last state."""
    agent, (init, _, draws, decisions) = AGENTS[name], jax.random.split(jax.random.key(seed), 4)
    drawn = [env_of(agent).draw(jax.random.fold_in(draws, t), None, t) for t in range(ROUNDS)]
    state, rounds = agent.init(init, drawn[0].context), []
    for t in range(ROUNDS):
        before = state, jax.random.fold_in(decisions, t), drawn[t]
        state, decision = step(agent, *before)
        rounds.append((*before, decision))
    return rounds, state


def stack_keyed(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@pytest.mark.slow
@over("lin", "neural")
def test_jit_equals_eager(name):
    rounds, _ = by_hand(name)
    with jax.disable_jit():
        eager = step(AGENTS[name], *rounds[3][:3])  # the round that trains
    assert_close(eager, (rounds[4][0], rounds[3][3]))


@assemblies
@pytest.mark.quick("lin", "neural")
def test_scan_equals_python_stepping(name):
    rounds, final = by_hand(name)
    inputs = stack_keyed([one[1:3] for one in rounds])
    scanned = jax.lax.scan(lambda state, x: step(AGENTS[name], state, *x), rounds[0][0], inputs)
    assert_close(scanned, (final, stack([one[3] for one in rounds])))


@over("lin", "kernel-rbf", "blend")
@pytest.mark.quick("lin")
def test_vmap_equals_a_loop_even_when_only_some_members_train(name):
    rounds, _ = by_hand(name)
    agents = stack([AGENTS[name].replace(exploration=e) for e in np.linspace(0.1, 2, ROUNDS)])
    looped = [step(jax.tree.map(lambda x, t=t: x[t].item(), agents), *rounds[t][:3]) for t in range(ROUNDS)]
    assert_close(jax.vmap(step)(agents, *stack_keyed([one[:3] for one in rounds])), stack(looped))


@over(*PARTS, "lin-per-arm-radius", "neural", "paper")
@pytest.mark.quick("lin-ts-discount", "neural")
def test_rollout_equals_select_and_update_by_hand(name):
    rounds, final = by_hand(name)
    state, trace = nj.rollout(KEY, AGENTS[name], env_of(AGENTS[name]), ROUNDS)
    assert trace.actions.tolist() == [int(one[3].action) for one in rounds]
    assert trace.actions[5] == -1
    assert_close(state, final)


@assemblies
@pytest.mark.quick("lin", "neural")
def test_a_changed_number_does_not_retrace(name):
    agent, inputs, traces = AGENTS[name], by_hand(name)[0][9][:3], []
    counted = jax.jit(
        lambda agent, state, key, drawn: traces.append(1) or agent.select(key, state, drawn.context).bonus
    )
    changes = {"exploration": agent.exploration / 100, "discount": np.float32(0.5), "regularization": 3}
    assert (counted(agent.replace(**changes), *inputs) < counted(agent, *inputs)).all()
    counted(agent, by_hand(name)[0][0][0], *inputs[1:])
    assert len(traces) == 1


@assemblies
@pytest.mark.quick("lin", "neural")
def test_update_leaves_its_input_untouched_unless_it_is_donated(name):
    agent = AGENTS[name]
    context, action, reward = (column[0] for column in feedback(agent, 1))
    state = agent.init(KEY, context := shaped(agent, context))
    before = jax.tree.map(np.array, jax.tree.map(jnp.copy, state))
    expected = agent.update(state, context, action, reward)
    assert_same(jax.tree.map(jnp.copy, state), before)
    donated = jax.jit(agent.update, donate_argnums=0)
    state = donated(old := state, context, action, reward)
    assert old.gamma.is_deleted()
    assert_close(state, expected)
    assert donated(state, context, action, reward).num_observations == 2


def everything(agent, key, contexts, actions, rewards):
    with jax.numpy_dtype_promotion("standard"):
        context, contexts = shaped(agent, contexts[0]), shaped(agent, contexts)
    start = agent.init(key, context)
    state = agent.train(agent.update_batch(start, contexts, actions, rewards), 2)
    choices = agent.select_batch(key, state, contexts), agent.select_top(key, state, context, 2)
    return start, state, choices, agent.probabilities(state, context), nj.rollout(key, agent, env_of(agent), 3)


@pytest.mark.quick("lin-ts-discount-.*", "neural-.*-float64")
@pytest.mark.parametrize(
    ("name", "x64", "dtype"),
    [
        *((name, True, np.float32) for name in PARTS),  # where any constant could widen the state
        *((name, True, np.float64) for name in ("lin-ts-discount", "kernel-rbf", "neural")),
        ("lin-ts-discount", False, np.float32),
    ],
)
def test_strict_promotion_and_x64_keep_the_dtype_of_the_context(name, x64, dtype):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        start, state, *answers, _ = jax.eval_shape(
            everything, AGENTS[name], KEY, *feedback(AGENTS[name], 5, dtype=dtype)
        )
    assert start == state
    assert {leaf.dtype for leaf in jax.tree.leaves((state, answers)) if leaf.dtype.kind == "f"} == {np.dtype(dtype)}


@assemblies
@pytest.mark.quick("lin")
def test_float32_follows_float64(name):
    agent, (rounds, _) = AGENTS[name], by_hand(name)
    state = rounds[7][0]
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = jax.tree.map(lambda x: np.asarray(x, float if x.dtype.kind == "f" else None), state)
        for t in range(7, 11):
            state = agent.update(
                state, rounds[t][2].context, rounds[t][3].action, rounds[t][2].rewards[rounds[t][3].action]
            )
        assert state.gamma.dtype == np.float64
    assert_close(state, rounds[11][0])


@each_part
@pytest.mark.quick("lin-ts-discount", "blend")
def test_it_lowers_for_accelerators_without_callbacks_or_float64_and_keeps_z_at_full_precision(name):
    agent, (state, key, drawn, _) = AGENTS[name], by_hand(name)[0][0]
    both = jax.jit(lambda state: (step(agent, state, key, drawn), nj.rollout(key, agent, env_of(agent), 50)))
    flat = jax.jit(lambda leaves: jax.tree.leaves(both(jax.tree.structure(state).unflatten(leaves))))
    text = jax.export.export(flat, platforms=["cuda", "tpu"])(jax.tree.leaves(state)).mlir_module()
    rounded = [product for product in re.findall(r"stablehlo\.dot_general.*", text) if "HIGHEST" not in product]
    assert "precision = [HIGHEST, HIGHEST]" in text
    assert bool(rounded) == (not name.startswith(("lin", "kernel")))  # test_networks looks at which those are
    assert not re.search(r"custom_call @\w*callback|f64>", text)


@every_agent
@pytest.mark.quick("lin", "kernel-rbf", "neural", "paper", "auto", "lin-candidates")
def test_bad_feedback_changes_nothing_but_the_count(name):
    agent, state = AGENTS[name], trained(AGENTS[name], 3)
    x, arm, reward = (column[0] for column in feedback(agent, 1))
    bad = [(x * wild, arm, reward) for wild in np.float32([np.nan, np.inf, 1e30])]
    bad += [(x, wild, reward) for wild in np.int32([-1, ARMS])] + [
        (x, arm, r) for r in np.float32([np.nan, -np.inf, 1e30])
    ]
    bad += [(x, arm, np.float32(1.5))] * ("logistic" in name or name in ("blend", "auto-candidates"))
    for context, *rest in bad:
        assert_same(agent.update(state, shaped(agent, context), *rest), state.replace(num_rejected=np.int32(1)))


@every_agent
@pytest.mark.quick("lin", "kernel-rbf", "neural", "paper", "auto", "lin-candidates")
def test_select_never_plays_a_masked_or_broken_arm(name):
    agent, state = AGENTS[name], trained(AGENTS[name])
    context = feedback(agent, 1)[0][0]
    for arm in range(ARMS):
        decision = agent.select(KEY, state, shaped(agent, context), np.arange(ARMS) == arm)
        assert (decision.action, decision.propensity) == (arm, pytest.approx(1))
    context[0] = np.nan
    decision = agent.select(KEY, state, shaped(agent, context), np.arange(ARMS) == 0)
    assert (decision.action, decision.propensity) == (-1, 0)


@over("lin", "kernel-rbf", "neural", "neural-dual", "paper", "ensemble-square-cb", "blend", "auto-candidates")
@pytest.mark.quick("lin", "kernel-rbf", "neural")
def test_a_batch_equals_its_valid_rows_one_by_one(name):
    agent = AGENTS[name]
    columns, valid = feedback(agent, 7, seed=3), np.isin(np.arange(7), [0, 2, 3, 6])
    columns[0][1] = np.nan
    state = start = trained(agent, 16 if name != "paper" else 0)
    if name == "paper":  # it trains after every row
        valid[1:] = False
    for context, *rest in zip(*(column[valid] for column in columns), strict=True):
        state = agent.update(state, shaped(agent, context), *rest)
    batched = agent.update_batch(start, shaped(agent, columns[0]), *columns[1:], valid)
    probe = shaped(agent, columns[0][0]), np.ones(ARMS, bool)
    assert (batched.num_observations, batched.num_rejected) == (state.num_observations, 0)
    assert_close(agent.select(KEY, batched, *probe), agent.select(KEY, state, *probe))


@over("lin", "kernel-rbf", "neural", "paper", "blend", "auto-candidates")
@pytest.mark.quick("lin", "kernel-rbf", "neural")
@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.sampled_from([np.nan, np.inf, 0, 1e-30, 1e6, -1e12, 1e17, 3e38])), max_size=12
    )
)
def test_no_input_leaves_a_state_that_cannot_go_on(name, damage):
    agent, state, everywhere = AGENTS[name], trained(AGENTS[name], len(damage) % 3), np.ones(7, bool)
    for seed, (where, value) in enumerate(damage):
        contexts, actions, rewards = feedback(agent, 7, seed)
        target = (contexts, rewards)[where % 2].reshape(-1)
        target[where % len(target) :: 1 + where % 5] = value
        state = agent.update_batch(state, shaped(agent, contexts), actions, rewards, np.arange(7) != where % 9)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    count = state.num_observations
    for seed in range(4):
        contexts, *rest = feedback(agent, 7, seed)
        state = agent.update_batch(state, shaped(agent, contexts), *rest, everywhere)
    decision = agent.select(KEY, state, shaped(agent, feedback(agent, 1)[0][0]), everywhere[:ARMS])
    assert state.num_observations == count + 28
    assert decision.action >= 0 and np.isfinite(decision.mean).all() and (decision.bonus >= 0).all()
