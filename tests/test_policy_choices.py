"""A policy chooses well from logs with typos, sorted or drifting ones, and those with outcomes among their columns."""

import json

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from benchmarks import alarms
from tests.logs import OFFERS, offers, rates, worth

AGES = np.linspace(18, 62, 1000)
GOOD = 0.27  # the best policy earns 0.3, and random play 0.19
SHORT = offers(6000)


def fitted(frame, **options):
    return nj.Policy.from_logs(frame, **{"agent": nj.LinUCB, "seed": 0, **options})


def swapped(age):
    return rates(age)[:, [1, 0, 2]]


def changed(rows=6000):
    """The first two offers swap their rates after 6,000 rows."""
    return pd.concat([SHORT, offers(rows, 1, swapped)], ignore_index=True)


@pytest.mark.parametrize("agent", [nj.LinUCB, pytest.param(None, marks=pytest.mark.slow)])
def test_arms_on_trial_share_a_tenth_of_the_choices_with_exact_propensities(agent):
    frame = SHORT.copy()
    frame.loc[[7, 8], ["action", "reward"]] = [["aa", 1], ["bb", 1]]
    (policy := fitted(frame, agent=agent)).add_arms(["new"])
    choices = pd.DataFrame([c[:2] for c in policy.select_batch([{"age": 25}] * 3000)], columns=["arm", "propensity"])
    propensities, shares = choices.groupby("arm").propensity, choices.arm.value_counts(normalize=True).sort_index()
    assert (propensities.nunique() == 1).all() and propensities.first().sum() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(shares, propensities.first(), atol=0.02)
    assert 0.02 < propensities.first().drop(OFFERS).sum() <= 0.1 and shares.idxmax() == "a"


@pytest.mark.parametrize("agent", [nj.LinUCB, pytest.param(None, marks=pytest.mark.slow)])
def test_a_new_arm_that_is_best_gets_most_choices_within_four_days(agent):
    policy, rng, shares = fitted(SHORT, agent=agent), np.random.default_rng(0), []
    policy.add_arms(["new"])
    for _ in range(4):
        day = pd.DataFrame({"age": rng.uniform(18, 62, 2000)})
        day[["action", "propensity"]] = [choice[:2] for choice in policy.select_batch(day)]
        chances = np.sum(rates(day.age) * (day.action.to_numpy()[:, None] == OFFERS), 1) + 0.45 * (day.action == "new")
        policy.learn(day.assign(reward=1 * (rng.random(2000) < chances)))
        shares.append(np.mean(day.action == "new"))
    assert shares[0] < 0.11 and shares[-1] > 0.5


def test_optimism_alone_gives_an_unknown_arm_with_features_a_tenth():
    frame = SHORT.assign(size=SHORT.action.map({"a": 1.0, "b": 2.0, "c": 3.0}))
    policy = fitted(frame, arm_features=["size"], epsilon=0)
    offer = {"a": {"size": 1}, "b": {"size": 2}, "new": {"size": 2}}
    assert 0.02 < np.mean([policy.select({"age": 25}, offer).arm == "new" for _ in range(600)]) < 0.125


def test_fit_names_a_rare_arm_and_can_drop_it(command):
    SHORT.assign(action=["aa", *SHORT.action[1:]]).to_csv("logs.csv", index=False)
    assert "until they have more: 'aa'" in command("fit logs.csv --agent lin-ucb --out p.npz")[1]
    found = json.loads(command("fit logs.csv --agent lin-ucb --out q.npz --drop-arm aa --json")[1])
    assert (found["arms"], found["on_trial"], found["discarded"]) == (["a", "b", "c"], [], 1)
    assert "no arm 'ab'" in command("fit logs.csv --agent lin-ucb --out r.npz --drop-arm ab")[2]


@pytest.mark.slow
@pytest.mark.parametrize("column", ["reward", "action", "age"])
def test_the_order_of_a_sorted_log_does_not_matter(column):
    policy = fitted(offers(40_000).sort_values(column, ascending=False), agent=None)
    assert policy.agent.discount == 1 and worth(policy) > GOOD


