"""A policy explains its choices, is judged on new logs, and says what to ship."""

import html.parser
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax.offline.estimators import Rounds, difference_of
from neuralucb_jax.reports.decision import Tolerance, not_worse
from tests.logs import OFFERS, offers, rates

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


@pytest.mark.slow
def test_a_reports_intervals_cover_the_truth_and_are_no_wider_than_they_must_be():
    """Over n logs, errors in standard errors have a mean of 0 ± 1/√n and a deviation of 1 ± 1/√(2n)."""
    good, poor, ages, n = fitted(), fitted(FIRST.assign(reward=1 - FIRST.reward)), np.linspace(18, 62, 400), 100
    each = [[policy.explain({"age": age}) for age in ages] for policy in (good, poor)]
    chances = [[[arms[arm]["probability"] for arm in OFFERS] for arms in own] for own in each]
    first, second = np.sum(chances * rates(ages), axis=2).mean(axis=1)
    reports = [good.evaluate(offers(2000, seed), against=poor) for seed in range(1, n + 1)]
    for name, truth in {"interval": first, "difference_interval": first - second}.items():
        low, high = np.transpose([report[name] for report in reports])
        errors = ((low + high) / 2 - truth) / ((high - low) / 2 / 1.96)
        assert abs(errors.mean()) < 3 / n**0.5 and abs(errors.std() - 1) < 3 / (2 * n) ** 0.5


def test_a_saved_policy_is_judged_against_the_log_or_another_and_gates(command):
    good, poor = fitted(), fitted(FIRST.assign(reward=1 - FIRST.reward))
    good.save("good.npz"), poor.save("poor.npz"), SECOND.to_csv("new.csv", index=False)
    found, saved = good.evaluate(SECOND, against=poor), Path("good.npz").read_bytes()
    assert found["verdict"] == "better"
    assert good.evaluate(SECOND, against="good.npz")["difference_interval"] == pytest.approx([0, 0], abs=1e-9)
    cases = [("good.npz", "better", 0), ("poor.npz", "not-worse", 1), ("good.npz --against good.npz", "better", 1)]
    lines = [command(f"evaluate new.csv --policy {policy} --gate {gate}") for policy, gate, _ in cases]
    assert [status for status, *_ in lines] == [status for *_, status in cases]
    said = ["is better than the logging", "is worse than the logging", "is not yet known to differ from good.npz"]
    assert all(words in out.splitlines()[0] for words, (_, out, _) in zip(said, lines, strict=True))
    assert Path("good.npz").read_bytes() == saved and good.state.num_observations == 3000
    with pytest.raises(ValueError, match="already learned it"):
        good.evaluate(FIRST)
    good.save("served.npz", serving_only=True)
    assert "cannot recognise rows" in good.evaluate(SECOND, against="served.npz")["warnings"][-1]


@pytest.mark.slow
def test_the_rows_of_an_arm_that_the_policy_lacks_still_count_for_the_logging_policy():
    policy, logs = fitted(FIRST[FIRST.action != "c"]), SECOND.drop(columns="propensity")
    found = policy.evaluate(logs.assign(reward=logs.reward.where(logs.action != "c", 1)))
    assert (found["rows"], found["verdict"]) == (3000, "worse") and found["value"] == pytest.approx(0.29, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.01, 0.3])
def test_the_interval_of_a_difference_covers_the_truth(rate):
    rng, covered = np.random.default_rng(0), []
    for _ in range(2000):
        arms = rng.integers(3, size=3000)
        rewards, guess = 1.0 * (rng.random(3000) < rate * np.array([1.5, 1, 0.5])[arms]), np.full(3000, rate)
        first, second = (Rounds(3.0 * (arms == arm), rewards, guess, guess) for arm in (0, 2))
        found = np.array([difference_of(first, second), difference_of(first, None)])
        covered.append(np.abs(found[:, 0] - [rate, rate / 2]) < 1.96 * found[:, 1])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=4 * (0.95 * 0.05 / 2000) ** 0.5)


def test_the_page_stands_alone_and_shows_names_as_text(command):
    name, tags = "<script>$x_$", []
    FIRST.replace({"action": {"a": name}}).assign(height=SECOND.age).to_csv("logs.csv", index=False)
    found = json.loads(command("fit logs.csv --agent lin-ucb --out p.npz --html p.html --json")[1])
    assert found["influences"][0] == ["age", pytest.approx(0.5, abs=0.1)] and found["influences"][1][1] < 0.2
    assert dict(found["shares"])[name] == pytest.approx(0.45, abs=0.1)
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes).get("src", "")[:5]))
    parser.feed(Path("p.html").read_text())
    assert [tag for tag in tags if tag[0] in ("img", "script", "link")] == [("img", "data:")] * 4
    assert "is no page" in command("fit logs.csv --out q.npz --html logs.csv")[2]


