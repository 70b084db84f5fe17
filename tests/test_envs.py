"""The environments, against their definitions."""

import jax
import numpy as np
import pytest
from scipy.special import expit, logit

import neuralucb_jax as nj
from tests.helpers import KEY, assert_close


@jax.jit(static_argnums=1)
def rounds_of(env, count, key=KEY):
    instance = env.init(key)
    return instance, jax.vmap(env.draw, (0, None, 0))(jax.random.split(key, count), instance, np.arange(count))


@pytest.mark.parametrize(("env", "is_linear"), [(nj.envs.Clicks(), True), (nj.envs.CurvedClicks(), False)])
def test_clicks_come_at_their_rates_and_a_linear_model_explains_only_the_plain_ones(env, is_linear):
    x, rates, clicks, _ = jax.device_get(rounds_of(env, 10_000)[1])
    logits = logit(rates.astype(float))
    assert set(np.unique(clicks)) == {0, 1} and clicks.mean() == pytest.approx(rates.mean(), rel=0.06)
    assert logits.mean() == pytest.approx(logit(env.rate), abs=0.4)
    assert_close(logits.std(axis=0), env.effect, 0.04)
    explained = (x @ np.linalg.lstsq(x, logits - logits.mean(axis=0))[0]).var() / env.effect**2
    assert explained > 0.6 if is_linear else explained < 0.01
    assert np.ptp(rounds_of(env.replace(effect=0), 10_000)[1].expected_rewards, axis=0).max() == 0


def test_revenue_is_the_price_times_the_chance_of_a_sale():
    direction, (x, expected, paid, _) = jax.device_get(rounds_of(nj.envs.Revenue(), 20_000))
    prices = np.linspace(5, 50, 8)
    assert_close(expected, prices * expit((20 * np.exp(x @ direction / 2)[:, None] - prices) / 5) / 2)
    assert paid.mean() == pytest.approx(expected.mean(), rel=0.04) and np.mean(paid == 0) > 0.7


def test_segments_and_linear_arms_follow_their_instances():
    rates, (x, expected, _, _) = jax.device_get(rounds_of(nj.envs.Segments(), 600))
    assert_close(expected, x @ rates)
    assert 0.01 <= rates.min() < rates.max() <= 0.09 and x.sum(axis=0).min() > 70
    weights, (x, expected, rewards, _) = jax.device_get(rounds_of(nj.envs.SharedLinear(noise=2), 600))
    assert_close(expected, x @ weights)
    assert np.std(rewards - expected) == pytest.approx(2, rel=0.05)


def test_a_table_shows_whole_rows_in_a_new_order_for_each_seed_and_pass_unless_told_not_to():
    rows = np.arange(50)[:, None]
    table = nj.envs.Table(rows, rows * [1, 2], rows * [3, 4])
    drawn, other = (rounds_of(table, 100, jax.random.key(seed))[1] for seed in range(2))
    first, second = np.reshape(drawn.context, (2, 50))
    assert sorted(first) == sorted(second) == list(range(50)) and table.num_arms == 2
    assert np.mean(first == second) < 0.2 and np.mean(drawn.context == other.context) < 0.2
    assert_close(np.c_[drawn.expected_rewards, drawn.rewards], drawn.context * np.arange(1, 5))
    assert rounds_of(table.replace(shuffle=False), 100)[1].context.ravel().tolist() == [*range(50)] * 2
    assert (rounds_of(nj.envs.Table(rows, rows).replace(expected_rewards=0 * rows), 100)[1].rewards == 0).all()
    assert nj.envs.Table([[2**40]], [[1]]).contexts[0, 0] == 2.0**40


def test_a_data_set_is_shown_whole_in_a_new_order_on_each_pass():
    _, drawn = rounds_of(nj.envs.Classification(np.arange(101)[:, None], np.where(np.arange(101) < 30, "b", "a")), 202)
    first, second = np.asarray(drawn.context).reshape(2, 101)
    assert sorted(first) == sorted(second) == list(range(101)) and np.mean(first == second) < 0.1
    np.testing.assert_array_equal(drawn.rewards[:, 1], drawn.context[:, 0] < 30)


def test_a_data_set_keeps_its_class_names_and_its_large_integers():
    env = nj.envs.Classification([[1_700_000_000_000], [5]], ["b", "a"])
    assert env.classes == ("a", "b") and env.features[0, 0] == pytest.approx(1.7e12)


@pytest.mark.parametrize("name", ["square", "quadratic", "cosine"])
def test_the_synthetic_tasks_are_the_papers(name):
    a, (x, expected, rewards, _) = jax.device_get(rounds_of(nj.envs.Synthetic(name), 2000))
    if name == "quadratic":
        assert_close(expected, np.einsum("tki,ji,jl,tkl->tk", x, a, a, x))
    else:
        assert_close(expected, 10 * (x @ a) ** 2 if name == "square" else np.cos(3 * x @ a))
    assert x.shape == (2000, 4, 20) and np.std(rewards - expected) == pytest.approx(1, abs=0.03)
    assert np.mean(np.linalg.norm(x, axis=-1) ** 20) == pytest.approx(0.5, abs=0.02)  # uniform in the ball
