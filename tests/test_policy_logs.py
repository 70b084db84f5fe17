"""A policy that is made from logs, and its file."""

import functools
import gzip
import json

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax._core import sizes
from neuralucb_jax.policy import storage
from tests.helpers import ROOT, SMALL, assert_close, assert_same, output_of, python
from tests.logs import NAMES, RECORD, logs, share_of_best
from tests.saved import policy_choices

LOGS = logs(600)
FIXTURES = ROOT / "tests" / "policies"


def fitted(source=LOGS, **options):
    return nj.Policy.from_logs(source, **{"agent": nj.LinUCB, "seed": 0, **options})


def test_files_frames_and_dicts_teach_the_same(tmp_path, monkeypatch):
    frame = LOGS.astype({"user_id": "Int64"})
    for index, name in enumerate(RECORD):
        frame.loc[index::50, name] = None
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    expected, records = fitted(frame), frame.to_dict("records")
    for source in (tmp_path / "a.csv", tmp_path / "a.parquet", records):
        assert_same(fitted(source).state, expected.state)
    one_by_one, in_parts = fitted(frame), fitted(frame)
    for record in records:
        one_by_one.update(nj.Choice(record["action"], 1.0, record), record["reward"])
    monkeypatch.setattr(sizes, "ROWS_IN_PART", 300)
    in_parts.learn(frame[frame.columns[::-1]], again=True)
    assert_close(one_by_one.state.params, in_parts.state.params)


@pytest.mark.slow
def test_the_default_learns_beside_50000_ids_and_goes_on_from_its_file(tmp_path):
    frame = logs(3000).assign(user_id=np.random.default_rng(0).integers(50_000, size=3000), at="2025-03-01 10:00")
    policy = nj.Policy.from_logs(frame, capacity={"user_id": 65_536}, seed=0)
    assert (policy.fields, policy.agent.loss) == (tuple(RECORD), "logistic") and share_of_best(policy) > 0.8
    policy.save(tmp_path / "whole.npz")
    policy.save(tmp_path / "light.npz", serving_only=True)
    resumed, light = (nj.Policy.load(tmp_path / name, seed=0) for name in ("whole.npz", "light.npz"))
    assert policy_choices(light) == policy_choices(resumed) == policy_choices(policy)
    private = np.float32([x for x in frame.tokens[-50:] if x % 0.25])  # a round number may be anywhere
    for name, share in {"whole.npz": 1, "light.npz": 0}.items():
        assert np.mean([value.tobytes() in (tmp_path / name).read_bytes() for value in private]) == share
    with pytest.raises(ValueError, match="serving_only"):
        light.update(light.select(RECORD), 1)
    with pytest.raises(ValueError, match=r"column 'reward', row 1: '2' is not from 0 to 1"):
        policy.learn(frame.assign(reward=2))
    for each in (policy, resumed):
        each.learn(frame.assign(user_id=frame.user_id + 1))
    assert_same(resumed.state, policy.state)


def test_later_logs_bring_new_arms_and_a_bad_one_changes_nothing():
    policy = fitted()
    before = policy.state
    with pytest.raises(ValueError, match="column 'tokens', row 600: 'many' is not a number"):
        policy.learn(LOGS.assign(tokens=[*map(str, LOGS.tokens[1:]), "many"]))
    with pytest.raises(ValueError, match="no column 'country'"):
        policy.learn(LOGS.drop(columns="country"))
    assert policy.state is before
    policy.add_arms(["NA"])
    policy.drop_arms(["medium"])
    policy.learn(LOGS.replace({"action": {"small": "NA", "=big": "'=big"}}).drop(columns="propensity"))
    assert policy.arms == ("=big", "small", "NA") and policy.num_discarded == np.sum(LOGS.action == "medium")


def test_the_played_arms_own_columns_are_refused_until_they_are_named():
    cost = LOGS.action.map({"small": 1.0, "medium": 2.0, "=big": 3.0})
    frame = LOGS.assign(cost=cost, reward=4 - cost)[["country", "cost", "action", "reward", "propensity"]]
    for source in (frame, frame.drop(columns="propensity")):
        with pytest.raises(ValueError, match=r"column 'cost' gives the logged action away.*arm_features.*drop"):
            fitted(source)
    policy = fitted(frame, arm_features=["cost"], epsilon=0, capacity=6)
    assert policy.select(RECORD).arm == "small"
    assert policy.select(RECORD, {"dear": {"cost": 2.9}, "cheap": {"cost": 1.1}}).arm == "cheap"


