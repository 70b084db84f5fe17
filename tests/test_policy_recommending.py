"""Offers with features of their own, ids, times of day, and many requests at once."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from tests.logs import RECORD, logs, offers


def fitted(frame, **options):
    return nj.Policy.from_logs(frame, **{"agent": nj.LinUCB, "seed": 0, **options})


def scored(rows, seed=0, items="abcde"):
    """Each request offers three of the items, each with a score that sets its click rate. The best earns 0.6."""
    rng = np.random.default_rng(seed)
    cells = [
        {item: {"score": round(rng.random(), 3)} for item in rng.choice(list(items), 3, replace=False).tolist()}
        for _ in range(rows)
    ]
    played = [list(cell)[rng.integers(3)] for cell in cells]
    clicks = rng.random(rows) < [0.8 * cell[item]["score"] for cell, item in zip(cells, played, strict=True)]
    return pd.DataFrame(
        {"age": rng.random(rows), "offers": cells, "action": played, "reward": 1 * clicks, "propensity": 1 / 3}
    )


def test_each_offer_may_have_its_own_features_in_any_format(tmp_path):
    frame = scored(300)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.assign(offers=frame.offers.map(json.dumps)).to_csv(tmp_path / "a.csv", index=False)
    expected = fitted(frame, available="offers").state.params
    for source in (frame.to_dict("records"), *tmp_path.iterdir()):
        np.testing.assert_allclose(fitted(source, available="offers").state.params, expected, atol=1e-4)
    with pytest.raises(ValueError, match=r"'offers', row 1: .* lacks the arm that was played"):
        fitted(frame, available="offers").learn(frame.assign(action="z"))
    with pytest.raises(ValueError, match="no object in JSON"):
        fitted(frame.assign(offers=frame.offers.map(str)), available="offers")


def test_such_offers_are_learned_judged_and_chosen_from_even_if_their_items_are_new(command):
    scored(3000).to_json("logs.jsonl", orient="records", lines=True)
    found = json.loads(command("fit logs.jsonl --available offers --agent lin-ucb --epsilon 0 --out p.npz --json")[1])
    assert found["held_out"]["decision"] == "policy" and found["influences"][0][0] == "score"
    policy, twin, new = nj.Policy.load("p.npz", seed=0), nj.Policy.load("p.npz", seed=0), scored(2000, 1, "abxyz")
    found = policy.evaluate(scored(2000, 3))
    assert found["value"] == pytest.approx(0.6, abs=3 * found["stderr"]) and found["method"] != "direct"
    new[:100].to_json("requests.jsonl", orient="records", lines=True)
    choices = policy.select_batch(new[:100])
    arms = pd.read_csv(io.StringIO(command("choose p.npz requests.jsonl --explain --seed 0")[1])).arm.tolist()
    assert choices == [twin.select(record) for record in new[:100].to_dict("records")] and arms == [
        c.arm for c in choices
    ]
    assert {"x", "y", "z"} <= set(arms)
    known = [choice.features["score"] for choice in policy.select_batch(scored(2000, 2))]
    assert np.mean(known) > 0.75 - 4 * 0.194 / 2000**0.5  # the mean and the deviation of the highest of three scores
    assert set(map(str, policy._snapshot.arms.features.values())) == {"{'score': None}"}  # no user's score is kept


def test_a_new_arm_among_numbers_keeps_its_type_in_a_batch():
    policy = fitted(scored(300, items=range(5)), available="offers")
    request = {"age": 0.5, "offers": {77: {"score": 0.9}}}
    assert policy.select_batch([request])[0].arm == policy.select(request).arm == 77


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.4, 0])
def test_an_id_alone_does_as_well_as_counting_and_one_that_says_nothing_does_no_harm(gain):
    rng = np.random.default_rng(0)
    means = np.array([0.2, 0.2, 0.3 - gain / 4]) + gain * np.eye(3)[rng.integers(3, size=300)]
    users, arms = rng.integers(300, size=6000), rng.integers(3, size=6000)
    frame = pd.DataFrame({"user_id": users, "action": arms, "reward": 1 * (rng.random(6000) < means[users, arms])})
    policy = fitted(frame, agent=None, epsilon=0)
    chosen = [choice.arm for choice in policy.select_batch({"user_id": np.arange(300)})]
    counted = frame.groupby(["user_id", "action"]).reward.mean().unstack().fillna(0).to_numpy().argmax(axis=1)
    assert means[np.arange(300), chosen].mean() > (means[np.arange(300), counted].mean() - 0.02 if gain else 0.295)


@pytest.mark.parametrize("spelled", [str, lambda time: time, lambda time: time.value // 10**6])
def test_a_kept_time_is_the_time_of_day_and_the_weekday(spelled, tmp_path):
    rng, times = np.random.default_rng(0), pd.date_range("2026-03-02", periods=4000, freq="10min")
    best, arms = (
        np.where(times.day_of_week == 6, "c", np.where(times.hour < 12, "a", "b")),
        rng.choice(list("abc"), 4000),
    )
    frame = pd.DataFrame({"created_at": list(map(spelled, times)), "action": arms, "reward": 1 * (arms == best)})
    fitted(frame[:3000], keep=["created_at"], epsilon=0).save(tmp_path / "p.npz")
    (policy := nj.Policy.load(tmp_path / "p.npz")).learn(frame[3000:])
    asked = ["2026-06-03 08:00", "3 June 2026 6 pm", "2026-06-07T08:00:00", "2026-06-03T14:00+06:00", 1780473600]
    assert [policy.select({"created_at": time}).arm for time in asked] == list("abcaa") and policy.agent.discount == 1
    with pytest.raises(ValueError, match="'soon' under 'created_at', which is not a time"):
        policy.select({"created_at": "soon"})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cost": "usd", "budget": 4.5}])
def test_a_batch_gets_the_choices_that_its_rows_would_in_turn(options):
    frame = logs(600).assign(usd=lambda frame: frame.action.str.len()) if options else logs(600)
    requests = logs(150, 1)[list(RECORD)].astype({"tokens": object}).assign(junk=object())
    requests.loc[3, "tokens"] = None
    policy, *twins = (fitted(frame, epsilon=0.5, **options) for _ in range(3))
    expected = [policy.select(record) for record in requests.to_dict("records")]
    for twin, records in zip(twins, (requests, requests.to_dict("records")), strict=True):
        found = twin.select_batch(records[:100]) + twin.select_batch(records[100:])
        assert [(c.arm, c.record) for c in map(nj.Choice._make, json.loads(json.dumps(found)))] == [
            (c.arm, c.record) for c in expected
        ]
        assert [c.propensity for c in found] == pytest.approx([c.propensity for c in expected], abs=1e-5)
    assert policy.select_batch([]) == policy.select_batch(requests[:0]) == []
    for records, message in (([RECORD, {"country": "DE"}], "Record 2 has no key 'tokens'"), (RECORD, "use `select`")):
        with pytest.raises(ValueError, match=message):
            policy.select_batch(records)


def test_fit_adds_an_arm(command):
    offers(3000).to_csv("logs.csv", index=False)
    found = json.loads(command("fit logs.csv --agent lin-ucb --add-arm d --drop-arm c --out p.npz --json")[1])
    assert (found["arms"], found["on_trial"]) == (["a", "b", "d"], ["d"])
