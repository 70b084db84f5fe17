"""A policy tells a level that all arms share from a change of the arms, and waits for rewards that are on the way."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax.logs.periods import Levels
from tests.logs import OFFERS, offers, rates, worth

START = pd.Timestamp("2026-03-02")
AGENTS = [nj.LinUCB, pytest.param(None, marks=pytest.mark.slow)]


def fitted(logs, **options):
    with warnings.catch_warnings(action="ignore"):
        return nj.Policy.from_logs(logs, **{"agent": nj.LinUCB, "seed": 0, **options})


def played(means, chances=1 / 3, seed=0):
    """Plays a round for each row of `means`, one every ten minutes."""
    rng, (rows, _) = np.random.default_rng(seed), np.shape(means)
    chances = np.broadcast_to(chances, (rows, 3))
    arms = (rng.random((rows, 1)) > chances.cumsum(axis=1)[:, :2]).sum(axis=1)
    at = np.arange(rows), arms
    times = pd.date_range(START + pd.Timedelta(days=100 * seed), periods=rows, freq="10min")
    return pd.DataFrame(
        {"at": times, "action": OFFERS[arms], "reward": 1 * (rng.random(rows) < means[at]), "propensity": chances[at]}
    )


def favourite(policy, record=None):
    figures = policy.explain(record)
    return max(figures, key=lambda arm: figures[arm]["probability"])


def test_taking_a_level_off_leaves_the_rate_and_the_information_of_an_offset():
    usual, level = 0.1, 1.3
    rate = 1 / (1 + (1 / usual - 1) * np.exp(-level))
    rewards, weights = Levels(None, None, 0.0, usual, 0).shifted(level, np.array([1.0, 0]), np.array([rate, 1 - rate]))
    assert (rewards.tolist(), np.average(rewards, weights=weights)) == ([1, 0], pytest.approx(usual))
    assert weights.sum() * usual * (1 - usual) == pytest.approx(rate * (1 - rate))


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("busy", ["first week", "days"])
@pytest.mark.parametrize("price", [1, 40])
def test_a_busy_time_is_not_credited_to_the_arm_that_had_the_traffic(agent, busy, price):
    rows = np.arange(15_000)[:, None]
    is_busy = rows < 4000 if busy == "first week" else rows // 500 % 2 == 0
    frame = played(np.where(is_busy, 3, 1) * [0.10, 0.14, 0.08], np.where(is_busy, [0.8, 0.1, 0.1], [0.1, 0.8, 0.1]))
    assert frame.groupby("action").reward.mean().idxmax() == "a"
    policy = fitted(frame.assign(reward=price * frame.reward), agent=agent)
    assert (favourite(policy), policy.agent.discount, policy.state.num_observations) == ("b", 1, 15_000)
    assert 0.12 < policy.explain()["b"]["mean"] / price < 0.42


def test_a_difference_that_the_week_would_explain_as_well_goes_to_the_arm():
    frame = played(np.tile([0.1, 0.16, 0.08], (6000, 1)), np.eye(3)[np.arange(6000) // 2000])
    frame.loc[500:1000, "reward"] = 0
    assert favourite(fitted(frame)) == "b"


@pytest.mark.parametrize("agent", AGENTS)
def test_an_outage_erases_nothing_though_every_row_is_learned(agent):
    first, outage = offers(6000), offers(600, 1).assign(reward=0)
    before, within, later = (fitted(frame, agent=agent) for frame in (first, pd.concat([first, outage]), first))
    later.learn(outage)
    for policy in (within, later):
        assert (policy.agent.discount, policy.state.num_observations) == (1, 6600)
        assert policy.explain({"age": 25})["a"]["mean"] == pytest.approx(
            before.explain({"age": 25})["a"]["mean"], abs=0.02
        )


@pytest.mark.parametrize(("means", "best"), [([0, 0, 0], "a"), ([0.01, 0.15, 0.1], "b")])
def test_a_favourite_is_blamed_for_a_bad_night_only_if_the_other_arms_still_paid(means, best):
    policy = fitted(played(np.tile([0.2, 0.15, 0.1], (6000, 1))), discount=1)
    policy.learn(played(np.tile(means, (4000, 1)), [0.94, 0.03, 0.03], seed=1))
    assert favourite(policy) == best


@pytest.mark.parametrize("agent", AGENTS)
def test_a_reversed_ranking_is_found_among_rare_errors(agent):
    is_old = np.arange(30_000)[:, None] < 12_000
    frame = played(
        np.where(is_old, [0.2, 0.2, 0.05], [0.0005, 0.0005, 0.05]), np.where(is_old, 1 / 3, [0.48, 0.48, 0.04])
    )
    errors = [arm["mean"] for arm in fitted(frame, minimize=True, agent=agent).explain().values()]
    assert max(errors[:2]) < errors[2] / 2


@pytest.mark.parametrize("agent", AGENTS)
def test_a_drift_is_credited_to_the_time_and_not_to_a_weekday_that_only_rises(agent):
    rows = np.arange(14_000)
    frame = played(np.where(rows[:, None] < 10_800, [0.3, 0.1, 0.15], [0.1, 0.3, 0.15])).drop(columns="at")
    policy = fitted(frame.assign(weekday=rows // 2000), agent=agent)
    assert [favourite(policy, {"weekday": day}) for day in range(7)] == ["b"] * 7


def test_a_drift_is_found_in_daily_totals():
    days, rng = np.repeat(np.arange(60), 3), np.random.default_rng(0)

    def policy(later):
        means = np.where(days < 45, np.tile([0.03, 0.02, 0.01], 60), np.tile(later, 60))
        frame = {"day": START + pd.to_timedelta(days, "D"), "action": list("abc") * 60, "views": np.full(180, 5000)}
        return fitted(frame | {"reward": rng.binomial(5000, means) / 5000}, weight="views")

    assert favourite(policy([0.02, 0.03, 0.01])) == "b" and policy([0.09, 0.06, 0.03]).agent.discount == 1


@pytest.mark.parametrize("gap", [None, pd.Timestamp("9999-12-31").as_unit("s")])
def test_the_time_of_a_click_is_never_the_time_of_the_choice(gap):
    frame = offers(6000).assign(at=pd.date_range(START, periods=6000, freq="min").astype(str))
    frame["clicked_at"] = frame["at"].str.replace(":00$", ":30", regex=True).where(frame.reward == 1, gap and str(gap))
    for logs, time in ((frame, "at"), (frame.drop(columns="at"), None)):
        policy = fitted(logs)
        assert policy._snapshot.roles["time"] == time and worth(policy) > 0.27
    with pytest.raises(ValueError, match="'clicked_at' is filled in or not as the reward is"):
        fitted(frame, time="clicked_at")


def exported(first, last, spelled=str):
    """The rows of some days, with the rewards that had come by the last. The best arm's take four days on average."""
    frame = played(np.tile([0.2, 0.3, 0.15], (144 * 40, 1))).assign(request=lambda frame: frame.index)
    delays = np.random.default_rng(1).exponential(np.where(frame.action == "b", 4, 0.1))
    paid, end = frame["at"] + pd.to_timedelta(delays, "D").round("s"), START + pd.Timedelta(days=last)
    rewards = pd.DataFrame({"request": frame.request, "at": paid.map(spelled)})[(frame.reward == 1) & (paid < end)]
    logs = frame[144 * first : 144 * last].drop(columns="reward")
    return {"logs": logs.assign(at=logs["at"].map(spelled)), "rewards": rewards}


