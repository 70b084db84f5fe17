"""The agents against float64 NumPy, written from the equations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import neuralucb_jax as nj
from neuralucb_jax.networks import MLP, NTKMLP
from tests.helpers import ARMS, FEATURES, KEY, SMALL, assert_close, feedback, trained


def variances(z, vectors):
    return np.sum(vectors * np.linalg.solve(z, vectors.T).T, axis=1)


@pytest.mark.quick("full-None-1")
@pytest.mark.parametrize(
    ("covariance", "num_arms", "discount"),
    [
        ("full", None, 1),
        ("dual", None, 0.98),
        ("diagonal", ARMS, 0.98),
    ],
)
def test_bonus_matches_a_float64_solve_through_trainings(covariance, num_arms, discount):
    settings = {**SMALL, "buffer_size": 300, "network": MLP((8, 6)), "discount": discount}
    agent = nj.NeuralUCB(num_arms, covariance=covariance, regularization=0.3, exploration=0.7, **settings)
    contexts, _, rewards = feedback(agent, 300)
    state, total = agent.init(KEY, contexts[0]), 0
    first = state.params
    for context, reward in zip(contexts, 5 * rewards, strict=True):
        g, decision = np.asarray(agent.gradients(state, context), float), agent.select(KEY, state, context)
        z = 0.3 * np.eye(g.shape[1]) + total
        widths = np.sqrt(variances(np.diag(np.diag(z)) if covariance == "diagonal" else z, g))
        ratios = decision.bonus / (0.7 * state.gamma * widths)  # a discount fades Z lazily
        assert (0.999 if discount == 1 else 0.964) < ratios.min() <= ratios.max() < 1.001
        total = discount * total + np.outer(g[decision.action], g[decision.action])
        state = agent.update(state, context, decision.action, reward)
    assert np.abs(ravel_pytree(state.params)[0] - ravel_pytree(first)[0]).max() > 0.05


@pytest.mark.parametrize(("num_arms", "discount"), [(ARMS, 1.0), (20, 0.98)])
def test_after_a_refit_the_last_layers_z_sums_todays_gradients_and_each_reward_is_a_kalman_step(num_arms, discount):
    settings = {**SMALL, "buffer_size": 300, "normalize": False, "discount": discount}
    agent, (contexts, actions, rewards) = nj.NeuralUCB(num_arms, **settings), feedback(nj.LinUCB(ARMS), 130)
    trained = agent.update_batch(agent.init(KEY, contexts[0]), contexts[:60], actions[:60], rewards[:60])
    seen = agent.observe_batch(trained, contexts[60:120], actions[60:120], rewards[60:120])
    state = agent.replace(learning_rate=0).train(seen)  # half of its rows are new, so it refits
    every = np.float64(jax.vmap(agent.gradients, (None, 0))(state, contexts))
    g, start = every[np.arange(130), actions], agent.select(KEY, state, contexts[0]).mean
    errors = rewards - jax.vmap(agent.select, (None, None, 0))(KEY, state, contexts).mean[np.arange(130), actions]
    old = g[:120].T * discount ** np.arange(120)[::-1] @ g[:120]
    ridge = agent.regularization * np.eye(g.shape[1])
    assert_close(agent.uncertainty(state, contexts[0]) ** 2, variances(ridge + old, every[0]))
    state, z = (
        agent.observe_batch(state, contexts[120:], actions[120:], rewards[120:]),
        ridge + old + g[120:].T @ g[120:],
    )
    assert_close(agent.uncertainty(state, contexts[0]) ** 2, variances(z, every[0]))
    assert_close(
        agent.select(KEY, state, contexts[0]).mean - start, every[0] @ np.linalg.solve(z, errors[120:] @ g[120:])
    )


def test_the_last_layers_gradient_off_the_activations_equals_vmap_of_grad():
    network, x = MLP((5, 6), num_outputs=ARMS), np.float32([0.3, -1, 0.5, 1])
    agent = nj.NeuralUCB(ARMS, network=network, normalize=False)
    state = agent.init(KEY, x)
    head = jax.vmap(jax.grad(lambda p, arm: network.apply(p, x)[arm]), (None, 0))(state.params, jnp.arange(ARMS))
    bias, kernel = (head["params"]["Dense_2"][name] for name in ("bias", "kernel"))
    assert_close(agent.gradients(state, x), np.concatenate([bias[:, None], kernel], 1).mT.reshape(ARMS, -1), 1e-6)


@pytest.mark.parametrize(("num_arms", "discount"), [(None, 1), (ARMS, 1), (ARMS, 0.97)])
def test_linucb_makes_the_choices_of_numpy(num_arms, discount):
    agent = nj.LinUCB(num_arms, exploration=0.8, regularization=4, discount=discount)
    contexts, _, noise = feedback(agent, 400)
    state, size = agent.init(KEY, contexts[0]), FEATURES * (num_arms or 1)
    total, target, truth = np.zeros((size, size)), np.zeros(size), np.linspace(-3, 5, size)
    for context, error in zip(contexts, noise, strict=True):
        x, z = np.kron(np.eye(ARMS), context) if num_arms else context.astype(float), 4 * np.eye(size) + total
        mean, bonus = x @ np.linalg.solve(z, target), 0.8 * np.sqrt(variances(z, x))
        decision = agent.select(KEY, state, context)
        assert_close((decision.mean, decision.bonus), (mean, bonus), 1e-3)
        assert (mean + bonus)[decision.action] == pytest.approx(max(mean + bonus), abs=1e-9)
        played = x[decision.action]
        reward = played @ truth + error
        total, target = discount * total + np.outer(played, played), discount * target + reward * played
        state = agent.update(state, context, decision.action, reward)


def test_wide_blocks_updated_one_by_one_match_ridge_regression():
    agent, x = nj.LinUCB(2), np.random.default_rng(0).normal(size=(30, 100))
    state = agent.init(KEY, x[0])
    for t, row in enumerate(x):
        state = agent.update(state, row, t % 3 - 1, row[0])  # every third action is out of range
    assert_close(state.params[1], np.linalg.solve(np.eye(100) + x[2::3].T @ x[2::3], x[2::3].T @ x[2::3, 0]), 1e-4)


@pytest.mark.slow
def test_a_million_nearly_collinear_updates_keep_the_variance_within_a_percent():
    rng, agent = np.random.default_rng(0), nj.LinUCB(regularization=1e-3)
    x = (rng.normal(size=(10**6, 1)) * rng.normal(size=6) + 1e-2 * rng.normal(size=(10**6, 6))).astype("f")

    def step(state, row):
        return agent.update(state, row[None], 0, 1.0), agent.select(KEY, state, row[None]).bonus[0]

    state, bonuses = jax.lax.scan(step, agent.init(KEY, x[:1]), x)
    probes, z = np.concatenate([x[:20], rng.normal(size=(20, 6))]), 1e-3 * np.eye(6) + x.T.astype(float) @ x
    np.testing.assert_allclose(agent.select(KEY, state, probes).bonus ** 2, variances(z, probes), rtol=0.01)
    assert (bonuses > 0).all()


@pytest.mark.quick("network[01]")
@pytest.mark.parametrize(
    "network", [MLP((5, 6), num_outputs=ARMS), NTKMLP(6, 3, True, True, ARMS), MLP((), num_outputs=ARMS)]
)
def test_factored_gradients_equal_vmap_of_grad(network):
    agent = nj.NeuralUCB(ARMS, network=network, covariance="diagonal", normalize=False)
    x = feedback(agent, 1)[0][0]
    state = agent.init(KEY, x)
    plain = jax.vmap(lambda arm: ravel_pytree(jax.grad(lambda p: network.apply(p, x)[arm])(state.params))[0])
    assert_close(agent.gradients(state, x), plain(jnp.arange(ARMS)) / np.sqrt(getattr(network, "width", 1)), 1e-5)
    assert_close(agent.select(KEY, state, x).mean, network.apply(state.params, x), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["last_layer", "dual"])
def test_the_built_in_network_equals_the_same_one_written_by_a_user(covariance):
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.tanh(nn.Dense(8)(x))
            return nn.Dense(ARMS)(x)

    agents = [nj.NeuralUCB(ARMS, covariance=covariance, **{**SMALL, "network": n}) for n in (MLP((8,), nn.tanh), Own())]
    assert_close(*(agent.select(KEY, trained(agent), np.ones(FEATURES)) for agent in agents))


def test_ntkucb_keeps_the_gradients_of_its_start_while_its_mean_learns():
    agent, x = nj.NTKUCB(ARMS, normalize=False, **SMALL), np.ones(FEATURES)
    start, later = trained(agent, 0), trained(agent, 20)
    np.testing.assert_array_equal(agent.gradients(start, x), agent.gradients(later, x))
    assert np.abs(agent.select(KEY, start, x).mean - agent.select(KEY, later, x).mean).max() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "dual"])
def test_neuralucb0_equals_kernelucb_on_the_empirical_ntk(covariance):
    network = NTKMLP(8)
    agent = nj.NeuralUCB0(network=network, covariance=covariance, exploration=1, buffer_size=64)

    def kernel(x, y):
        return nj.theory.empirical_ntk(network, network.init(KEY, x), jnp.stack([x, y]))[0, 1]

    twin, probe = nj.KernelUCB(kernel=kernel, exploration=1, buffer_size=64), feedback(agent, 1, seed=9)[0][0]
    assert_close(*(one.select(KEY, trained(one, 40), probe) for one in (agent, twin)))


def test_kernelucb_is_kernel_ridge_regression_on_the_rows_it_keeps():
    agent = nj.KernelUCB(length_scale=1.5, regularization=0.2, exploration=1, buffer_size=300)
    contexts, actions, rewards = feedback(agent, 330)
    decision = agent.select(
        KEY, agent.observe_batch(agent.init(KEY, contexts[0]), contexts, actions, rewards), contexts[0]
    )
    past = contexts[np.arange(330), actions][75:].astype(float)  # the oldest quarter went when it was full

    def rbf(a, b):
        return np.exp(-np.sum((a[:, None] - b) ** 2, axis=-1) / (2 * 1.5**2))

    gram, k = rbf(past, past) + 0.2 * np.eye(len(past)), rbf(contexts[0], past)
    assert_close(decision.mean, k @ np.linalg.solve(gram, rewards[75:]))
    assert_close(decision.bonus, np.sqrt((1 - variances(gram, k)) / 0.2))


def test_the_logistic_loss_ranks_by_the_logit_and_reports_probabilities():
    network = MLP((8,), num_outputs=ARMS)
    agent, x = nj.NeuralUCB(ARMS, network=network, loss="logistic", normalize=False, exploration=2), np.ones(FEATURES)
    state = agent.init(KEY, x)
    f, w = network.apply(state.params, x), 2 * np.linalg.norm(agent.gradients(state, x), axis=1)
    decision, mean = agent.select(KEY, state, x), 1 / (1 + np.exp(-f))
    w /= np.sqrt(mean * (1 - mean))  # the weight that `gradients` includes
    assert_close(decision[:3], (np.argmax(f + w), mean, 1 / (1 + np.exp(-f - w)) - mean), 1e-5)


@pytest.mark.quick("last_layer-8")
@pytest.mark.parametrize(
    ("covariance", "rows"),
    [("last_layer", 8), ("full", 8), ("diagonal", 8), ("dual", 80)],
)
def test_select_batch_counts_each_earlier_wave_as_if_it_were_observed(covariance, rows):
    agent = nj.NeuralUCB(ARMS, covariance=covariance, **{**SMALL, "buffer_size": 100})
    contexts, actions, rewards = feedback(agent, 1 + rows)
    state = agent.observe(agent.init(KEY, contexts[0]), contexts[0], actions[0], rewards[0])
    batch = agent.select_batch(KEY, state, contexts[1:])
    for wave in np.arange(rows).reshape(8 if rows == 8 else 4, -1):
        assert_close(jax.vmap(agent.select, (None, None, 0))(KEY, state, contexts[1 + wave]).bonus, batch.bonus[wave])
        state = agent.observe_batch(state, contexts[1 + wave], batch.action[wave], rewards[0 * wave])


def test_a_batch_of_large_raw_contexts_has_the_bonuses_of_a_float64_solve():
    agent, x = nj.LinUCB(2), 1e3 * np.random.default_rng(0).normal(size=(8, 2))
    batch = agent.select_batch(KEY, agent.init(KEY, x[0]), x)
    for row, arm in np.ndindex(8, 2):
        picked = x[:row][np.asarray(batch.action[:row]) == arm]
        assert batch.bonus[row, arm] ** 2 == pytest.approx(variances(np.eye(2) + picked.T @ picked, x[[row]])[0], 5e-3)


def test_the_dual_form_holds_on_a_nearly_singular_kernel_matrix():
    """Applying a tile's inverse without the correction step fails here."""
    agent = nj.KernelUCB(regularization=3e-5, exploration=1, buffer_size=512)
    x = 0.1 * np.random.default_rng(0).normal(size=(540, 6)).astype("f")
    state, rewards = agent.init(KEY, x[:1]), np.sin(x[:500, 0])
    for rows in np.arange(500).reshape(-1, 10):
        state = agent.observe_batch(state, x[rows, None], np.zeros(10, int), rewards[rows])
    gram = np.exp(-np.sum((x[:, None].astype(float) - x) ** 2, axis=-1) / 6)
    weights = np.linalg.solve(gram[:500, :500] + 3e-5 * np.eye(500), gram[:500, 500:])
    decision = agent.select(KEY, state, x[500:])
    np.testing.assert_allclose(decision.mean, rewards @ weights, atol=1e-3)
    np.testing.assert_allclose(3e-5 * decision.bonus**2, 1 - np.sum(gram[:500, 500:] * weights, axis=0), atol=5e-6)


