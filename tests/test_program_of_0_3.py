"""A program written against release 0.3.0. It must pass on every later release, so it may grow and never change."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj

KEY, X = jax.random.key(0), np.float32([0.5, -1.0])


class Counted(nj.covariances.Covariance):
    """Z as a multiple of the identity."""

    total: jax.Array = None

    def init(self, example: nj.covariances.Features):
        assert example.shape == (1, 1) and example.size > 0
        return self.replace(total=jnp.asarray(self.regularization, example.dtype))

    def prepare(self, features):
        return super().prepare(features)

    def variance(self, features):
        return jnp.sum(features.flat() ** 2, axis=-1) / self.total

    def add(self, features):
        return self.replace(total=self.total + 1)

    def add_if(self, features, valid):
        return super().add_if(features, valid)


class Doubled(nj.bonuses.Bonus):
    def width(self, state, features, confidence):
        return 2 * nj.bonuses.Confidence().width(state, features, confidence)


def test_it_brings_its_own_parts():
    agent = nj.NeuralUCB(2, covariance=Counted(), bonus=Doubled(), calibrate=False, normalize=False, exploration=1)
    state = agent.observe(agent.init(KEY, X), X, 0, 1.0)
    assert state.covariance.total == 2
    assert agent.select(KEY, state, X).bonus.tolist() == pytest.approx(
        2 * np.asarray(agent.uncertainty(state, X)), rel=1e-5
    )
    protocol, forms = nj.covariances.Covariance, nj.covariances
    assert all((protocol.variance, protocol.add, protocol.faded, protocol.log_det, protocol.with_arms))
    assert all(
        isinstance(form, protocol) for form in (forms.Diagonal(), forms.Dual(8), forms.Full(), forms.LastLayer())
    )
    assert nj.NeuralUCB.authors(regularization=0.1, nu=2.0).nu == 2


def test_it_explains_and_judges_a_policy():
    logs = [{"country": c, "arm": a, "click": int((c == "DE") == (a == "x"))} for c in ("DE", "FR") for a in "xy"] * 20
    policy = nj.Policy(["x", "y"], {"country": "DE"}, agent=nj.LinUCB, epsilon=0)
    policy.learn(logs[:16])
    policy.update(nj.Choice("x", 1, {"country": "DE"}), 1)
    assert policy.budget is None and policy.explain({"country": "FR"})["y"]["probability"] == 1
    assert [choice.arm for choice in policy.select_top({"country": "DE"}, 2)] == ["x", "y"]
    found = policy.evaluate([row | {"propensity": 0.5} for row in logs])
    assert (found["value"], found["difference"]) == pytest.approx((1, 0.5), abs=0.02)


def test_it_uses_every_name_that_is_new_in_that_release():
    source, pinned = Path(__file__).read_text(), Path(__file__).with_name("public_api.txt").read_text()
    names = re.findall(r"^nj\S+$", pinned.partition("# After 0.2.0")[2].partition("# After 0.3.0")[0], re.MULTILINE)
    assert names and [name for name in names if not re.search(rf"\.{name.split('.')[-1]}\b", source)] == []