@pytest.mark.parametrize(
    ("means", "decision", "advice"),
    [
        (rates, "policy", "Ship this policy."),
        (lambda age: np.tile([0.1, 0.3, 0.18], (len(age), 1)), "arm", "Ship the best single arm, 'b'."),
        (lambda age: np.full((len(age), 3), 0.2), "neither", "Ship neither"),
    ],
)
def test_the_report_leads_with_what_to_ship(means, decision, advice, command):
    for seed in range(2):
        offers(8000, seed, means).to_csv(f"{seed}.csv", index=False)
    for line in ("fit 0.csv --agent lin-ucb --out p.npz --seed 0", "evaluate 1.csv --policy p.npz"):
        first, _, second = command(f"{line} --html p.html")[1].splitlines()[:3]
        assert first.startswith(advice) and "the logging policy: its mean" in first and "the best single arm" in second
        assert ("one arm does as well" in second) == (decision != "policy")
        assert html.unescape(Path("p.html").read_text().split("<p>")[1]).startswith(advice)
    assert nj.Policy.load("p.npz").evaluate("1.csv")["decision"] == decision


def test_segments_name_where_the_policy_plays_which_arm_and_what_it_gains():
    def log(seed):
        frame = offers(12_000, seed).assign(plan=np.random.default_rng(seed + 9).choice(["Pro", "Free"], 12_000))
        clicks = np.random.default_rng(seed + 5).random(12_000) < 0.1 + 0.6 * (frame.action == "c")
        return frame.assign(reward=frame.reward.mask(frame.plan == "Pro", 1 * clicks))

    found = {segment["arm"]: segment for segment in fitted(log(0)).evaluate(log(1))["segments"]}
    assert found["c"]["where"] in ("plan is 'Pro'", "plan is not 'Free'") and found["c"]["share"] == pytest.approx(
        0.5, abs=0.02
    )
    assert re.search(r"and age under (3[7-9]|4[0-3])$", found["a"]["where"]) and "age from" in found["b"]["where"]
    assert found["c"]["difference"] == pytest.approx(0.95 * 0.4, abs=np.ptp(found["c"]["difference_interval"]))


@pytest.mark.parametrize("looks", [1, 7])
def test_a_policy_that_is_worse_by_the_margin_seldom_passes_over_all_looks(looks):
    rng, passes = np.random.default_rng(0), []
    for _ in range(300):
        arms = rng.integers(2, size=500 * looks)
        rewards, guess = 1.0 * (rng.random(len(arms)) < np.array([0.228, 0.24])[arms]), np.full(len(arms), 0.24)
        results = []
        for rows in range(500, len(arms) + 1, 500):
            value, stderr = difference_of(
                *(Rounds(2.0 * (arms == arm)[:rows], rewards[:rows], guess[:rows], guess[:rows]) for arm in (0, 1))
            )
            found = {"difference": value, "difference_interval": [value - 1.96 * stderr, value + 1.96 * stderr]}
            results.append(not_worse(found | {"difference_method": ""}, 0.24, 1, rows, Tolerance(0.05, looks)))
        passes.append(any(result["not_worse"] for result in results))
    assert 0 < np.mean(passes) <= 0.05


def test_the_gate_asks_for_the_rows_that_would_show_a_policy_to_be_no_worse(command):
    fitted().save("a.npz"), fitted(epsilon=0.08).save("b.npz"), offers(200, 2).to_csv("few.csv", index=False)
    policy, other = fitted(epsilon=0.25), fitted()  # it loses 8% by exploring more
    few = [policy.evaluate(offers(300, seed), against=other, margin=0.09) for seed in range(10, 30)]
    assert np.median([found["rows_needed"] or 0 for found in few]) > 100
    many = offers(20_000, 4)
    assert [policy.evaluate(many, against=other, margin=margin)["not_worse"] for margin in (0.05, 0.12)] == [
        False,
        True,
    ]
    status, out, _ = command("evaluate few.csv --policy b.npz --against a.npz --gate not-worse --margin 0.01")
    assert status == 1 and "more rows would show that" in out
    assert command("evaluate few.csv --policy b.npz --against a.npz --gate not-worse --margin 0.2")[0] == 0
    with pytest.raises(ValueError, match="margin must be a share"):
        policy.evaluate(SECOND, margin=5)