def test_a_kernels_state_keeps_the_length_scale_that_it_was_built_under():
    agent = nj.KernelUCB(ARMS, buffer_size=16)
    state, x = trained(agent), np.ones(FEATURES)
    assert_close(agent.replace(length_scale=0.1).select(KEY, state, x), agent.select(KEY, state, x), 1e-6)


@pytest.mark.parametrize(
    ("ending", "size"),
    [
        (lambda h: nn.Dense(1)(h), 8 + 1),
        (lambda h: nn.Dense(1, use_bias=False)(h)[0], 8),
        (lambda h: nn.Dense(1)(nn.relu(nn.Dense(5)(h))) + nn.Dense(1)(h), 6 + 9),
        (lambda h: nn.Dense(1)(h) + nn.Dense(1)(nn.relu(nn.Dense(5)(h))), 9 + 6),
        (lambda h: nn.Dense(5)(h).sum() + nn.Dense(1)(h), 40 + 45 + 9),
        (lambda h: (d := nn.Dense(1)(h)) + nn.Dense(1)(jnp.append(h[:2], d)), 9 + 4),
        (lambda h: nn.Dense(1)(h) / jnp.linalg.norm(h), 8 + 1),
        (lambda h: [nn.Dense(1)(h), nn.Dense(1)(h[:2])][0], 8 + 1),
        (lambda h: nn.Dense(5)(h) @ nn.Dense(5)(h), 40 + 2 * 45),
        (lambda h: nn.LayerNorm(use_bias=False)(nn.Dense(1)(h)), 40 + 9 + 1),
    ],
)
def test_auto_takes_the_last_layer_only_if_the_network_ends_in_a_dense_one(ending, size):
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            return ending(nn.Dense(8)(x))

    agent, x = nj.NeuralUCB(network=Own()), np.ones((ARMS, FEATURES), "f")
    assert jax.eval_shape(lambda: agent.gradients(agent.init(KEY, x), x)).shape == (ARMS, size)


