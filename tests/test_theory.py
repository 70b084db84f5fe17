import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj
from neuralucb_jax import theory
from tests.helpers import KEY, assert_close

X = np.random.default_rng(0).normal(size=(6, 5)) / np.sqrt(5)
RADIUS = nj.ConfidenceRadius(noise=0.5, norm=1.0, failure_probability=0.1)
ROUNDS, D, RIDGE = 300, 4, 0.25


def numpy_ntk(depth):
    sigma = tangent = X @ X.T
    for _ in range(depth - 1):
        s = np.sqrt(np.outer(np.diag(sigma), np.diag(sigma)))
        phi = np.arccos(np.clip(sigma / s, -1, 1))
        sigma = s * (np.sin(phi) + (np.pi - phi) * np.cos(phi)) / np.pi
        tangent = tangent * (np.pi - phi) / np.pi + sigma
    return (tangent + sigma) / 2, tangent


@pytest.mark.quick("True-2", "False-3")
@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_empirical_ntk_approaches_the_analytic_one(depth, mirrored):
    limit = numpy_ntk(depth)[mirrored]
    assert_close(theory.ntk(X, depth, mirrored=mirrored), limit, 1e-5)

    def error(width):
        network = nj.networks.NTKMLP(width, depth, mirrored)
        gram = jax.jit(lambda key: theory.empirical_ntk(network, network.init(key, X[0]), X))(KEY)
        return np.linalg.norm(gram - limit) / np.linalg.norm(limit)

    assert error(2048) < min(0.15, error(8) / 2)


def test_the_kernels_quantities_match_numpy():
    gram, h = numpy_ntk(2)[0], np.linspace(0, 1, 6)
    dimension = np.linalg.slogdet(np.eye(6) + gram / 0.3)[1] / np.log(1 + 6 / 0.3)
    assert theory.effective_dimension(gram, 0.3) == pytest.approx(dimension, rel=1e-4)
    assert theory.smallest_eigenvalue(gram) == pytest.approx(min(np.linalg.eigvals(gram)), rel=1e-3)
    assert theory.reward_norm(gram, h) == pytest.approx(np.sqrt(2 * h @ np.linalg.inv(gram) @ h), rel=1e-3)


def test_the_neural_bound_and_its_prescriptions_match_the_formulas():
    t, steps = np.array([10.0, 1000.0]), 5000
    a = 7 * np.log(1 + t * 4 / 2) + 2
    left = (2 + t * 3) * (1 - 2 / (t * 3)) ** (steps / 2) * np.sqrt(t / 2)
    bound = 3 * np.sqrt(t * a) * (0.5 * np.sqrt(a - 2 * np.log(0.1)) + left + 2 * np.sqrt(2)) + 1
    assert_close(theory.neuralucb_regret_bound(t, 4, 7, 2, RADIUS, depth=3, train_steps=steps), bound)
    assert theory.prescribed_learning_rate(100, 20, 3, 2) == pytest.approx(1 / (20 * 100 * 3 + 20 * 2))
    j = np.asarray(theory.prescribed_train_steps(t, 3, 2, 1.0), float)
    assert_close((2 + t * 3) * np.exp(-j / (t * 3)) * np.sqrt(t / 2), np.sqrt(2), 0.05)


@pytest.fixture(scope="module")
def runs():
    """Plays 300 seeds, and records each round before its update."""
    agent, env = nj.LinUCB(regularization=RIDGE, radius=RADIUS), nj.envs.Linear(num_arms=10, num_features=D, noise=0.5)

    def run(key):
        truth = env.init(key)

        def step(state, key):
            drawn = env.draw(key, truth, 0)
            arm, mean, bonus, _ = agent.select(key, state, drawn.context)
            record = {
                "inside": theory.in_confidence_ball(state, truth),
                "slack": jnp.min(bonus - jnp.abs(mean - drawn.expected_rewards)),
                "regret": drawn.expected_rewards.max() - drawn.expected_rewards[arm],
                "bonus": bonus[arm],
                "gamma": state.gamma,
                "x": drawn.context[arm],
            }
            return agent.update(state, drawn.context, arm, drawn.rewards[arm]), record

        return jax.lax.scan(step, agent.init(key, jnp.zeros((10, D))), jax.random.split(key, ROUNDS))[1]

    return jax.device_get(jax.jit(jax.vmap(run))(jax.random.split(KEY, 300)))


