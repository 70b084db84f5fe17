"""A program written against release 0.1.0. It must pass on every later release, so it may grow and never change."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

import neuralucb_jax as nj

KEY, X = jax.random.key(0), np.float32([0.5, -1.0])
TINY = {"network": nj.networks.MLP((4,)), "train_every": 5, "train_steps": 1, "batch_size": 4, "buffer_size": 8}


class Sides(nj.envs.Environment):
    """Arm 0 pays the first feature, and arm 1 pays its opposite."""

    num_arms = 2
    size: float = 1.0

    def init(self, key):
        return self.size * jnp.array([1.0, -1.0])

    def draw(self, key, instance, t):
        x = jax.random.normal(key, (2,))
        return nj.envs.Round(x, x[0] * instance, x[0] * instance)


class Boltzmann(nj.rules.Rule):
    temperature: float = 0.01

    def __call__(self, key, mean, width, num_observations):
        return (mean + width) / self.temperature + jax.random.gumbel(key, mean.shape)


class Contrary(nj.rules.UCB):
    def __call__(self, key, mean, width, num_observations):
        return -super().__call__(key, mean, width, num_observations)


class Alternating(struct.PyTreeNode):
    def init(self, key, context):
        return jnp.int32(0)

    def select(self, key, state, context, mask=None):
        return nj.Decision(state % 2, jnp.zeros(2), jnp.zeros(2), 1.0)

    def update(self, state, context, action, reward):
        return state + 1


class FromScratch(nj.Agent):
    """It has a state of its own, and inherits `update` and `train`."""

    init, select, observe = Alternating.init, Alternating.select, Alternating.update


class OnlyArmOne(nj.LinUCB):
    def select(self, key, state, context, mask=None):
        return super().select(key, state, context, jnp.array([False, True]))


class Negated(nj.LinUCB):
    def update(self, state, context, action, reward):
        return super().update(state, context, action, -reward)


class Counted(nj.NeuralUCB):
    step: int = struct.field(pytree_node=False, default=100)

    def train(self, state, num_steps=None):
        return super().train(state, num_steps).replace(num_rejected=state.num_rejected + self.step)


def share_right(agent, rounds=200):
    return np.mean(nj.rollout(KEY, agent, Sides(), rounds)[1].regret[rounds // 2 :] == 0)


def test_it_brings_its_own_rule_environment_and_agent():
    assert share_right(nj.LinUCB(2, rule=Boltzmann())) > 0.9 > 0.2 > share_right(nj.LinUCB(2, rule=Contrary()))
    for agent in (Alternating(), FromScratch(2)):
        assert nj.simulate(KEY, agent, Sides(), 4, 2).actions.tolist() == [[0, 1, 0, 1]] * 2
    assert FromScratch(2).train(7) == 7


def test_its_subclasses_override_select_update_and_train():
    assert (nj.rollout(KEY, OnlyArmOne(2), Sides(), 20)[1].actions == 1).all()
    assert share_right(Negated(2)) < 0.1
    plain = nj.NeuralUCB(2, **TINY).init(KEY, X)
    state, _ = nj.rollout(KEY, Counted(2, **TINY), Sides(), 12, state=plain, start=3)
    assert (state.num_observations, state.num_rejected) == (12, 200)
    assert any((a != b).any() for a, b in zip(*map(jax.tree.leaves, (state.params, plain.params)), strict=True))


def test_it_builds_every_agent():
    radius = nj.ConfidenceRadius(noise=0.1, norm=1.0, failure_probability=0.05)
    common = {"exploration": 0.5, "regularization": 2.0, "radius": radius, "discount": 0.99}
    neural = {**common, **TINY, "covariance": "full", "loss": "logistic", "normalize": False}
    neural |= {"optimizer": functools.partial(optax.sgd, momentum=0.5), "learning_rate": 0.1}
    kinds = nj.NeuralUCB, nj.NTKUCB, nj.NeuralTS, nj.NeuralEpsilonGreedy
    networks = [kind(2, **neural) for kind in kinds] + [nj.NeuralUCB.paper(4, 2, unit_norm=False, num_arms=2)]
    ridges = [
        nj.LinUCB(2, rule=nj.rules.EpsilonGreedy(epsilon=0.1), **common),
        nj.LinTS(2, rule=nj.rules.Thompson(), **common),
        nj.KernelUCB(2, kernel="ntk", length_scale=1.0, depth=3, buffer_size=8, **common),
        nj.NeuralUCB0(2, network=nj.networks.NTKMLP(4, 2, True, True), covariance="dual", buffer_size=8, **common),
    ]
    assert all(isinstance(agent, nj.NeuralUCB) for agent in networks) and isinstance(ridges[1], nj.LinUCB)
    for agent in networks + ridges:
        state = jax.eval_shape(type(agent)(**vars(agent)).replace(exploration=1).init, KEY, X)
        assert type(state) is nj.State and state.gamma.shape == state.num_diverged.shape == () and state.covariance


def test_it_serves_saves_and_evaluates(tmp_path):
    agent, rng = nj.LinUCB(num_arms=2), np.random.default_rng(0)
    contexts, actions = rng.normal(size=(400, 2)), rng.integers(2, size=400)
    logs = contexts, actions, contexts[:, 0] * (1 - 2 * actions)
    cold = agent.init(key=KEY, context=X)
    state = agent.observe_batch(agent.observe(cold, context=X, action=0, reward=0.5), *logs, valid=actions == 0)
    state = agent.train(agent.update_batch(agent.update(state, X, 1, -0.5), *logs, valid=actions == 1), num_steps=3)
    nj.save(path=tmp_path / "state", state=state)
    state = nj.load(path=tmp_path / "state", like=cold)
    np.testing.assert_allclose(state.params, [[1, 0], [-1, 0]], atol=0.02)
    action, mean, bonus, propensity = agent.select(key=KEY, state=state, context=X, mask=None)
    assert (action, propensity, agent.probabilities(state, X).tolist()) == (0, 1, [1, 0]) and mean[0] > bonus[0] > 0
    assert agent.select_batch(KEY, state, contexts=np.stack([X, -X])).action.tolist() == [0, 1]
    assert agent.select_top(KEY, state, X, k=2).action.tolist() == [0, 1]
    assert agent.gradients(state, X).tolist() == np.kron(np.eye(2), X).tolist()
    warm = nj.offline.warm_start(agent, cold, *logs)
    estimate = nj.offline.evaluate(agent, warm, *logs, np.full(400, 0.5), method="doubly_robust", mask=None, key=KEY)
    assert isinstance(estimate, nj.offline.Estimate) and estimate.value == pytest.approx(0.8, abs=3 * estimate.stderr)


def test_it_simulates_in_every_environment(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c,y\n1,2,3,no\n2,2,4,yes\n")
    labelled = nj.envs.from_file(tmp_path / "a.csv", "y", drop=["b"], categorical=["c"], quiet=True)
    assert isinstance(labelled, nj.envs.Classification) and labelled.classes == ("no", "yes")
    for env in (labelled, nj.envs.Wheel(0.5, 0.1, per_arm=True), nj.envs.Synthetic("cosine", num_features=3)):
        assert jax.eval_shape(lambda key, e=env: e.draw(key, e.init(key), 0), KEY).rewards.shape == (env.num_arms,)
    env, sweep = nj.envs.Linear(num_arms=3, num_features=2, noise=0.1), {"exploration": [0, 1]}
    trace = nj.simulate(KEY, nj.LinUCB(), env, 9, 2, sweep=sweep, progress=False, checkpoint=tmp_path)
    assert isinstance(trace, nj.Trace) and trace.cumulative_regret.shape == (2, 2, 9)


def test_it_asks_the_theory():
    radius, rows, network = nj.ConfidenceRadius(), np.eye(2, dtype="f"), nj.networks.NTKMLP(4)
    agent = nj.LinUCB(regularization=nj.theory.suggested_regularization(radius), radius=radius)
    state, gram = agent.init(KEY, rows), nj.theory.ntk(rows, 2)
    point = agent.select_ellipsoid(state, axes=2.0)
    assert isinstance(point, nj.Point) and point.bonus == pytest.approx(2 * float(state.gamma))
    assert nj.theory.in_confidence_ball(state, np.zeros(2))
    assert nj.theory.empirical_ntk(network, network.init(KEY, X), rows).shape == gram.shape
    positive = [
        nj.theory.beta(9, 2, 1.0, radius),
        nj.theory.log_det_bound(9, 2, 1.0),
        nj.theory.linucb_regret_bound(9, 2, 1.0, radius),
        nj.theory.neuralucb_regret_bound(9, 2, nj.theory.effective_dimension(gram, 1.0), 1.0, radius),
        nj.theory.prescribed_learning_rate(9, 4, 2, 1.0),
        nj.theory.prescribed_train_steps(9, 2, 1.0, nj.theory.reward_norm(gram, X)),
        nj.theory.smallest_eigenvalue(gram),
    ]
    assert all(0 < value < np.inf for value in positive)


def test_it_uses_every_public_name_of_that_release():
    source, pinned = Path(__file__).read_text(), Path(__file__).with_name("public_api.txt").read_text()
    pinned = pinned.partition("# After 0.1.0")[0]
    names = re.findall(r"^nj\S+$", pinned, re.MULTILINE)
    assert names and [name for name in names if not re.search(rf"\.{name.split('.')[-1]}\b", source)] == []
