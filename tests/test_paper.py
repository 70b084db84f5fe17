"""`NeuralUCB.paper` against a float64 transcription of the algorithm."""

import jax
import numpy as np
import pytest

import neuralucb_jax as nj
from benchmarks.scripts import Scripts
from tests.helpers import KEY, feedback

M, RIDGE, RATE, STEPS = 8, 0.7, 2e-3, 6


def forward_and_gradient(weights, x):
    """Returns f = √m · W_L relu(… relu(W_1 x)) and its gradient, by back-propagation."""
    layers = [np.concatenate([x, x]) / np.linalg.norm(x) / np.sqrt(2)]
    for w in weights[:-1]:
        layers.append(np.maximum(layers[-1] @ w, 0))
    signal, gradient = np.array([np.sqrt(M)]), []
    for w, layer in zip(weights[::-1], layers[::-1], strict=True):
        gradient.insert(0, np.outer(layer, signal))
        signal = (w @ signal) * (layer > 0)
    return np.sqrt(M) * (layers[-1] @ weights[-1])[0], gradient


def fit(start, history, scale):
    weights = start
    for _ in range(STEPS):
        slope = [M * RIDGE * (w - w0) for w, w0 in zip(weights, start, strict=True)]
        for x, reward in history:
            f, gradient = forward_and_gradient(weights, x)
            slope = [s + (f - reward) * g for s, g in zip(slope, gradient, strict=True)]
        weights = [w - RATE * scale * s for w, s in zip(weights, slope, strict=True)]
    return weights


@pytest.mark.quick("2-True-False")
@pytest.mark.parametrize(
    ("depth", "optimization_term", "mean_loss"), [(2, True, False), (3, False, False), (2, False, True)]
)
def test_it_follows_the_transcription_action_for_action(depth, optimization_term, mean_loss):
    options = {"optimization_term": optimization_term, "optimization_constant": 0.01, "mean_loss": mean_loss}
    radius = nj.ConfidenceRadius(0.2, 0.5, 0.1)
    agent = nj.NeuralUCB.paper(
        M, depth, regularization=RIDGE, learning_rate=RATE, train_steps=STEPS, radius=radius, **options
    )
    contexts, _, rewards = feedback(agent, 40)
    state, history = agent.init(KEY, contexts[0]), []
    weights = start = [np.asarray(w, float) for w in jax.tree.leaves(state.params)]
    z = RIDGE * np.eye(M * 8 + M * M * (depth - 2) + M)
    for t, (context, reward) in enumerate(zip(contexts, rewards, strict=True)):
        gamma = np.sqrt(RIDGE) * 0.5 + 0.2 * np.sqrt(np.linalg.slogdet(z / RIDGE)[1] - 2 * np.log(0.1))
        gamma += (
            optimization_term * (RIDGE + 0.01 * t * depth) * (1 - RATE * M * RIDGE) ** (STEPS / 2) * np.sqrt(t / RIDGE)
        )
        means, gradients = zip(*(forward_and_gradient(weights, x.astype(float)) for x in context), strict=True)
        g = np.array([np.concatenate([part.ravel() for part in gradient]) for gradient in gradients]) / np.sqrt(M)
        bonus = gamma * np.sqrt(np.sum(g @ np.linalg.inv(z) * g, axis=1))
        decision, action = agent.select(KEY, state, context), np.argmax(means + bonus)
        assert (decision.action, state.gamma) == (action, pytest.approx(gamma, rel=1e-4))
        np.testing.assert_allclose(decision.bonus, bonus, rtol=1e-3)
        z += np.outer(g[action], g[action])
        history.append((context[action].astype(float), reward))
        weights, state = (
            fit(start, history, 1 / (t + 1) if mean_loss else 1),
            agent.update(state, context, action, reward),
        )
        for ours, theirs in zip(jax.tree.leaves(state.params), weights, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    root = np.asarray(state.covariance.root[0], float)
    np.testing.assert_allclose(root.T @ root, np.linalg.inv(z), atol=1e-4)


def test_the_start_is_mirrored_with_the_stated_variances_and_predicts_zero():
    agent, contexts = nj.NeuralUCB.paper(400, 3, covariance="diagonal"), np.random.default_rng(0).normal(size=(5, 30))
    state = agent.init(KEY, contexts)
    first, second, last = jax.tree.leaves(state.params)
    np.testing.assert_array_equal(second, np.kron(np.eye(2), second[:200, :200]))
    assert [first[:30, :200].var(), second[:200, :200].var(), last.var()] == pytest.approx(
        [0.01, 0.01, 0.005], rel=0.25
    )
    np.testing.assert_allclose(agent.select(KEY, state, contexts).mean, 0, atol=1e-5)


@pytest.mark.slow
def test_stochastic_steps_approach_the_full_batch_ones():
    full = nj.NeuralUCB.paper(M, 2, train_steps=None)
    contexts, actions, _ = feedback(full, 300)
    rewards, start = contexts[np.arange(300), actions, 0], full.init(KEY, contexts[0])
    means = [
        agent.select(KEY, agent.update_batch(start, contexts, actions, rewards), contexts[0]).mean
        for agent in (full, full.replace(batch_size=256))
    ]
    assert np.abs(means[0]).max() > 0.3
    np.testing.assert_allclose(*means, atol=0.1)


@pytest.mark.parametrize("num_arms", [None, 3])
def test_the_authors_algorithm_follows_a_numpy_transcription(num_arms):
    """The rows are all the same, so that their shuffled order does not matter."""
    agent, x = nj.NeuralUCB.authors(0.01, 0.5, num_arms=num_arms), np.array([0.6, -0.8])
    blocks = np.kron(np.eye(3), x)
    state = agent.init(jax.random.key(0), context := np.float32(5 * x if num_arms else blocks))
    names = "hidden_kernel", "hidden_bias", "output_kernel", "output_bias"
    kernel, *others = (np.array(state.params["params"][name], float) for name in names)
    assert 0.95 < np.abs(kernel).max() * 6**0.5 <= 1 and 0.09 < np.abs(others[1]).max() <= 0.1
    theirs = Scripts(np.random.default_rng(0), 6, 0.01, 0.5, [kernel.reshape(6, -1), *others])
    for _ in range(4):
        state = agent.update(state, context, 1, 1.0)
        theirs.update(blocks[1], 1.0)
        np.testing.assert_allclose(
            agent.select(jax.random.key(0), state, context)[1:3], theirs.bounds(blocks), atol=1e-4
        )


def test_after_2000_rounds_the_authors_algorithm_trains_every_100():
    agent, x = nj.NeuralUCB.authors(train_steps=1), np.eye(2, dtype="f")
    state, trained_in = agent.init(jax.random.key(0), x).replace(num_observations=np.int32(1998)), []
    for t in range(1998, 2150):
        before, state = state.params["params"]["output_bias"], agent.update(state, x, 0, 9.0)
        trained_in += [t] * bool(before != state.params["params"]["output_bias"])
    assert trained_in == [1998, 1999, 2000, 2100]
