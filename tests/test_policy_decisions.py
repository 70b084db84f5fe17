"""A policy explains its choices, is judged on new logs, and keeps a budget."""

import html.parser
import io
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax.offline.estimators import Rounds, difference_of
from neuralucb_jax.policy import prices
from tests.logs import offers, rates, worth

FIRST, SECOND = offers(3000), offers(3000, 1)


def fitted(logs=FIRST, **options):
    return nj.Policy.from_logs(logs, **{"agent": nj.LinUCB, "seed": 0, **options})


def test_an_explanation_has_the_ridge_regressions_figures_and_changes_nothing():
    policy, twin, x = fitted(), fitted(), np.c_[(FIRST.age - FIRST.age.mean()) / FIRST.age.std(ddof=0), np.ones(3000)]
    for arm, figures in policy.explain({"age": FIRST.age[0]}).items():
        own = x[FIRST.action == arm]
        inverse = np.linalg.inv(own.T @ own + np.eye(2))
        expected = x[0] @ inverse @ own.T @ FIRST.reward[FIRST.action == arm], (x[0] @ inverse @ x[0]) ** 0.5
        assert (figures["mean"], figures["bonus"]) == pytest.approx(expected, abs=1e-4)
    chances = {arm: figures["probability"] for arm, figures in policy.explain({"age": 20}, ["b", "c"]).items()}
    assert chances == pytest.approx({"b": 0.025, "c": 0.975})
    assert [policy.select({"age": 20}) for _ in range(60)] == [twin.select({"age": 20}) for _ in range(60)]


def test_a_slate_has_different_arms_with_conditional_propensities(command):
    (policy := fitted()).save("p.npz")
    slate = policy.select_top({"age": 20}, 3)
    assert [choice.arm for choice in slate] == ["a", "c", "b"]
    assert [choice.propensity for choice in slate] == pytest.approx([0.95 + 0.05 / 3, 0.975, 1])
    with pytest.raises(ValueError, match="4 different arms"):
        policy.select_top({"age": 20}, 4)
    Path("r.csv").write_text("age\n20\n60\n")
    rows = pd.read_csv(io.StringIO(command("choose p.npz r.csv --top 2 --explain --seed 0")[1]))
    assert rows[["arm", "arm_2"]].to_numpy().tolist() == [["a", "c"], ["b", "c"]]
    assert rows.mean_b[1] == pytest.approx(policy.explain({"age": 60})["b"]["mean"])


def test_a_saved_policy_is_judged_against_the_log_or_another_and_gates(command):
    good, poor = fitted(), fitted(FIRST.assign(reward=1 - FIRST.reward))
    good.save("good.npz"), poor.save("poor.npz"), SECOND.to_csv("new.csv", index=False)
    found, saved = good.evaluate(SECOND, against=poor), Path("good.npz").read_bytes()
    assert abs(found["value"] - worth(good)) < 3 * found["stderr"] < 0.05
    assert abs(found["difference"] - worth(good) + worth(poor)) < np.ptp(found["difference_interval"]) < 0.08
    assert good.evaluate(SECOND, against="good.npz")["difference_interval"] == pytest.approx([0, 0], abs=1e-9)
    cases = [("good.npz", "better", 0), ("poor.npz", "not-worse", 1), ("good.npz --against good.npz", "better", 1)]
    lines = [command(f"evaluate new.csv --policy {policy} --gate {gate}") for policy, gate, _ in cases]
    assert [status for status, *_ in lines] == [status for *_, status in cases]
    said = ["is better than the logging", "is worse than the logging", "is not yet known to differ from good.npz"]
    assert all(words in out.splitlines()[0] for words, (_, out, _) in zip(said, lines, strict=True))
    assert Path("good.npz").read_bytes() == saved and good.state.num_observations == 3000
    with pytest.raises(ValueError, match="already learned it"):
        good.evaluate(FIRST)


@pytest.mark.slow
def test_the_rows_of_an_arm_that_the_policy_lacks_still_count_for_the_logging_policy():
    policy, logs = fitted(FIRST[FIRST.action != "c"]), SECOND.drop(columns="propensity")
    found = policy.evaluate(logs.assign(reward=logs.reward.where(logs.action != "c", 1)))
    assert (found["rows"], found["verdict"]) == (3000, "worse") and found["value"] == pytest.approx(0.29, abs=0.04)


@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_the_interval_of_a_difference_covers_the_truth(rate):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        arms = rng.integers(3, size=3000)
        rewards, guess = 1.0 * (rng.random(3000) < rate * np.array([1.5, 1, 0.5])[arms]), np.full(3000, rate)
        first, second = (Rounds(3.0 * (arms == arm), rewards, guess, guess) for arm in (0, 2))
        found = np.array([difference_of(first, second), difference_of(first, None)])
        covered.append(np.abs(found[:, 0] - [rate, rate / 2]) < 1.96 * found[:, 1])
    assert (np.mean(covered, axis=0) >= 0.9).all() and (np.mean(covered, axis=0) < 0.995).all()


def test_the_page_stands_alone_and_shows_names_as_text(command):
    name, tags = "<script>$x_$", []
    FIRST.replace({"action": {"a": name}}).assign(height=SECOND.age).to_csv("logs.csv", index=False)
    found = json.loads(command("fit logs.csv --agent lin-ucb --out p.npz --html p.html --json")[1])
    assert found["influences"][0] == ["age", pytest.approx(0.5, abs=0.1)] and found["influences"][1][1] < 0.2
    assert dict(found["shares"])[name] == pytest.approx(0.45, abs=0.1)
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes).get("src", "")[:5]))
    parser.feed(Path("p.html").read_text())
    assert [tag for tag in tags if tag[0] in ("img", "script", "link")] == [("img", "data:")] * 3
    assert "is no page" in command("fit logs.csv --out q.npz --html logs.csv")[2]


def test_the_prices_find_the_best_that_a_linear_programme_can(monkeypatch):
    from scipy.optimize import linprog

    monkeypatch.setattr(prices, "STDERRS", 0)
    rng = np.random.default_rng(0)
    means, costs = rng.random((100, 3)) + np.array([0, 0.3, 0.6]), rng.random((100, 3)) * [1, 10, 100]
    scores = prices.Scores(means, 0, None, means, means, means > -1, means < -1, costs)
    for allowed in (3, 10, 25):
        chances = prices.within(scores, prices.curve_of(scores, 0.06), allowed, 0.06)
        best = linprog(
            -means.ravel(), [costs.ravel()], [100 * allowed], np.repeat(np.eye(100), 3, 1), [1] * 100, (0.02, 1)
        )
        assert (np.sum(chances * costs), np.sum(chances * means)) == pytest.approx((100 * allowed, -best.fun), rel=5e-3)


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
    assert "needs at least 0.0002" in command(f"{line} 0.0001")[2]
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
