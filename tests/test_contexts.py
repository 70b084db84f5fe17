"""Contexts that are pytrees, with categories and candidates."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax.training.regression import regressors
from tests.helpers import AGENTS, ARMS, KEY, SMALL, assert_close, assert_same, equations, feedback, shaped

Pair = collections.namedtuple("Pair", "x y")


def first(batch):
    return jax.tree.map(lambda x: x[0], batch)


def test_linucb_on_candidates_matches_a_float64_solve_on_the_crossed_features():
    rng = np.random.default_rng(0)
    age, country, price = rng.normal(size=31), rng.integers(3, size=31), rng.normal(size=(31, 5))
    tags, actions, rewards = rng.integers(4, size=(31, 5, 2)), rng.integers(5, size=30), rng.normal(size=30)
    offers = nj.Candidates({"age": age, "country": nj.Category(country, 3)}, [price, nj.Category(tags, 4)])
    agent, last = nj.LinUCB(), jax.tree.map(lambda x: x[30], offers)
    state = agent.update_batch(agent.init(KEY, last), jax.tree.map(lambda x: x[:30], offers), actions, rewards)

    shared = np.c_[np.ones(31), age, np.eye(3)[country]]
    arms = np.concatenate([price[..., None], np.eye(4)[tags].sum(axis=2)], axis=-1)
    g = np.einsum("tai,tj->taij", arms, shared).reshape(31, 5, -1)
    played = g[np.arange(30), actions]
    inverse, decision = np.linalg.inv(np.eye(25) + played.T @ played), agent.select(KEY, state, last)
    assert_close(decision.mean, g[30] @ inverse @ played.T @ rewards)
    assert_close(decision.bonus, np.sqrt(np.sum(g[30] @ inverse * g[30], axis=1)))


@pytest.mark.slow
def test_a_network_on_candidates_equals_one_on_the_same_numbers_joined_by_hand():
    agent, (arms, actions, rewards) = nj.NeuralUCB(normalize=False, **SMALL), feedback(nj.LinUCB(), 12)
    shared = np.random.default_rng(1).normal(size=(12, 5)).astype("f")
    tiled = np.concatenate([np.repeat(shared[:, None], ARMS, axis=1), arms], axis=-1)
    decisions = [
        agent.select(KEY, agent.update_batch(agent.init(KEY, first(x)), x, actions, rewards), first(x))
        for x in (nj.Candidates(shared, arms), tiled)
    ]
    assert_close(*decisions)


def test_the_shared_part_goes_through_the_first_layer_once():
    agent, offer = nj.NeuralUCB(), nj.Candidates(np.ones(384, "f"), np.ones((500, 16), "f"))
    program = jax.make_jaxpr(agent.select)(KEY, jax.eval_shape(agent.init, KEY, offer), offer)
    operands = [v.aval.shape for e in equations(program) if e.primitive.name == "dot_general" for v in e.invars]
    assert (1, 400) in operands
    assert not [shape for shape in operands if 500 in shape and {384, 400} & set(shape)]


def test_late_feedback_needs_only_the_played_candidate():
    agent = AGENTS["lin-candidates"]
    offer = shaped(agent, feedback(agent, 1)[0][0])
    state, alone = agent.init(KEY, offer), offer.replace(arms=jax.tree.map(lambda x: x[2:], offer.arms))
    assert_same(agent.update(state, alone, 0, 1.0), agent.update(state, offer, 2, 1.0))


@pytest.mark.parametrize("index", [-1, 3, 2**32, np.uint64(2**63), jnp.uint32(2**31)])
def test_an_index_outside_its_size_is_a_bad_context(index):
    agent, good, bad = nj.LinUCB(2), nj.Category(2, size=3), nj.Category(index, size=3)
    state = agent.init(KEY, good)
    assert (agent.select(KEY, state, bad).action, agent.update(state, bad, 0, 1.0).num_rejected) == (-1, 1)
    assert agent.update(state, good, 0, 1.0).params.tolist() == [[0, 0, pytest.approx(0.5)], [0, 0, 0]]


def test_a_list_or_a_tuple_that_makes_an_array_is_one():
    agent, x = nj.LinUCB(2), np.float32([[1, 2], [3, 4]])
    state = agent.init(KEY, (0, 0))
    expected = agent.update_batch(state, x, [0, 1], [1, 1])
    for batch in (x.tolist(), tuple(x), Pair(*x.T), [Pair(*row) for row in x]):
        assert_close(agent.update_batch(state, batch, [0, 1], [1, 1]), expected)
    nested = agent.update_batch(agent.init(KEY, {"x": [0, 0]}), {"x": x.tolist()}, [0, 1], [1, 1])
    assert_close(nested.params, expected.params)
    rows = [{"x": tuple(row)} for row in x.tolist()]
    stacked = agent.update_batch(agent.init(KEY, rows[0]), jax.tree.map(lambda *x: np.array(x), *rows), [0, 1], [1, 1])
    assert_close(stacked.params, expected.params)
    assert nj.envs.Table([range(4)] * 3, np.ones((3, 2))).contexts.shape == (3, 4)
    with pytest.raises(ValueError, match="must be an array of real numbers"):
        agent.init(KEY, [1.0, None])


def test_a_tuple_of_arrays_within_a_context_holds_fields():
    agent, offer = nj.LinUCB(), nj.Candidates(None, (np.arange(5.0), np.ones(5)))
    assert_close(agent.gradients(agent.init(KEY, offer), offer), np.transpose(offer.arms))


def test_a_users_network_gets_standard_numbers_and_int32_indices_for_one_arm():
    seen = []

    class Network(nn.Module):
        @nn.compact
        def __call__(self, offer):
            seen.append(jax.tree.map(lambda x: (x.shape, x.dtype), offer))
            # Its mean is the input, as long as θ stays 0.
            return offer.arms["count"] + self.param("θ", nn.initializers.zeros, ()) + offer.shared % 1000

    agent = nj.NeuralUCB(network=Network(), learning_rate=0, buffer_size=16)
    offers = nj.Candidates(nj.Category(np.full(10, 40_007), 50_000), {"count": np.tile([100, 300], (10, 1))})
    state = agent.update_batch(agent.init(KEY, first(offers)), offers, np.arange(10) % 2, np.arange(10) % 2 * 2.0 - 1)
    assert seen[-1] == nj.Candidates(((), np.int32), {"count": ((), np.float32)})
    assert_close(agent.select(KEY, state, first(offers)).mean, np.array([6, 8]), 0.01)


def test_auto_takes_a_context_of_any_width():
    user = {"age": 35.0, "text": np.ones(3000), "id": nj.Category(7, size=10**9)}
    offer = nj.Candidates(user, {"text": np.ones((5, 384)), "item": nj.Category(np.arange(5), size=2_000)})
    state = jax.eval_shape(nj.Auto().init, KEY, offer)
    assert state.params[0].size <= 1024
    kept = regressors(nj.Candidates({"a": jnp.zeros((1, 9000)), "z": jnp.ones(1)}, jnp.ones((1, 2))), 1, "f")
    assert kept.sum() == 2 * 3  # the 1 and the small field stay, and are crossed with the arm's three


def users(seed, rounds, active):
    """Each of some scattered ids has a best arm of its own."""
    rng = np.random.default_rng(seed)
    ids, best, who = (
        rng.choice(50_000, active, replace=False),
        rng.integers(4, size=active),
        rng.integers(active, size=rounds),
    )
    return nj.envs.Table({"id": nj.Category(ids[who], 50_000)}, np.eye(4)[best[who]])


@pytest.mark.slow
def test_it_learns_the_best_arm_of_each_id_and_moves_no_other_row():
    for seed in range(3):
        env = users(seed, 5000, 100)
        state, trace = nj.rollout(jax.random.key(seed), nj.NeuralUCB(4), env, 5000)
        assert trace.rewards[-500:].mean() > 0.9
    (table,) = (leaf for leaf in jax.tree.leaves(state.params) if len(leaf) == 50_000)
    assert np.flatnonzero(np.any(table, axis=(1, 2))).tolist() == np.unique(env.contexts["id"].index).tolist()
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 10e6
    seen, unseen = (
        nj.NeuralUCB(4).select(KEY, state, {"id": nj.Category(i, 50_000)}) for i in (env.contexts["id"].index[0], 1)
    )
    assert unseen.bonus.min() > 2 * seen.bonus[seen.action]


@pytest.mark.slow
def test_every_row_of_a_large_batch_reaches_the_tables():
    agent, ids = nj.NeuralUCB(2, train_every=1000), nj.Category(np.arange(1000), 1000)
    state = agent.update_batch(agent.init(KEY, first(ids)), ids, np.zeros(1000, int), np.arange(1000) % 2)
    assert np.any(state.params["embeddings"][0], axis=(1, 2)).all()


class Newcomer(nj.envs.Environment):
    """Offers 10 items, and one more from round 1,500 on."""

    quality: float

    def draw(self, key, instance, t):
        expected, items = jnp.append(jnp.linspace(0.2, 0.6, 10), self.quality), nj.Category(np.arange(11) * 7, 2_000)
        rewards = expected + 0.2 * jax.random.normal(key, (11,))
        return nj.envs.Round(nj.Candidates(None, items), expected, rewards, (jnp.arange(11) < 10) | (t >= 1500))


@pytest.mark.slow
def test_a_new_item_is_tried_and_then_kept_only_if_it_is_good():
    agent, offer = nj.NeuralUCB(), Newcomer(0.0).draw(KEY, None, 0).context
    for key in jax.random.split(KEY, 3):
        state = nj.rollout(key, agent, Newcomer(0.0), 1500, state=agent.init(key, offer))[0]
        bonus = agent.select(key, state, offer).bonus
        assert bonus[10] > 2 * bonus[9]
        good, bad = (nj.rollout(key, agent, Newcomer(q), 1500, state=state, start=1500)[1].actions for q in (0.8, 0.1))
        assert (good[500:] == 10).mean() > 0.8 and (bad[500:] == 10).mean() < 0.05


def test_logs_of_records_give_a_policy_and_its_value():
    env, rng, agent = users(0, 4000, 50), np.random.default_rng(0), nj.NeuralUCB(4)
    contexts, actions = {"id": nj.Category(np.asarray(env.contexts["id"].index), 50_000)}, rng.integers(4, size=4000)
    logs = contexts, actions, np.asarray(env.expected_rewards)[np.arange(4000), actions] + rng.normal(0, 0.1, 4000)
    state = nj.offline.warm_start(agent, agent.init(KEY, first(contexts)), *jax.tree.map(lambda x: x[:2000], logs))
    estimate = nj.offline.evaluate(agent, state, *jax.tree.map(lambda x: x[2000:], logs), np.full(2000, 0.25))
    assert estimate.value == pytest.approx(1, abs=0.05)


def test_simulate_and_replay_take_candidates():
    agent, (x, actions, _) = nj.LinUCB(), feedback(nj.LinUCB(), 600)
    expected = x[:, :, 0] * np.sign(x[:, :1, 1])
    offers = nj.Candidates(nj.Category(1 * (x[:, 0, 1] > 0), 2), x[:, :, 0])
    assert nj.simulate(KEY, agent, nj.envs.Table(offers, expected), 100, 2).regret[:, 50:].mean() < 0.01
    logs = offers, actions, expected[np.arange(600), actions], np.full(600, 1 / 3)
    estimate = nj.offline.evaluate(agent, agent.init(KEY, first(offers)), *logs, method="replay")
    assert estimate.value == pytest.approx(expected.max(axis=1).mean(), abs=3 * estimate.stderr)