def test_a_column_that_the_logging_policy_follows_is_no_leak():
    follows = np.where(np.arange(600) % 10, LOGS.country, LOGS.country[::-1])
    frame = LOGS.assign(action=follows, propensity=np.where(follows == LOGS.country, 0.9 + 0.1 / 3, 0.1 / 3))
    assert fitted(frame).fields == fitted(frame.drop(columns="propensity")).fields == tuple(RECORD)


@pytest.mark.slow
def test_another_process_chooses_alike_without_pandas_or_arrow(tmp_path):
    policy = fitted(epsilon=0.5, seed=3)
    policy.save(tmp_path / "policy.npz")
    program = f"""
import sys, neuralucb_jax as nj
policy = nj.Policy.load(sys.argv[1], seed=3)
print([policy.select({RECORD}).arm for _ in range(30)], {{"pyarrow", "pandas", "chardet"}} & set(sys.modules))
"""
    printed = output_of(python("-c", program, tmp_path / "policy.npz", PYTHONHASHSEED="1"))
    assert printed == f"{[policy.select(RECORD).arm for _ in range(30)]} set()\n"


def test_a_file_that_cannot_be_written_or_opened_says_why(tmp_path, monkeypatch):
    path, policy = tmp_path / "policy.npz", nj.Policy(["a", "b"], agent=nj.KernelUCB(buffer_size=8))
    with pytest.raises(ValueError, match="cannot be left out"):
        policy.save(path, serving_only=True)
    nj.save(path, policy.state)
    with pytest.raises(ValueError, match="no policy"):
        nj.Policy.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", storage.VERSION + 1)
        policy.save(path)
    with pytest.raises(ValueError, match="newer policy version"):
        nj.Policy.load(path)
    with pytest.raises(ValueError, match=r"Policy\.load"):
        nj.load(path, policy.state)


def test_an_agent_with_its_users_code_must_be_given_again(tmp_path):
    agent = nj.NeuralUCB(**{**SMALL, "network": nn.Dense(2)})
    (policy := nj.Policy(["a", "b"], {"x": 1.0}, agent=agent)).save(tmp_path / "policy.npz")
    with pytest.raises(ValueError, match="agent="):
        nj.Policy.load(tmp_path / "policy.npz")
    assert_same(nj.Policy.load(tmp_path / "policy.npz", agent).state, policy.state)


def test_an_agent_that_is_given_again_keeps_the_exploration_of_its_first_arms(tmp_path):
    agent = nj.Blend((nj.LinUCB(), nj.NeuralUCB(**SMALL)))
    (policy := nj.Policy(list("abcdefg"), {"x": 1.0}, agent=agent)).add_arms(["h"])
    policy.save(tmp_path / "policy.npz")
    assert nj.Policy.load(tmp_path / "policy.npz", agent).agent == policy.agent
    with pytest.raises(ValueError, match="members"):
        nj.Policy.load(tmp_path / "policy.npz", nj.Blend((*agent.members, nj.LinUCB())))


