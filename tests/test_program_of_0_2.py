"""A program written against release 0.2.0. It must pass on every later release, so it may grow and never change."""

import json
import re
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import neuralucb_jax as nj

KEY, X = jax.random.key(0), np.float32([0.5, -1.0])


class Worst(nj.rules.ProbabilityRule):
    def probabilities(self, estimates: nj.rules.Estimates):
        assert estimates.width.shape == estimates.mean.shape
        assert np.shape(estimates.num_observations) == np.shape(estimates.reward_scale) == ()
        return jax.nn.softmax(-1e3 * estimates.mean, where=estimates.mask)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(nn.tanh(nn.Dense(3, name="body")(x)))


def test_it_builds_the_new_agents_and_environments():
    user = {"age": 35.0, "id": nj.Category(index=7, size=100)}
    offer = nj.Candidates(shared=user, arms={"item": nj.Category(np.arange(3), 9), "price": np.ones(3)})
    for agent, context in [
        (nj.Auto(num_arms=3, loss="logistic"), user),
        (nj.Blend(members=(nj.LinUCB(), nj.NeuralUCB()), rule=nj.rules.SquareCB(scale=1.0)), offer),
        (nj.Ensemble(3, size=2, rule=nj.rules.Softmax(temperature=1.0)), X),
    ]:
        state = jax.eval_shape(lambda agent=agent, context=context: agent.init(KEY, context))
        assert jax.eval_shape(agent.probabilities, state, context).shape == (3,)
    noisy = nj.envs.Clicks, nj.envs.CurvedClicks, nj.envs.Revenue, nj.envs.Segments, nj.envs.SharedLinear
    for env in (kind(num_arms=4) for kind in noisy):
        assert jax.eval_shape(lambda key, e=env: e.draw(key, e.init(key), 0), KEY).rewards.shape == (4,)


def test_it_starts_from_a_pretrained_network():
    pretrained = Encoder().init(jax.random.key(1), X)
    agent = nj.NeuralUCB(2, network=Encoder(), trainable=["head"], normalize=False)
    state = agent.init(KEY, X, variables=pretrained)
    np.testing.assert_allclose(agent.select(KEY, state, X).mean, Encoder().apply(pretrained, X), atol=1e-5)


def test_it_changes_arms_and_asks_why():
    agent = nj.LinUCB(2)
    state = agent.update(agent.init(KEY, X), X, 1, 1.0)
    agent, state = agent.add_arms(state, count=2)
    agent, state = agent.drop_arms(state, arms=[0])
    report = agent.diagnose(state)
    assert report["plays"].tolist() == [1, 0, 0] and {"error", "noise", "coverage", "penalty"} <= set(report)
    np.testing.assert_allclose(agent.uncertainty(state, X) ** 2, [1.25 / 2.25, 1.25, 1.25], rtol=1e-5)

    priced = nj.LinUCB()
    state = priced.init(KEY, nj.Candidates(X, np.zeros((1, 1))))
    assert priced.select_continuous(KEY, state, shared=X, low=1.0, high=2.0).context == pytest.approx(2, abs=0.01)


def test_it_compares_a_rule_of_its_own():
    contexts = np.random.default_rng(0).normal(size=(60, 1))
    task = nj.envs.Table(contexts, expected_rewards=contexts * [1, -1], shuffle=False)
    agents = {"best": nj.LinUCB(task.num_arms), "worst": lambda env: nj.LinUCB(env.num_arms, rule=Worst())}
    results = nj.compare(KEY, agents, {"sides": task}, 60, num_seeds=2, keep_states=True, keep_predictions=True)
    assert isinstance(results, nj.Comparison) and results.states["sides"]["best"].num_observations.tolist() == [60, 60]
    frame = results.table("frame", baseline="worst").set_index("agent")
    assert frame.regret["worst"] == pytest.approx(results.traces["sides"]["worst"].regret.sum() / 2)
    assert frame.difference["best"] < -50 and results.plot(kind="bounds").axes
    kept = results.predictions["sides"]["best"]
    assert isinstance(kept, nj.Predictions)
    assert kept.means.shape == kept.bonuses.shape == kept.expected_rewards.shape == (2, 60, 2)


def test_it_serves_a_policy(tmp_path):
    logs = [{"country": c, "arm": a, "click": int((c == "DE") == (a == "x"))} for c in ("DE", "FR") for a in "xy"] * 20
    policy = nj.Policy.from_logs(logs, action="arm", reward="click", agent=nj.LinUCB, epsilon=0)
    policy.learn(logs, again=True)  # the upgrade step for a log that is learned twice
    choice = policy.select(record={"country": "FR"}, arms=["x", "y"])
    assert isinstance(choice, nj.Choice) and tuple(choice) == ("y", 1, {"country": "FR"}, None)
    policy.update(json.loads(json.dumps(choice)), reward=1)
    policy.add_arms(["z"])
    policy.drop_arms(["y"])
    policy.update(choice._asdict(), 1)
    policy.save(tmp_path / "policy.npz", serving_only=False)
    policy = nj.Policy.load(tmp_path / "policy.npz", seed=1)
    assert (policy.arms, policy.fields, policy.num_discarded) == (("x", "z"), ("country",), 1)
    assert isinstance(policy.agent, nj.LinUCB) and policy.state.num_observations == 161
    assert nj.Policy(arms=["x"], example={"country": "DE"}, agent=nj.LinUCB()).select({"country": "US"}).arm == "x"


def test_it_uses_every_name_that_is_new_in_that_release():
    source, pinned = Path(__file__).read_text(), Path(__file__).with_name("public_api.txt").read_text()
    pinned = pinned.partition("# After 0.1.0")[2].partition("# After 0.2.0")[0]
    names = re.findall(r"^nj\S+$", pinned, re.MULTILINE)
    assert names and [name for name in names if not re.search(rf"\.{name.split('.')[-1]}\b", source)] == []