@pytest.mark.parametrize("spelled", [str, lambda time: time.value // 10**6])
@pytest.mark.parametrize("first", [0, 12])
def test_rows_wait_for_their_rewards_and_a_later_log_learns_them_once(spelled, first, tmp_path):
    def fit(**options):
        return nj.Policy.from_logs(
            **exported(0, 20, spelled), key="request", default_reward=0, agent=nj.LinUCB, **options
        )

    with pytest.raises(ValueError, match=r"at least \d\d% of an arm's rewards are still to come.*--wait"):
        fit()
    assert fit(wait=0).state.num_observations == 144 * 20
    with pytest.warns(UserWarning, match="of the last 8d must wait"):
        fit(wait=datetime.timedelta(days=8)).save(tmp_path / "p.npz")
    policy = nj.Policy.load(tmp_path / "p.npz")
    assert policy.state.num_observations == 144 * 12
    with pytest.raises(ValueError, match="already learned"):
        policy.learn(**exported(0, 20, spelled))
    assert policy.evaluate(**exported(first, 40, spelled))["rows"] == 144 * 20
    with pytest.warns(UserWarning):
        policy.learn(**exported(first, 40, spelled))
    assert policy.state.num_observations == 144 * 32 and favourite(policy) == "b"


def test_two_policies_that_have_learned_different_days_are_compared_on_the_rows_that_neither_has():
    options = {"key": "request", "default_reward": 0, "wait": "8d"}
    old, new = (fitted(**exported(0, last), **options) for last in (14, 20))
    overlapping, fresh = (new.evaluate(**exported(first, 40), against=old) for first in (3, 12))
    assert overlapping["rows"] == fresh["rows"] == 144 * 20
    assert overlapping["difference_interval"] == pytest.approx(fresh["difference_interval"])
    assert old.evaluate(**exported(3, 40), against=new)["difference"] == pytest.approx(-fresh["difference"])


def test_a_table_of_rewards_that_ends_early_does_not_make_the_later_rows_failures():
    stale = exported(0, 30) | {"rewards": exported(0, 20)["rewards"], "key": "request", "default_reward": 0}
    with pytest.raises(ValueError, match=r"rewards ends 1[01]d before the log does.*`wait=0`"):
        fitted(**stale)
    assert fitted(**stale, wait=0).state.num_observations == 144 * 30
    assert 144 * 11.8 < fitted(**stale, wait="8d").state.num_observations <= 144 * 12


def test_an_old_row_that_arrives_late_is_learned_with_the_next_export():
    frame = played(np.full((2000, 3), 0.2))
    policy = fitted(frame[:1000].drop(range(100, 120)), wait="1d")
    with pytest.warns(UserWarning) as notes:
        policy.learn(frame)
    assert any("It had learned 836 rows" in str(note.message) for note in notes)
    assert policy.state.num_observations == 2000 - 144


def test_a_panel_on_another_day_and_the_totals_of_another_day_are_new():
    rng, users = np.random.default_rng(0), offers(2000).assign(user_id=np.arange(2000))
    days = [
        users.assign(date=day, reward=rng.random(2000) < 0.03 + 0.8 * (users.age > 55)) for day in (20260301, 20260302)
    ]
    cells = pd.DataFrame({"x": np.arange(120) // 3, "action": np.tile(OFFERS, 40)})
    totals = [cells.assign(n=(n := rng.integers(50, 200, 120)), reward=rng.binomial(n, 0.01) / n) for _ in range(2)]
    for (first, second), options in ((days, {}), (totals, {"weight": "n"})):
        (policy := fitted(first, **options)).learn(second)
        assert policy.state.num_observations == 2 * len(first)


@pytest.mark.parametrize(("wait", "message"), [("soon", "must be a duration"), ("1d", "needs the time")])
def test_a_wait_that_cannot_be_kept_is_refused(wait, message):
    with pytest.raises(ValueError, match=message):
        fitted(offers(100), wait=wait)


@pytest.mark.slow
def test_after_a_long_log_a_feature_may_move_far_and_otherwise_the_log_holds():
    agent = nj.NeuralUCB(3, buffer_size=2000, loss="logistic")
    for shift in (0, 130):
        policy, later = fitted(offers(20_000), agent=agent), offers(12_000, 1)
        policy.learn(later.assign(age=later.age + shift))
        ages = np.linspace(18, 62, 100)
        chosen = np.array([favourite(policy, {"age": age + shift}) for age in ages])
        assert np.sum(rates(ages) * (chosen[:, None] == OFFERS)) / 100 > 0.28
        assert (policy.state.learner.trainer.tree.evidence > 0) == (not shift)
