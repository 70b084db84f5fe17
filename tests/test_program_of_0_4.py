"""A program written against release 0.4.0. It must pass on every later release, so it may grow and never change."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj

KEY, X = jax.random.key(0), np.float32([0.5, -1.0])


class Descent(nj.Trainer):
    """Plain gradient descent, which counts its steps."""

    rate: float = 0.05

    def init(self, key, theta):
        return jnp.int32(0)

    def run(self, state, theta, loss, data: nj.Data, steps):
        def step(index, theta):
            slope = jax.grad(loss)(theta, data.batch(index))
            return jax.tree.map(lambda x, g: x - self.rate * g, theta, slope)

        assert jnp.shape(data.size) == jnp.shape(data.step) == ()
        return jax.lax.fori_loop(0, steps, step, theta), state + steps


def test_it_brings_a_trainer_and_a_loss_and_weighs_its_rows():
    tuning = nj.Tuning(averaged_share=0, kalman=0, newton=0)
    agent = nj.NeuralUCB(1, trainer=Descent(), loss=lambda f, r: (f - r) ** 2 / 2, tuning=tuning, train_steps=100)
    rewards = np.arange(40.0) % 2
    rows = np.tile(X, (40, 1)), np.zeros(40, int), rewards
    state = agent.update_batch(agent.init(KEY, X), *rows, weights=1 + 3 * rewards)
    assert agent.select(KEY, state, X).mean[0] == pytest.approx(0.8, abs=0.08)
    assert callable(nj.covariances.Covariance.add_rows)


def test_it_compares_tuned_agents_in_batches():
    agents, tasks = {"linear": nj.LinUCB()}, {"task": nj.envs.Linear()}
    found = nj.compare(KEY, agents, tasks, 400, 2, batch=20, sweep={"linear": {"rule.epsilon": [0.0, 1.0]}})
    assert found.settings == {"task": {"linear": {"rule.epsilon": 0.0}}}


def test_it_sums_late_rewards_serves_a_batch_and_gates():
    def log(first):
        rows = np.arange(first, first + 400)
        arms, countries = np.array(["x", "y"])[rows % 2], np.array(["DE", "FR"])[rows // 2 % 2]
        requests = {"request": rows, "user": rows, "country": countries, "arm": arms, "propensity": np.full(400, 0.5)}
        paid = np.repeat(rows[(arms == "x") == (countries == "DE")], 2)
        return requests, {"request": paid, "reward": np.ones(len(paid))}

    (logs, rewards), options = log(0), {"key": "request", "default_reward": 0, "combine": "sum", "unit": "user"}
    policy = nj.Policy.from_logs(logs, rewards=rewards, wait=0, agent=nj.LinUCB, epsilon=0, **options)
    assert [choice.arm for choice in policy.select_batch([{"country": "DE"}, {"country": "FR"}])] == ["x", "y"]
    with pytest.raises(ValueError, match="reward"):
        policy.check_outcome(float("nan"))
    logs, rewards = log(400)
    found = policy.evaluate(logs, rewards=rewards, margin=0.1, looks=3)
    assert found["not_worse"] and found["value"] == pytest.approx(2, abs=0.02)


def test_it_uses_every_name_that_is_new_in_that_release():
    source, pinned = Path(__file__).read_text(), Path(__file__).with_name("public_api.txt").read_text()
    names = re.findall(r"^nj\S+$", pinned.partition("# After 0.3.0")[2].partition("# After 0.4.0")[0], re.MULTILINE)
    assert names and [name for name in names if not re.search(rf"(\.|def ){name.split('.')[-1]}\b", source)] == []
