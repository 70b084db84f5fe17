"""A batch is a matrix: block updates against float64, weights, waves, and experiments in batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import neuralucb_jax as nj
from tests.helpers import (
    AGENTS,
    ARMS,
    FEATURES,
    KEY,
    SMALL,
    assert_close,
    assert_same,
    blobs,
    equations,
    feedback,
    trained,
)


def rows_of(kind, rows, width, rng):
    x = rng.normal(size=(rows, width))
    if kind == "repeated":
        return 30 * x[rng.integers(3, size=rows)]
    return 100 * x[:, :1] * x[0] + 0.1 * x if kind == "collinear" else x


@pytest.mark.quick(".*-3-6-40", "plain-40-8-300", "collinear-1-20-300")
@pytest.mark.parametrize(("arms", "width", "rows"), [(3, 6, 9), (3, 6, 40), (1, 20, 300), (40, 8, 300), (7, 64, 300)])
@pytest.mark.parametrize("kind", ["plain", "repeated", "collinear"])
def test_a_block_is_the_weighted_ridge_regression_of_its_sound_and_valid_rows(kind, arms, width, rows):
    rng = np.random.default_rng(rows)
    x = rows_of(kind, 2 * rows, width, rng).astype("f")
    actions, valid = rng.integers(arms, size=2 * rows), rng.random(2 * rows) < 0.8
    rewards, weights = np.float32(x[:, 0] + rng.normal(size=2 * rows)), rng.lognormal(size=2 * rows).astype("f")
    rewards[1], weights[2], weights[3], actions[4], valid[1:5] = np.nan, -1, np.inf, arms, True
    taken = valid & ~np.isin(np.arange(2 * rows), [1, 2, 3, 4])
    for discount in (1.0, 0.99):
        agent = nj.LinUCB(arms, discount=discount)
        state = agent.init(KEY, x[0])
        for half in np.split(np.arange(2 * rows), 2):
            state = agent.update_batch(state, x[half], actions[half], rewards[half], valid[half], weights[half])
        assert (state.num_observations, state.num_rejected) == (taken.sum(), 4)
        w = np.where(taken, weights, 0) * discount ** (taken.sum() - np.cumsum(taken))
        for probe in (x[0], x[-1], np.ones(width, "f")):
            found = jax.device_get(agent.select(KEY, state, probe))
            for arm in range(arms):
                own = taken & (actions == arm)
                g = np.float64(x[own])
                solved = np.linalg.solve(np.eye(width) + g.T * w[own] @ g, probe)
                assert found.bonus[arm] == pytest.approx(np.sqrt(solved @ probe), rel=2e-3)
                mean = solved @ (g.T * w[own] @ rewards[own])
                assert found.mean[arm] == pytest.approx(mean, rel=2e-3, abs=0.02 * float(found.bonus[arm]))


@pytest.mark.parametrize("size", [1e6, 1e12])
def test_an_outlier_in_a_block_leaves_the_other_directions_as_they_were(size):
    agent, (x, _, rewards) = nj.LinUCB(1), feedback(AGENTS["lin"], 30)
    others, across = np.arange(30) != 7, np.float32([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]) / np.c_[[2**0.5, 1, 1]]
    x[7] = size, -size, 0, 0
    state, g = agent.update_batch(agent.init(KEY, x[0]), x, np.zeros(30, int), rewards), x[others] @ across.T
    found, inverse = jax.vmap(agent.select, (None, None, 0))(KEY, state, across), np.linalg.inv(np.eye(3) + g.T @ g)
    assert_close((found.mean[:, 0], found.bonus[:, 0] ** 2), (inverse @ g.T @ rewards[others], np.diag(inverse)), 1e-3)


@pytest.mark.parametrize("weight", [1e-3, 5e6])
def test_a_weight_may_be_a_fraction_or_millions(weight):
    agent, (x, _, rewards) = AGENTS["lin"], feedback(AGENTS["lin"], 40)
    state = agent.update_batch(agent.init(KEY, x[0]), x, np.zeros(40, int), rewards, weights=np.full(40, weight))
    z = np.eye(FEATURES) + weight * np.float64(x.T) @ x
    np.testing.assert_allclose(state.params[0], np.linalg.solve(z, weight * rewards @ np.float64(x)), rtol=2e-3)
    assert agent.uncertainty(state, x[0])[0] ** 2 == pytest.approx(np.linalg.solve(z, x[0]) @ x[0], rel=2e-3)


@pytest.mark.quick("neural")
@pytest.mark.parametrize("name", ["neural", "neural-dual", "kernel-rbf", "auto", "epsilon-diagonal-logistic"])
def test_a_weight_of_three_is_three_such_rows(name):
    agent, state = AGENTS[name], trained(AGENTS[name], 8)
    rows, weights = feedback(agent, 2, seed=1), np.array([3, 1])
    weighted = agent.observe_batch(state, *rows, weights=weights)
    repeated = agent.observe_batch(state, *(np.repeat(x, weights, axis=0) for x in rows))
    assert_close(*(agent.uncertainty(each, rows[0][0]) for each in (weighted, repeated)))
    assert_close(*(agent.select(KEY, each, rows[0][0]).mean for each in (weighted, repeated)), 0.02)
    assert (weighted.num_observations, repeated.num_observations) == (10, 12)


@pytest.mark.slow
def test_the_loss_and_the_scales_follow_the_weights():
    """A tenth of the rows pay 10 and have the weight 81, so the weighted mean is 9 and the plain one 1."""
    agent, rng = nj.NeuralUCB(1), np.random.default_rng(0)
    state, pays = agent.init(KEY, np.zeros(2, "f")), np.arange(100) % 10 == 0
    for _ in range(20):
        x = rng.normal(size=(100, 2)).astype("f")
        state = agent.update_batch(state, x, np.zeros(100, int), 10.0 * pays, weights=np.where(pays, 81.0, 1.0))
    assert state.learner.scales.rewards.center == pytest.approx(9, abs=0.05)
    assert agent.select_batch(KEY, agent.train(state, 400), x).mean.mean() == pytest.approx(9, abs=0.3)


def test_rows_of_the_weight_0_leave_the_scales_and_the_optimiser_as_they_were():
    agent, rng = nj.NeuralUCB(1), np.random.default_rng(0)
    x, zeros, counts = rng.normal(size=(100, 2)).astype("f"), np.zeros(100, int), np.arange(100) % 3 == 0
    state = agent.update_batch(agent.init(KEY, x[0]), x, zeros, x[:, 0], weights=np.zeros(100))
    assert optax.tree.max(optax.tree.get(state.learner.trainer.tree.trainer, "nu")) < 1
    for _ in range(10):
        state = agent.update_batch(state, x, zeros, counts * (100 + x[:, 0]), weights=1.0 * counts)
    assert state.learner.scales.rewards.floor == pytest.approx(100 + x[counts, 0].min())


def test_the_mean_weight_follows_a_batch_that_replaces_the_whole_buffer():
    agent, rows = AGENTS["neural"], feedback(AGENTS["neural"], 40)
    heavy = agent.observe_batch(trained(agent, 0), *rows, weights=np.full(40, 1e6))
    assert agent.observe_batch(heavy, *rows).learner.replay.mean_weight == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("agent", [nj.LinUCB(7), nj.NeuralUCB(7), nj.Auto(7)], ids=["lin", "neural", "auto"])
def test_no_step_of_a_large_batch_walks_its_rows(agent):
    def step(state, x):
        return agent.update_batch(state, x, agent.select_batch(KEY, state, x).action, x[:, 0])

    x = jax.ShapeDtypeStruct((4096, 10), np.float32)
    steps = equations(jax.make_jaxpr(step)(jax.eval_shape(agent.init, KEY, np.zeros(10, "f")), x))
    assert 1 < max(step.params["length"] for step in steps if step.primitive.name == "scan") <= 128


@pytest.mark.quick("lin")
@pytest.mark.parametrize("agent", [nj.LinUCB(6), nj.NeuralUCB(6), nj.Auto(6)], ids=["lin", "neural", "auto"])
def test_a_fresh_batch_of_equal_rows_spreads_over_the_arms(agent):
    x = np.ones((240, FEATURES), "f")
    assert np.bincount(agent.select_batch(KEY, agent.init(KEY, x[0]), x).action, minlength=6).min() >= 20


def test_a_wave_has_the_bonuses_and_the_propensities_that_the_earlier_picks_leave():
    agent, x = nj.LinUCB(ARMS, rule=nj.rules.UCB(0.3)), feedback(AGENTS["lin"], 40)[0]
    state = trained(agent)
    batch = agent.select_batch(KEY, state, x)
    for wave in np.arange(40).reshape(4, 10):
        for row in wave:
            assert_close(batch.bonus[row], agent.select(KEY, state, x[row]).bonus)
            assert batch.propensity[row] == pytest.approx(agent.probabilities(state, x[row])[batch.action[row]])
        expected = batch.mean[wave, batch.action[wave]]  # which leaves the means as they are
        state = agent.observe_batch(state, x[wave], batch.action[wave], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lin", "neural"])
def test_a_rollout_in_batches_calls_the_batch_methods_and_ends_on_a_short_batch(name):
    agent, env, (init, instance, draws, decisions) = AGENTS[name], blobs(), jax.random.split(KEY, 4)
    drawn = jax.vmap(lambda t: env.draw(jax.random.fold_in(draws, t), env.init(instance), t))(jnp.arange(36))
    state, actions = agent.init(init, drawn.context[0]), []
    for rows in np.arange(36).reshape(3, 12):
        x, valid = drawn.context[rows], rows < 29
        picks = agent.select_batch(jax.random.fold_in(decisions, rows[0]), state, x).action
        state = agent.update_batch(state, x, picks, drawn.rewards[rows, picks], valid)
        actions += picks[valid].tolist()
    final, trace = nj.rollout(KEY, agent, env, 29, batch=12)
    assert trace.actions.tolist() == actions and (final.num_observations, final.num_rejected) == (29, 0)
    assert_close(final, state)


def test_simulate_and_compare_play_the_batches_of_rollout_across_chunks():
    agent, env = AGENTS["lin"], blobs()
    expected = nj.rollout(jax.random.split(KEY)[1], agent, env, 1100, batch=7)[1]
    assert_same(nj.simulate(KEY, agent, env, 1100, 2, batch=7).actions[1], np.asarray(expected.actions))
    found = nj.compare(KEY, {"a": agent}, {"t": env}, 1100, 2, batch=7).traces["t"]["a"]
    assert_same(found.actions[1], np.asarray(expected.actions))


def test_an_agent_without_batch_methods_learns_only_after_each_batch():
    class Counting(nj.LinUCB):
        def select(self, key, state, context, mask=None):
            return super().select(key, state, context, jnp.arange(ARMS) == state.num_observations % ARMS)

    assert nj.rollout(KEY, Counting(ARMS), blobs(), 10, batch=4)[1].actions.tolist() == [0] * 4 + [1] * 4 + [2] * 2

    class Twice(nj.LinUCB):
        def update(self, state, *row):
            return super().update(super().update(state, *row), *row)

    assert nj.rollout(KEY, Twice(ARMS), blobs(), 10, batch=4)[0].num_observations == 20


@pytest.mark.slow
@pytest.mark.parametrize(("covariance", "discount"), [("full", 0.99), ("dual", 1.0)])
def test_rounds_among_their_own_inner_products_are_those_of_select_and_update(covariance, discount):
    class ByHand(nj.NeuralUCB):
        def update(self, *arguments):
            return super().update(*arguments)

    settings = SMALL | {"network": nj.networks.MLP((20,)), "train_every": 10, "buffer_size": 40}  # 163 weights
    agents = [kind(ARMS, covariance=covariance, discount=discount, **settings) for kind in (nj.NeuralUCB, ByHand)]
    (fast, trace), (plain, expected) = (nj.rollout(KEY, agent, blobs(), 65) for agent in agents)
    assert_same(trace.actions, expected.actions)
    assert_close(*(agents[0].select(KEY, state, np.ones(FEATURES, "f")) for state in (fast, plain)))