def test_a_function_that_builds_the_agent_gets_the_saved_loss_and_epsilon(tmp_path):
    agent = functools.partial(nj.NeuralUCB, **SMALL)
    nj.Policy(["a", "b"], {"x": 1.0}, agent=agent(2, loss="logistic"), epsilon=0).save(tmp_path / "policy.npz")
    assert nj.Policy.load(tmp_path / "policy.npz", agent).agent == agent(2, loss="logistic")


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/*.npz.gz")), ids=lambda path: path.parent.name + path.name)
def test_every_saved_policy_opens_and_chooses_as_it_did(path, tmp_path):
    (tmp_path / "policy.npz").write_bytes(gzip.decompress(path.read_bytes()))
    policy = nj.Policy.load(tmp_path / "policy.npz", seed=0)
    expected = json.loads((path.parent / "choices.json").read_text())[path.name]
    assert [list(policy.arms), policy.num_discarded, int(policy.state.num_observations)] == expected["counts"]
    assert [arm for arm, _ in policy_choices(policy)] == expected["arms"]
    if path.name == "default.npz.gz":
        policy.save(tmp_path / "light.npz", serving_only=True)
        assert [arm for arm, _ in policy_choices(nj.Policy.load(tmp_path / "light.npz"))] == expected["arms"]


def test_the_present_version_has_fixtures():
    assert len(list((FIXTURES / str(storage.VERSION)).glob("*.npz.gz"))) == 5


def test_arms_that_are_equal_only_as_numbers_are_refused_and_numbers_stay_numbers():
    def renamed(*names):
        return LOGS.assign(action=LOGS.action.map(dict(zip(NAMES, names, strict=True))))

    with pytest.raises(ValueError, match=r"'1\.10?' and '1\.10?', which are equal as numbers"):
        fitted(renamed("1.1", "1.10", "1.2"))
    assert fitted(renamed(0.5, 1.5, 2.0)).arms == (0.5, 1.5, 2)
    assert fitted(renamed("3.5", "4", "mini")).arms == ("3.5", "4", "mini")


def test_logs_without_a_retired_arm_give_nothing_away():
    frame = logs(3000)
    assert fitted(frame[frame.action != "small"]).fields == tuple(RECORD)


@pytest.mark.parametrize("leak", ["vector", "copy with a gap", "cost with gaps"])
def test_a_column_that_gives_the_action_away_in_part_is_named(leak):
    frame, is_kept = logs(900), np.arange(900) % 10 > 0
    if leak == "vector":
        frame["hint"] = [[0.5, float(action == "small")] for action in frame.action]
    else:
        copy = frame.action if leak == "copy with a gap" else frame.action.str.len() * 0.5
        frame = frame.drop(columns="propensity").assign(hint=copy.where(is_kept))
    with pytest.raises(ValueError, match="the column 'hint' gives the logged action away"):
        fitted(frame)


def test_odd_columns_mean_the_same_in_a_file_a_frame_and_a_record(tmp_path):
    rng = np.random.default_rng(0)
    frame = LOGS[["action", "reward"]].assign(
        counts=rng.integers(3, size=(600, 3)).tolist(),
        text=[[0.5, None], *LOGS.text[1:]],
        app=rng.choice(["1.2.3", "2.0.1"], 600),
        heat=rng.choice([-99.9, 1.5, 3.5], 600),
    )
    frame.to_csv(tmp_path / "a.csv", index=False)
    policy, twin = (fitted(source, missing=["-99.9"]) for source in (tmp_path / "a.csv", frame))
    assert policy.fields == ("counts", "text", "app", "heat")
    assert_same(policy.state, twin.state)
    record = {"counts": [1, 0, 2], "text": "[0.5, None]", "app": "1.2.3", "heat": -99.9}
    assert policy.select(record).record == record | {"text": [0.5, None], "heat": None}


def test_a_duration_is_its_seconds_in_a_frame_in_its_csv_file_and_in_a_request(tmp_path):
    frame = LOGS.assign(idle=(np.arange(600) - 3) * np.timedelta64(500_250, "ms"))
    frame.to_csv(tmp_path / "a.csv", index=False)
    policy, twin = fitted(tmp_path / "a.csv"), fitted(frame)
    assert_same(policy.state, twin.state)
    for idle in (frame.idle[1], str(frame.idle[1])):
        assert policy.select(RECORD | {"idle": idle}).record["idle"] == -1000.5


DAYS = pd.Series(pd.date_range("2024-01-01", periods=3)[np.arange(600) % 3])
CATEGORIES = {
    "float32": pd.Series(np.float32([1.1, 19.99, 1234.56])[np.arange(600) % 3]),
    "bins": pd.cut(LOGS.tokens, [10, 100, 400]),
    "intervals": pd.cut(LOGS.tokens, [10, 100, 400]).astype("interval"),
    "periods": DAYS.dt.to_period("D").where(LOGS.tokens > 10),
    "days": DAYS,
    "dates": DAYS.dt.date,
    "zoned": DAYS.dt.tz_localize("+02:00"),
    "times": (DAYS + pd.to_timedelta(DAYS.dt.day, "h")).dt.time,
    "durations": DAYS - DAYS[0],
}


@pytest.mark.parametrize("kind", CATEGORIES)
def test_a_category_of_any_type_in_a_frame_is_the_same_in_its_records(kind):
    frame = LOGS[["action", "reward"]].assign(slot=CATEGORIES[kind])
    from_frame, from_records = (fitted(frame, categorical=["slot"], capacity=8) for _ in range(2))
    from_frame.learn(frame[:12])
    for record in frame[:12].to_dict("records"):
        from_records.update(nj.Choice(record["action"], 1.0, record), record["reward"])
    assert_close(from_records.state.params, from_frame.state.params)


def test_a_warning_names_the_columns_that_are_left_out_or_may_hold_propensities():
    frame = LOGS.rename(columns={"propensity": "prob"}).assign(prob=1 / 3, jobID=np.arange(600) * 7)
    with pytest.warns(UserWarning, match="dropped 'jobID' .*if 'prob' holds the propensities"):
        policy = fitted(frame.assign(AMOUNT_PAID=np.arange(600) * 7, MAX_BID=np.arange(600) * 3))
    assert policy.fields == (*RECORD, "prob", "AMOUNT_PAID", "MAX_BID")


def test_a_rule_of_ones_own_may_have_a_setting_called_epsilon(tmp_path):
    class Decay(nj.rules.Thompson):
        epsilon: float = 0.2

    nj.Policy(["a", "b"], agent=nj.LinUCB(rule=Decay())).save(tmp_path / "policy.npz")
    assert nj.Policy.load(tmp_path / "policy.npz", nj.LinUCB(rule=Decay())).agent.rule == Decay()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pretrained_network_gets_the_records_numbers_as_they_are(dtype, tmp_path):
    network, x = nn.Sequential((nn.Dense(4), nn.tanh, nn.Dense(3))), np.float32([0.5, -1, 0.25])
    variables = jax.tree.map(lambda leaf: leaf.astype(dtype), network.init(jax.random.key(5), x))
    agent = nj.NeuralUCB(**{**SMALL, "network": network}, trainable=["layers_2"], normalize=False)
    policy = nj.Policy(NAMES, {"text": [3.0, 4.0], "size": 9.0}, agent=agent, epsilon=0, variables=variables)
    policy.save(tmp_path / "policy.npz")
    policy = nj.Policy.load(tmp_path / "policy.npz", agent, variables=None if dtype == "float32" else variables)
    decision = policy.agent.select(jax.random.key(0), policy.state, x)
    np.testing.assert_allclose(decision.mean, network.apply(variables, x), atol=1e-5)
    assert policy.select({"text": x[:2], "size": x[2]}).arm == NAMES[decision.action]
    if dtype == "float32":
        learned = fitted(LOGS[:40], drop=["country", "user_id"], agent=agent, variables=variables).state.params
        assert_same(learned["params"]["layers_0"], variables["params"]["layers_0"])


def test_float32_arms_keep_their_names_and_text_is_sorted_as_text():
    prices = LOGS.assign(action=np.float32([9.99, 19.99])[np.arange(600) % 2]).drop(columns="propensity")
    (policy := fitted(prices)).learn(prices.to_dict("records"), again=True)
    assert policy.arms == (9.99, 19.99)
    assert fitted(prices.assign(action=np.resize(["10", "02", "01"], 600))).arms == ("01", "02", "10")


def test_no_other_column_stands_in_for_the_actions_or_the_rewards_of_later_logs():
    frame = LOGS.rename(columns={"action": "offer", "reward": "revenue"})
    policy = fitted(frame, action="offer", reward="revenue")
    for column, other in {"offer": "item_id", "revenue": "click"}.items():
        with pytest.raises(ValueError, match=f"no column '{column}'"):
            policy.learn(frame.rename(columns={column: other}))
    policy.learn(frame.rename(columns={"offer": "arm", "revenue": "click"}), reward="click", again=True)
    assert policy.state.num_observations == 1200


@pytest.mark.parametrize(
    ("options", "message"),
    [({"arm_features": ["action"]}, "Copy the column"), ({"missing": [-999]}, "strings"), ({"missing": -1}, "strings")],
)
def test_an_option_that_could_have_no_effect_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(**options)
