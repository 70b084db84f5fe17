"""A loss, a trainer and tuned numbers of a researcher's own, and baselines that `compare` tunes."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import neuralucb_jax as nj
from examples.own_trainer import Langevin, langevin_ts
from neuralucb_jax.simulation.sweep import stack_agents
from tests.helpers import AGENTS, ARMS, FEATURES, KEY, SMALL, assert_close, assert_same, blobs, feedback, trained


def pinball(prediction, reward):
    return jnp.maximum(0.9 * (reward - prediction), 0.1 * (prediction - reward))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nj.NeuralUCB, nj.Auto])
def test_the_pinball_loss_learns_its_quantile_in_any_units(kind):
    agent, rng = kind(1, loss=pinball), np.random.default_rng(0)
    for unit in (1e-3, 1.0, 1e3):
        x = rng.normal(size=(41, 100, 2)).astype("f")
        rewards, state = unit * (5 + x[..., 0] + rng.normal(size=(41, 100))), agent.init(KEY, x[0, 0])
        for rows in zip(x[:30], np.zeros((30, 100), int), rewards, strict=False):
            state = agent.update_batch(state, *rows)
        predicted = agent.select_batch(KEY, state, x[30:].reshape(-1, 2)).mean[:, 0]
        assert 0.8 < np.mean(rewards[30:].ravel() < predicted) < 0.97


@pytest.mark.slow
def test_a_loss_that_is_the_squared_one_learns_as_that_does_without_its_least_squares_steps():
    named = nj.NeuralUCB(ARMS, tuning=nj.Tuning(kalman=0.0, newton=0.0), **SMALL)
    own = nj.NeuralUCB(ARMS, loss=optax.squared_error, **SMALL)
    assert_close(*(agent.select(KEY, trained(agent, 14), np.ones(FEATURES)) for agent in (named, own)))


class Descent(nj.Trainer):
    """It counts its runs."""

    rate: float = 0.05

    def init(self, key, theta):
        return 0

    def run(self, state, theta, loss, data, steps):
        def step(index, theta):
            return optax.tree.add_scale(theta, -self.rate, jax.grad(loss)(theta, data.batch(index)))

        return jax.lax.fori_loop(0, steps, step, theta), state + 1


def test_a_trainer_gets_the_loss_and_the_rows_that_an_optimiser_does_and_keeps_its_state():
    own = trained(nj.NeuralUCB(ARMS, trainer=Descent(), **SMALL), 14)
    assert_close(own.params, trained(nj.NeuralUCB(ARMS, optimizer=optax.sgd, learning_rate=0.05, **SMALL), 14).params)
    assert own.learner.trainer.tree.trainer == 3


@pytest.mark.slow
def test_langevin_sampling_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(tmp_path):
    agent = langevin_ts(ARMS, **SMALL)
    state, rows = trained(agent, 9), feedback(agent, 12, seed=1)
    nj.save(tmp_path / "state", state)
    loaded = nj.load(tmp_path / "state", agent.init(jax.random.key(1), rows[0][0]))
    assert_same(agent.update_batch(loaded, *rows), after := agent.update_batch(state, *rows))
    cold = agent.replace(trainer=agent.trainer.replace(temperature=0.0)).update_batch(state, *rows)
    assert optax.tree.norm(optax.tree.sub(cold.params, after.params)) > 0.01


class Flattening(nj.Trainer):
    def run(self, state, theta, loss, data, steps):
        return jax.tree.map(jnp.ravel, theta), state


class Forgetful(nj.Trainer):
    def run(self, state, theta, loss, data, steps):
        return theta


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer": Flattening()}, r"Flattening.run must return \(theta, state\).*\(32,\) where .* shape \(4, 8\)"),
        ({"trainer": Forgetful()}, r"Forgetful.run must return \(theta, state\)"),
        ({"trainer": nj.Trainer()}, "Trainer must define run"),
        (
            {"loss": lambda prediction, reward: jnp.ones(2)},
            r"loss must return one number.*shape \(\), but it gave \(2,\)",
        ),
    ],
)
def test_a_part_that_breaks_its_protocol_is_told_the_method_and_the_shape(settings, message):
    agent, x = nj.NeuralUCB(ARMS, **SMALL, **settings), np.ones(FEATURES, "f")
    with pytest.raises((ValueError, NotImplementedError), match=message):
        jax.eval_shape(lambda: agent.update(agent.init(KEY, x), x, 0, 1.0))


def numbers_in(part, prefix="tuning"):
    for field in dataclasses.fields(part):
        assert f"{field.name}: " in inspect.getdoc(type(part)), f"{field.name} is not documented"
        value, path = getattr(part, field.name), f"{prefix}.{field.name}"
        yield from numbers_in(value, path) if dataclasses.is_dataclass(value) else [path]


def test_each_tuned_number_is_documented_and_can_be_swept():
    paths = list(numbers_in(nj.Tuning()))
    assert len(paths) == len(jax.tree.leaves(nj.Tuning()))
    for path in paths:
        stacked, _ = stack_agents(nj.Auto(ARMS), {path: [0.25, 0.5]})
        assert [x.tolist() for x in jax.tree.leaves(stacked) if x[0] != x[1]] == [[0.25, 0.5]]


def test_compare_picks_each_grids_best_point_on_other_seeds_and_names_it():
    agents, env = {"tuned": AGENTS["lin"], "plain": AGENTS["lin"]}, blobs()
    found = nj.compare(KEY, agents, {"t": env}, 200, 2, sweep={"tuned": {"rule.epsilon": [1.0, 0.02, 0.5]}})
    assert found.settings == {"t": {"tuned": {"rule.epsilon": 0.02}}}
    assert_same(found.traces["t"]["tuned"], nj.simulate(KEY, nj.LinUCB(ARMS, rule=nj.rules.UCB(0.02)), env, 200, 2))
    assert all("rule.epsilon=0.02" in found.table(wide=wide) for wide in (False, True))
    assert found.table("frame").settings.tolist() == ["rule.epsilon=0.02", ""]

    grid, flattered = {"exploration": [0.9, 1.0, 1.1]}, []
    for key in jax.random.split(KEY, 8):
        chosen = nj.compare(key, agents, {"t": env}, 200, 2, sweep={"tuned": grid}).traces["t"]["tuned"].regret.sum()
        flattered.append(chosen == nj.simulate(key, AGENTS["lin"], env, 200, 2, sweep=grid).regret.sum((1, 2)).min())
    assert not all(flattered)


@pytest.mark.slow
def test_compare_warns_of_a_trainer_that_diverges_and_a_sweep_finds_its_setting():
    agents, tasks = {"wild": nj.NeuralUCB(ARMS, trainer=Langevin(step_size=1e9), **SMALL)}, {"blobs": blobs()}
    with pytest.warns(UserWarning, match=r"On 'blobs', 'wild' had trainings that diverged .* in 3 of 3 runs"):
        nj.compare(KEY, agents, tasks, 20, 3)
    with pytest.raises(ValueError, match=r"Did you mean 'trainer\.temperature'"):
        nj.compare(KEY, agents, tasks, 20, sweep={"wild": {"temperature": [1, 2]}})
