"""A policy keeps a budget."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax.policy import prices
from tests.logs import offers, rates
from tests.test_policy_decisions import FIRST, SECOND, fitted


@pytest.mark.parametrize("seed", range(5))
def test_the_prices_find_the_best_that_a_linear_programme_can(seed, monkeypatch):
    """The best reward is concave in the cost, with the price as its slope. So the chord between two prices lies
    below it by at most a quarter of their difference times that of their costs."""
    from scipy.optimize import linprog

    monkeypatch.setattr(prices, "STDERRS", 0)
    monkeypatch.setattr(prices, "EXPLORING_SHARE", 1)
    rng = np.random.default_rng(seed)
    means, costs = rng.random((100, 3)) + np.array([0, 0.3, 0.6]), rng.random((100, 3)) * [1, 10, 100]
    scores = prices.Scores(means, 0, None, means, means, means > -1, means < -1, np.tile(np.arange(3), (100, 1)), costs)
    for allowed in (3, 10, 25):
        chances = prices.within(scores, curve := prices.curve_of(scores, 0.06), allowed, 0.06)
        best = linprog(
            -means.ravel(), [costs.ravel()], [100 * allowed], np.repeat(np.eye(100), 3, 1), [1] * 100, (0.02, 1)
        )
        pair = np.sum(curve.costs > allowed) + np.array([-1, 0])
        most = 100 * np.ptp(curve.prices[pair]) * np.ptp(curve.costs[pair]) / 4
        assert np.sum(chances * costs) == pytest.approx(100 * allowed, rel=1e-9)
        assert -1e-7 < -best.fun - np.sum(chances * means) < most + 1e-7 < -0.01 * best.fun


def test_random_choices_take_a_tenth_of_the_budget_at_most_and_every_arm_keeps_a_chance():
    means, costs = np.tile([0.5, 0.9, 0.9, 0.1], (50, 1)), np.tile([0.0, 1, 30, 300], (50, 1))
    scores = prices.Scores(means, 0, None, means, means, means > -1, means < -1, np.tile(np.arange(4), (50, 1)), costs)
    curve = prices.curve_of(scores, 0.04)
    assert prices.within(scores, curve, 100, 0.04)[0] == pytest.approx([0.01, 0.97, 0.01, 0.01])
    chances = prices.within(scores, curve, 1, 0.04)[0]  # the second arm's 0.01 leaves 0.09 to the two dear ones
    assert chances[2:] * [30, 300] == pytest.approx([0.045, 0.045]) and chances @ costs[0] == pytest.approx(1)
    assert prices.within(scores, curve, 0, 0.04).min() > 0


@pytest.mark.slow
def test_a_budget_believes_only_the_differences_that_new_rows_bear_out():
    def trust(means):
        frame = offers(1500, 0, means).assign(usd=1, noise=np.random.default_rng(1).normal(size=(1500, 30)).tolist())
        return fitted(frame, cost="usd")._snapshot.costs.trust

    assert trust(lambda age: np.full((len(age), 3), 0.2)) < 0.4 and trust(lambda age: 3 * rates(age)) > 0.7


PRICES = {"a": 0.01, "b": 0.001, "c": 0.0001}


def priced(frame):
    return frame.assign(usd=frame.action.map(PRICES) * frame.age / 40)


def spent(policy):
    ages = np.linspace(18, 62, 100)
    return np.mean(
        [
            sum(x["probability"] * PRICES[arm] * age / 40 for arm, x in policy.explain({"age": age}).items())
            for age in ages
        ]
    )


@pytest.mark.slow
def test_a_budget_is_kept_changed_and_follows_a_doubled_price(command):
    priced(FIRST).to_csv("logs.csv", index=False)
    line = "fit logs.csv --agent lin-ucb --cost usd --out p.npz --seed 0 --budget"
    assert "needs at least 0.00011" in command(f"{line} 0.0001")[2]
    found = json.loads(command(f"{line} 0.002 --serving-out s.npz --json")[1])["held_out"]
    rewards = [point["reward"]["value"] for point in found["curve"]]
    assert 0.0015 < found["cost"]["value"] < 0.0022 and rewards[-1] > rewards[0] + 0.05
    policy = nj.Policy.load("p.npz", seed=0)
    assert policy.fields == ("age",) and 0.0018 < spent(policy) < 0.0021
    assert policy.explain({"age": 60})["a"]["cost"] == pytest.approx(0.015, rel=0.05)
    assert 0.0009 < spent(nj.Policy.load("s.npz", budget=0.001)) < 0.00105
    assert 0.0018 < spent(nj.Policy.load("p.npz", epsilon=0.3)) < 0.0021
    with pytest.raises(ValueError, match="Change the whole policy"):
        nj.Policy.load("s.npz").drop_arms(["c"])
    with pytest.raises(ValueError, match="Not even the cheapest"):
        policy.drop_arms(["b", "c"])
    priced(SECOND).eval("usd = 3 * usd").to_csv("dear.csv", index=False)
    status, out, _ = command("evaluate dear.csv --policy p.npz --gate not-worse")
    assert status == 1 and "and exceeds it" in out
    rng, costs = np.random.default_rng(0), []
    for age in rng.uniform(18, 62, 2000):
        choice = policy.select({"age": age})
        costs.append(PRICES[choice.arm] * age / 40 * (1 + (choice.arm == "a")))
        policy.update(
            json.loads(json.dumps(choice)), rng.random() < rates([age])[0, "abc".index(choice.arm)], costs[-1]
        )
    assert 0.0014 < np.mean(costs[1000:]) < 0.0023
    (resumed := nj.Policy.load("p.npz")).learn(priced(SECOND).eval("usd = 2 * usd"))
    assert 0.0016 < 2 * spent(resumed) < 0.0022
    resumed.add_arms(["new"]), resumed.drop_arms(["b"])
    assert (
        sum(x["probability"] * x["cost"] for age in SECOND.age[:100] for x in resumed.explain({"age": age}).values())
        < 0.24
    )


@pytest.mark.slow
def test_a_policy_that_learns_once_a_day_keeps_its_budget_from_the_day_after_a_price_has_doubled():
    policy, rng = fitted(priced(FIRST), cost="usd", budget=0.002), np.random.default_rng(0)
    for _ in range(3):
        day = pd.DataFrame({"age": rng.uniform(18, 62, 500)})
        day[["action", "propensity"]] = [choice[:2] for choice in policy.select_batch(day)]
        chances = np.sum(rates(day.age) * (day.action.to_numpy()[:, None] == list(PRICES)), axis=1)
        policy.learn(priced(day).assign(reward=1 * (rng.random(500) < chances)).eval("usd = 2 * usd"))
        assert 0.8 < 2 * spent(policy) / 0.002 < 1.15
    found = policy.evaluate(priced(SECOND).eval("usd = 2 * usd"))
    assert found["best_arm_name"] != "a" and found["best_mix"]["cost"]["value"] < 0.0022


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nj.Policy(["a"], agent=nj.LinUCB, budget=1).update(nj.Choice("a", 1, {}), 1), "knows no cost"),
        (lambda: fitted().evaluate(SECOND, against=fitted(minimize=True)), "cannot be compared"),
        (lambda: fitted(budget=1), "A budget needs costs"),
        (lambda: fitted().update(nj.Choice("a", 1, {"age": 1}), 1, cost=1), "keeps no costs"),
        (lambda: fitted(priced(FIRST).eval("usd = -usd"), cost="usd"), "is negative"),
        (lambda: nj.Policy(["a", "b"], agent=nj.LinTS, budget=1), "needs the rule UCB"),
        (lambda: nj.Policy(["a", "b"], agent=nj.LinUCB, budget=1).select_top(None, 2), "slate"),
        (lambda: nj.Policy({"a": {"x": 1}}, agent=nj.LinUCB, budget=1).select(None, {"b": {"x": 2}}), "add_arms first"),
    ],
)
def test_what_could_not_be_kept_or_compared_is_refused(call, message):
    with pytest.raises(ValueError, match=message), warnings.catch_warnings(action="ignore"):
        call()
