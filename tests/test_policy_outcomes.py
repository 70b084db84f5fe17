"""Losses, empty rewards, weights, offers and rewards that were logged apart: learned, evaluated and resumed."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from tests.helpers import assert_close, output_of, python
from tests.logs import offers, worth

FIRST, SECOND, THIRD = (offers(3000, seed) for seed in range(3))


def fitted(logs, **options):
    return nj.Policy.from_logs(logs, **{"agent": nj.LinUCB, "seed": 0, **options})


def reloaded(policy, tmp_path):
    policy.save(tmp_path / "p.npz")
    return nj.Policy.load(tmp_path / "p.npz", seed=0)


@pytest.fixture(scope="module")
def plain():
    (policy := fitted(FIRST)).learn(SECOND)
    return policy.state.params, policy.evaluate(THIRD)


def test_a_loss_is_minimised_once_the_direction_is_known(plain, tmp_path):
    first, second, third = (frame.assign(cost=-frame.reward).drop(columns="reward") for frame in (FIRST, SECOND, THIRD))
    with pytest.raises(ValueError, match="--minimize"):
        fitted(first, reward="cost")
    (policy := reloaded(fitted(first, reward="cost", minimize=True), tmp_path)).learn(second)
    found = policy.evaluate(third)
    assert_close(policy.state.params, plain[0])
    assert (-found["value"], -found["difference"]) == pytest.approx(
        (plain[1]["value"], plain[1]["difference"]), abs=1e-4
    )
    assert found["verdict"] == "better" and policy.explain({"age": 20})["a"]["mean"] < -0.2
    with pytest.raises(ValueError, match="minimises its losses"):
        policy.learn(third, minimize=False)
    assert worth(fitted(first, reward="cost", minimize=False)) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_losses_of_two_values_get_the_logistic_loss_unless_another_is_named(sign):
    logs = FIRST[:8].assign(reward=sign * (np.arange(8) % 2))
    options = {"agent": lambda count: nj.NeuralUCB(count, buffer_size=8), "minimize": True}
    policy = fitted(logs, **options)
    assert policy.agent.loss == "logistic" and 0 < sign * policy.explain({"age": 20})["a"]["mean"] < 1
    assert fitted(logs, **options, loss="squared").agent.loss == "squared"


def test_an_empty_reward_stands_for_the_default(plain, tmp_path):
    first, second, third = (frame.replace({"reward": {0: None}}) for frame in (FIRST, SECOND, THIRD))
    with pytest.raises(ValueError, match="--default-reward 0"):
        fitted(first)
    (policy := reloaded(fitted(first, default_reward=0), tmp_path)).learn(second)
    assert_close((policy.state.params, policy.evaluate(third)["value"]), (plain[0], plain[1]["value"]))


@pytest.mark.parametrize("columns", [["request", "reward"], ["request"]])
def test_rewards_that_come_twice_or_never_are_joined_by_their_key(plain, columns, tmp_path):
    def apart(frame):
        frame = frame.assign(request=[f"r{index}" for index in frame.index])
        clicks = frame[frame.reward == 1][columns]
        return {"logs": frame.drop(columns="reward"), "rewards": pd.concat([clicks[::-1], clicks[:50]])}

    options = {"key": "request", "combine": "max" if "reward" in columns else None}
    with pytest.raises(ValueError, match="--default-reward 0"):
        fitted(**apart(FIRST), **options)
    (policy := reloaded(fitted(**apart(FIRST), **options, default_reward=0), tmp_path)).learn(**apart(SECOND))
    assert_close((policy.state.params, policy.evaluate(**apart(THIRD))["value"]), (plain[0], plain[1]["value"]))
    with pytest.raises(ValueError, match="none of its values under 'request'"):
        policy.learn(apart(THIRD)["logs"], rewards={"request": ["other"]})


def test_several_rewards_for_one_request_need_a_rule_unless_all_rules_agree(tmp_path):
    def mean(values, times=None, policy=None, **options):
        log = pd.DataFrame({"request": range(200), "action": ["a", "b"] * 100})
        rewards = pd.DataFrame({"request": np.repeat(range(200), len(values)), "reward": values * 200})
        rewards = rewards.assign(at=times * 200) if times else rewards
        if policy:
            return policy.learn(log, rewards=rewards, key="request")
        return 101 / 100 * fitted(log, rewards=rewards, key="request", **options).explain()["a"]["mean"]

    for values in ([2, 2], [5, 0], [-1, 3]):
        with pytest.raises(ValueError, match=r"several values for 200 requests.*--combine"):
            mean(values)
    found = [mean([1, 5, 2], combine=rule) for rule in ("sum", "last", "max")]
    assert [*found, mean([0, None, 4])] == pytest.approx([8, 2, 5, 4], rel=0.01)
    assert mean([1, 5], ["2026-03-02", "2026-03-01"], combine="last") == pytest.approx(1, rel=0.01)
    with pytest.raises(ValueError, match="combine"):
        mean([1], combine="mean")


def aggregated(seed):
    """Small rows favour "a", and the few large ones "b", which is therefore worth 0.06 against 0.025."""
    rng = np.random.default_rng(seed)
    is_large, actions = rng.random(2000) < 0.2, rng.choice(["a", "b"], 2000)
    counts = np.where(is_large, 5000, 30)
    rates = np.where(actions == "b", 0.06, np.where(is_large, 0.022, 0.15))
    return pd.DataFrame(
        {"action": actions, "weight": counts, "reward": rng.binomial(counts, rates) / counts, "propensity": 0.5}
    )


def test_a_row_counts_as_often_as_its_weight_says(tmp_path):
    with pytest.raises(ValueError, match="--weight"):
        fitted(aggregated(0))
    (policy := reloaded(fitted(aggregated(0), weight="weight", epsilon=0), tmp_path)).learn(aggregated(1))
    found = policy.evaluate(aggregated(2))
    assert policy.agent.discount == 1
    assert [arm["mean"] for arm in policy.explain().values()] == pytest.approx([0.025, 0.06], abs=0.002)
    assert (found["value"], found["against"]["value"]) == pytest.approx((0.06, 0.0425), abs=0.003)


def totals(rows):
    """Sums up the rounds of each decade of age and each arm."""
    cells = rows.assign(age=rows.age // 10 * 10).groupby(["age", "action"])
    return cells.agg(
        reward=("reward", "mean"), propensity=("propensity", "first"), views=("reward", "size")
    ).reset_index()


def test_the_interval_from_totals_is_that_from_their_rounds():
    policy, rows = fitted(FIRST), offers(20_000, 5)
    whole, summed = policy.evaluate(rows.assign(age=rows.age // 10 * 10)), policy.evaluate(totals(rows), weight="views")
    for name in ("value", "stderr", "effective_sample_size", "difference_interval"):
        assert summed[name] == pytest.approx(whole[name], rel=0.02)
    assert summed["against"]["interval"] == pytest.approx(whole["against"]["interval"], rel=1e-3)


def test_a_few_totals_are_judged_and_put_an_arm_on_trial_by_their_rounds(command):
    frame = totals(offers(30_000))
    rare = pd.DataFrame({"age": range(20, 40), "action": "rare", "reward": 1, "propensity": 1, "views": 1})
    pd.concat([frame, rare]).sample(frac=1, random_state=0).to_csv("logs.csv", index=False)
    found = json.loads(command("fit logs.csv --agent lin-ucb --weight views --out p.npz --json")[1])
    assert (found["on_trial"], found["learned"], found["held_out"]["verdict"]) == (["rare"], len(frame) + 20, "better")
    assert np.ptp(found["held_out"]["policy"]["interval"]) < 0.05


@pytest.mark.slow
def test_the_default_finds_a_rare_best_arm_in_a_few_totals():
    rng, counts = np.random.default_rng(0), np.tile([600_000, 250_000, 4_000], 6)
    clicks = rng.binomial(counts, np.tile([0.02, 0.02, 0.04], 6))
    frame = {"age": np.repeat(range(20, 80, 10), 3), "action": list("abc") * 6, "n": counts, "reward": clicks / counts}
    figures = fitted(frame, agent=None, weight="n").explain({"age": 45})["c"]
    assert figures["probability"] > 0.9 and figures["mean"] == pytest.approx(0.04, abs=0.006)


def expiring(seed, written="|".join):
    """The best advert is on offer in a fifth of the rounds."""
    rng = np.random.default_rng(seed)
    offered = [["best ad", "b"] if row < 600 else ["b", "c"] for row in range(3000)]
    actions = pd.Series([rng.choice(each) for each in offered])
    rewards = actions.map({"best ad": 0.9, "b": 0.2, "c": 0.4}) + rng.normal(0, 0.1, 3000)
    return pd.DataFrame({"action": actions, "reward": rewards, "propensity": 0.5, "ads": list(map(written, offered))})


def test_the_arms_on_offer_restrict_evaluation_and_choices(command):
    with pytest.warns(UserWarning, match="stopped appearing in the logs: 'best ad'"):
        fitted(expiring(0).drop(columns="ads"))
    for seed in range(2):
        expiring(seed).to_csv(f"{seed}.csv", index=False)
    found = json.loads(command("fit 0.csv --agent lin-ucb --epsilon 0 --available ads --out p.npz --json")[1])
    assert found["fields"] == [] and found["held_out"]["policy"]["value"] == pytest.approx(0.4, abs=0.02)
    assert command("fit 1.csv --resume p.npz")[0] == 0
    policy = nj.Policy.load("p.npz")
    assert policy.evaluate(expiring(2, list))["value"] == pytest.approx(0.2 * 0.9 + 0.8 * 0.4, abs=0.02)
    Path("requests.csv").write_text('id,ads\n1,b|c\n2,"[""best ad"", ""c""]"\n3,b\n4,b c\n')
    assert command("choose p.npz requests.csv")[1] == "arm,propensity\nc,1.0\nbest ad,1.0\nb,1.0\nc,1.0\n"
    assert [policy.select(record).arm for record in ({"Ads": ["b", "c", "new"]}, {})] == ["c", "best ad"]
    (later := nj.Policy(policy.arms, agent=nj.LinUCB)).learn(expiring(0), available="ads")
    assert later.select({"ads": "b"}).arm == "b"
    with pytest.raises(ValueError, match="'b' lacks the arm that was played"):
        policy.learn(expiring(3).assign(ads="b"))


def test_a_log_of_vowpal_wabbits_has_its_cost_minimised(tmp_path):
    lines = (f"{'abc'.index(row.action) + 1}:{-row.reward}:0.333 | age:{row.age}\n" for row in FIRST.itertuples())
    (tmp_path / "log.vw").write_text("".join(lines))
    policy = fitted(tmp_path / "log.vw", epsilon=0)
    assert [policy.select({"age": age}).arm for age in (20, 60)] == [1, 2]


@pytest.mark.slow
def test_an_arm_is_printed_in_any_encoding(tmp_path):
    pd.DataFrame({"action": ["Москва", "b"] * 9, "reward": 1}).to_csv(tmp_path / "a.csv", index=False)
    line = "fit", tmp_path / "a.csv", "--agent", "lin-ucb", "--out", tmp_path / "p.npz"
    assert "\\u041c" in output_of(python("-m", "neuralucb_jax", *line, PYTHONIOENCODING="cp1252"))