def test_the_truth_stays_in_the_ball_and_the_widths_bound_the_errors(runs):
    inside = runs["inside"]
    assert inside.all(axis=1).mean() >= 0.9
    assert (runs["slack"][inside] >= -1e-5).all()
    assert (runs["regret"] <= 2 * np.minimum(runs["bonus"], 1) + 1e-5)[inside].all()


def test_the_ball_ends_where_its_equation_says():
    agent = nj.LinUCB(regularization=RIDGE, radius=RADIUS)
    state = agent.observe_batch(agent.init(KEY, X), X[:, None], np.zeros(6, int), X[:, 0])
    edge = X[1] * state.gamma / np.sqrt(X[1] @ (RIDGE * np.eye(5) + X.T @ X) @ X[1])
    assert [bool(theory.in_confidence_ball(state, state.params + c * edge)) for c in (0.99, 1.01)] == [True, False]


def test_the_potential_and_the_radius_follow_the_determinant(runs):
    x = runs["x"][:, :-1].astype(float)
    log_det = np.linalg.slogdet(np.eye(D) + x.mT @ x / RIDGE)[1]
    assert_close(np.log1p((runs["bonus"] / runs["gamma"])[:, :-1] ** 2).sum(axis=1), log_det)
    assert_close(runs["gamma"][:, -1], np.sqrt(RIDGE) + 0.5 * np.sqrt(log_det - 2 * np.log(0.1)))
    assert (log_det <= theory.log_det_bound(ROUNDS, D, RIDGE)).all()
    assert (runs["gamma"] ** 2 <= theory.beta(np.arange(ROUNDS), D, RIDGE, RADIUS) + 1e-4).all()
    assert theory.suggested_regularization(RADIUS) == RIDGE


def test_regret_and_its_squares_stay_under_the_bounds(runs):
    t = np.arange(1, ROUNDS + 1)
    potential = D * np.log1p(t / (D * RIDGE))
    squares = 8 * (np.sqrt(RIDGE) + 0.5 * np.sqrt(potential - 2 * np.log(0.1))) ** 2 * potential
    assert_close(theory.linucb_regret_bound(t, D, RIDGE, RADIUS), np.sqrt(t * squares))
    assert (np.cumsum(runs["regret"] ** 2, axis=1) <= squares).all()
    assert (np.cumsum(runs["regret"], axis=1) <= np.sqrt(t * squares)).all()


@pytest.mark.slow
def test_regret_levels_off_as_the_arms_grow():
    agent = nj.LinUCB(regularization=RIDGE, radius=RADIUS)
    envs = (nj.envs.Linear(num_arms=arms, num_features=2, noise=0.5) for arms in (100, 1000))
    some, many = (nj.simulate(KEY, agent, env, ROUNDS, 16).regret.sum() for env in envs)
    assert many < 1.25 * some


@pytest.mark.parametrize("axes", [2.0, np.array([0.1, 1, 3]), np.array([[1.0, 2], [0, 1], [3, -1]])])
@pytest.mark.parametrize("rounds", [0, 5])
def test_the_choice_over_an_ellipsoid_beats_100_000_of_its_points(axes, rounds):
    agent, matrix = nj.LinUCB(), axes if np.ndim(axes) == 2 else np.eye(3) * axes
    state = agent.init(KEY, np.zeros((1, 3)))
    for _ in range(rounds):
        point = agent.select_ellipsoid(state, axes)
        state = agent.update(state, point.context[None], 0, point.context[0])
    u = np.random.default_rng(0).normal(size=(100_000, matrix.shape[1]))
    sampled = agent.select(KEY, state, u / np.linalg.norm(u, axis=1, keepdims=True) @ matrix.T)
    point, best = agent.select_ellipsoid(state, axes), np.max(sampled.mean + sampled.bonus)
    assert best * (1 - 1e-5) <= point.mean + point.bonus <= best * 1.01
    assert np.linalg.norm(np.linalg.pinv(matrix) @ point.context) == pytest.approx(1, abs=1e-4)