def test_it_forgets_where_rewards_drift_and_reports_the_newest_rows(command):
    changed().to_csv("logs.csv", index=False)
    found = json.loads(command("fit logs.csv --agent lin-ucb --out p.npz --json")[1])
    truth, estimate = worth(nj.Policy.load("p.npz", seed=0), swapped), found["held_out"]["policy"]
    assert found["discount"] < 1 and truth > GOOD and abs(estimate["value"] - truth) < 2.5 * estimate["stderr"]
    assert json.loads(command("fit logs.csv --agent lin-ucb --out q.npz --discount 1 --json")[1])["discount"] == 1


@pytest.mark.parametrize("spelled", [str, lambda t: t.strftime("%d.%m.%Y %H:%M"), lambda t: t.value // 10**6])
def test_a_time_column_says_which_rows_are_newest(spelled):
    frame = changed()
    frame["created_at"] = list(map(spelled, pd.date_range("2026-01-05", periods=len(frame), freq="10min")))
    with pytest.warns(UserWarning, match="drift"):
        policy = fitted(frame.sample(frac=1, random_state=0))
    assert policy.fields == ("age",) and worth(policy, swapped) > GOOD


def test_a_later_log_starts_the_forgetting_and_a_steady_one_does_not():
    (policy := fitted(offers(30_000))).learn(offers(6000, 1))
    assert policy.agent.discount == 1
    with pytest.warns(UserWarning, match="drift"):
        policy.learn(offers(8000, 2, swapped))
    assert worth(policy, swapped) > GOOD


@pytest.mark.parametrize("logger", alarms.LOGGERS)
def test_clean_logs_pass_and_are_remembered_whole_whoever_logged_them(logger):
    assert [alarms.verdict(alarms.log(seed, 3000, logger)) for seed in range(100, 103)] == ["keeps"] * 3


@pytest.mark.parametrize("name", ["clicked", "dwell", "latency"])
def test_an_outcome_is_refused_by_name_until_it_is_dropped_or_kept(name):
    rng, clicks = np.random.default_rng(1), SHORT.reward
    outcomes = {
        "clicked": clicks,
        "dwell": clicks * rng.exponential(30, len(clicks)),
        "latency": rng.lognormal(0.3 * (SHORT.action == "b"), 0.5),
    }
    frame = SHORT.assign(reward=clicks * rng.lognormal(2, 0.5, len(clicks)), **{name: outcomes[name]})
    with pytest.raises(ValueError, match=f"the column '{name}'.*--drop.*--keep"):
        fitted(frame)
    assert fitted(frame, drop=[name]).fields == ("age",) and fitted(frame, keep=[name]).fields == ("age", name)


def test_a_value_that_varies_from_call_to_call_is_no_feature_of_an_arm():
    frame = SHORT.assign(latency=np.random.default_rng(0).lognormal(1.0 * (SHORT.action == "b"), 0.3))
    with pytest.raises(ValueError, match="depends on the logged arm") as refusal:
        fitted(frame)
    assert "arm_features" not in str(refusal.value)
    with pytest.raises(ValueError, match="'latency' is different from call to call"):
        fitted(frame, arm_features=["latency"])


@pytest.mark.slow
def test_an_estimate_that_misses_most_choices_is_not_the_headline(command):
    rng = np.random.default_rng(0)
    age = rng.uniform(18, 62, 4000)
    action = np.where(age < 55, "a", "b")
    reward = 0.1 + 0.4 * (action == "b") + rng.normal(0, 0.1, 4000)
    pd.DataFrame({"age": age, "action": action, "reward": reward, "propensity": 1}).to_csv("logs.csv", index=False)
    found = json.loads(command("fit logs.csv --agent lin-ucb --out p.npz --json")[1])["held_out"]
    assert found["policy"]["method"] == "direct" and "misses about" in found["warnings"][0]


def test_linucb_learns_a_year_from_one_example():
    policy, rng, right = nj.Policy(["a", "b"], {"year": 2015}, agent=nj.LinUCB, seed=0), np.random.default_rng(0), []
    for year in rng.integers(2005, 2026, 400):
        choice = policy.select({"year": year})
        right.append((choice.arm == "a") == (year > 2015))
        policy.update(choice, right[-1])
    assert np.mean(right[200:]) > 0.85


def test_each_load_explores_afresh_unless_it_has_a_seed(tmp_path):
    fitted(SHORT, epsilon=0.5).save(path := tmp_path / "p.npz")

    def arms(**options):
        policy = nj.Policy.load(path, **options)
        return [policy.select({"age": age}).arm for age in AGES[:100]]

    assert arms() != arms() and arms(seed=1) == arms(seed=1) != arms(seed=2)