def test_a_last_layer_that_part_of_the_network_goes_around_warns():
    pair = lambda key, x: (x, x), lambda params, x: jnp.tanh(params[0] * x).sum() + params[1] @ x
    with pytest.warns(UserWarning, match="goes around its last dense layer"):
        jax.eval_shape(nj.NeuralUCB(network=pair, covariance="last_layer").init, KEY, np.ones((ARMS, FEATURES), "f"))


def test_each_head_of_a_dueling_network_has_the_value_stream_in_its_last_layer():
    class Dueling(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(ARMS)(x) + nn.Dense(1)(x[:2])

    agent, x = nj.NeuralUCB(ARMS, network=Dueling(), normalize=False, buffer_size=1), np.float32([2, 3, 4, 5])
    assert_close(agent.gradients(agent.init(KEY, x), x), np.kron(np.eye(ARMS), [1, *x, 1, *x[:2]]))


@pytest.mark.parametrize(("num_arms", "discount"), [(None, 1.0), (2, 0.99)])
def test_a_long_batch_leaves_the_z_of_a_float64_sum(num_arms, discount):
    settings = {**SMALL, "covariance": "full", "normalize": False, "exploration": 1}
    agent = nj.NeuralUCB(num_arms, discount=discount, **settings)
    contexts, actions, rewards = feedback(agent, 151)
    start, actions = agent.init(KEY, contexts[0]), actions % 2
    every = np.asarray(jax.vmap(agent.gradients, (None, 0))(start, contexts), float)
    g = every[np.arange(151), actions] * discount ** (np.arange(151)[::-1, None] / 2)
    bonus = agent.select(KEY, agent.observe_batch(start, contexts, actions, rewards), contexts[0]).bonus
    np.testing.assert_allclose(bonus**2, variances(np.eye(g.shape[1]) + g.T @ g, every[0]), rtol=1e-3)
