"""A policy tells outcomes from features, finds what the arm was drawn for, and applies every setting it is given."""

import dataclasses
import gzip
import json
import warnings

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from benchmarks import alarms
from neuralucb_jax.cli import catalog
from neuralucb_jax.offline.estimators import Rounds, Sampling, difference_of
from tests.logs import OFFERS, offers
from tests.test_policy_logs import FIXTURES


def fitted(frame, **options):
    with warnings.catch_warnings(action="ignore"):
        return nj.Policy.from_logs(frame, **{"agent": nj.LinUCB, "seed": 0, **options})


def test_a_noisy_outcome_is_refused_and_a_feature_that_pins_the_reward_passes():
    frame, rng = offers(15_000), np.random.default_rng(1)
    in_stock = rng.random(15_000) < 0.6
    frame = frame.assign(in_stock=in_stock, reward=frame.reward * in_stock)
    assert fitted(frame).fields == ("age", "in_stock")
    with pytest.raises(ValueError, match="the column 'engaged' knows whether the draw of the arm was lucky"):
        fitted(frame.assign(engaged=rng.random(15_000) < 0.1 + 0.8 * frame.reward))
    alike = offers(15_000, rates=lambda age: np.full((len(age), 3), 0.2))
    for unclear in (frame.drop(columns="propensity"), alike.assign(in_stock=in_stock, reward=alike.reward * in_stock)):
        with pytest.raises(ValueError, match="'in_stock' is all but enough to know the reward"):
            fitted(unclear)


def test_a_group_that_may_not_get_an_arm_is_no_outcome():
    frame = offers(30_000)
    frame = frame[(frame.age > 20) | (frame.action != "a")]
    frame = frame.assign(minor=frame.age <= 20, propensity=np.where(frame.age <= 20, 1 / 2, 1 / 3))
    assert alarms.verdict(frame) == "keeps"


def split_test(seed, users=100, visits=20):
    """Each user's arm is drawn once. The users differ, and the arms do not."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame({"user_id": rng.permutation(10**5)[:users], "age": rng.uniform(18, 62, users)})
    rows = rng.permutation(np.repeat(np.arange(users), visits))
    people["action"], clicks = rng.choice(OFFERS, users), rng.random(len(rows)) < rng.beta(1, 3, users)[rows]
    return people.iloc[rows].assign(reward=1 * clicks, propensity=1 / 3)


def test_an_id_that_keeps_its_arm_is_the_unit_and_any_other_is_a_field():
    policy, frame = fitted(split_test(0)), split_test(1)
    assert policy.fields == ("age",) and fitted(frame.assign(action=offers(2000).action.array)).fields == (
        "user_id",
        "age",
    )
    by_rows, by_units = (policy.evaluate(logs) for logs in (frame.drop(columns="user_id"), frame))
    named = policy.evaluate(frame.rename(columns={"user_id": "who"}), unit="who")
    assert named["stderr"] == by_units["stderr"] > 1.5 * by_rows["stderr"]


def test_the_interval_of_a_difference_covers_the_truth_where_arms_are_drawn_for_units():
    rng, units, covered = np.random.default_rng(0), np.repeat(np.arange(100), 20), []
    for _ in range(600):
        rewards, guess = 1.0 * (rng.random(2000) < rng.beta(1, 3, 100)[units]), np.full(2000, 0.25)
        weights = 3.0 * (rng.integers(3, size=100) == 0)[units]
        value, stderr = difference_of(Rounds(weights, rewards, guess, guess, Sampling(units=units)), None)
        covered.append(abs(value) < 1.96 * stderr)
    assert 0.95 - 3 * 0.009 < np.mean(covered) < 0.95 + 3 * 0.009  # the share's standard error is 0.009


def test_a_policy_is_not_judged_on_the_units_that_it_has_learned(command):
    (frame := split_test(0, visits=60)).to_csv("logs.csv", index=False)
    found = json.loads(command("fit logs.csv --agent lin-ucb --out p.npz --json")[1])["held_out"]
    assert found["logging"]["stderr"] > 0.025 and found["rows"] < 0.6 * 3600  # 30 users, whose rates spread by 0.19
    frame = frame.assign(request_id=range(6000))
    found = fitted(frame[:3000]).evaluate(frame[3000:])
    assert found["verdict"] == "unknown" and "other rows of these units" in found["warnings"][-1]


def test_settings_that_are_passed_to_load_take_effect(tmp_path):
    frame = (logs := offers(6000))[logs.action != "c"][:300]
    fitted(pd.concat([frame, logs[logs.action == "c"][:20].assign(reward=0)]).sort_index(), epsilon=0).save(
        path := tmp_path / "p"
    )

    def choice(agent=None, **options):
        return nj.Policy.load(path, agent, **options).select({"age": 20})[:2]

    assert choice(nj.LinUCB(exploration=0)) == ("a", 1) and choice(nj.LinUCB(exploration=50)) == ("c", 1)
    assert choice(epsilon=1)[1] == pytest.approx(1 / 3)
    assert choice(nj.LinUCB(rule=nj.rules.Softmax(1e6)))[1] == pytest.approx(1 / 3, abs=1e-3)


def others_of(agent):
    """Yields the agent with each of its settings changed in turn."""
    given = {"length_scale": 3.0, "radius": nj.ConfidenceRadius(), "calibrate": False, "rule": nj.rules.Softmax()}
    given |= {
        "loss": "logistic",
        "kernel": "ntk",
        "covariance": "diagonal",
        "network": nj.networks.MLP((5,)),
        "discount": 0.9,
    }
    given |= {"tuning": nj.Tuning(anchoring=0.1), "bonus": nj.bonuses.Confidence(), "trainable": ["nothing"]}
    idle = "num_arms", "optimization_constant"  # the latter is a factor of `optimization_term`, which is off
    for name in (field.name for field in dataclasses.fields(agent) if field.init and field.name not in idle):
        old = getattr(agent, name)
        new = given.get(
            name, not old if isinstance(old, bool) else 2 * old + 1 if isinstance(old, int | float) else old
        )
        if new != old:
            try:
                yield name, agent.replace(**{name: new})
            except ValueError:  # this agent has no such choice
                continue


@pytest.mark.quick("lin-ucb")
@pytest.mark.parametrize(
    "kind",  # the other agents have the settings of one of these
    ["auto", "blend", "neural-ucb-paper", "neural-ucb-authors", "ensemble", "neural-ucb0", "kernel-ucb", "lin-ucb"],
)
def test_every_setting_of_an_agent_that_is_given_to_load_takes_effect_or_is_refused(kind, tmp_path):
    agent, first, later = catalog.AGENTS[kind](3), offers(60), offers(60, 1)
    fitted(first, agent=agent).save(tmp_path / "p.npz")

    def figures(policy, logs=None):
        if logs is not None:
            policy.learn(logs)
        return policy.explain({"age": 30})

    usual = [figures(nj.Policy.load(tmp_path / "p.npz"), logs) for logs in (None, later)]
    assert figures(nj.Policy.load(tmp_path / "p.npz", agent)) == usual[0]
    for name, other in others_of(agent):
        try:
            loaded = nj.Policy.load(tmp_path / "p.npz", other)
        except ValueError as error:
            assert name in str(error) or name == "trainable"
            continue
        is_for_learning = name in ("discount", "learning_rate")
        assert figures(loaded, later if is_for_learning else None) != usual[is_for_learning], name


def test_a_policy_of_version_1_takes_a_regularization_or_refuses_it(tmp_path):
    for name in ("neural", "arm-features"):
        (tmp_path / name).write_bytes(gzip.decompress((FIXTURES / "1" / f"{name}.npz.gz").read_bytes()))
    neural, linear = (
        nj.Policy.load(tmp_path / name).agent.replace(regularization=5.0) for name in ("neural", "arm-features")
    )
    assert nj.Policy.load(tmp_path / "neural", neural).state.covariance.regularization == 5
    with pytest.raises(ValueError, match="regularization=1, which cannot become 5"):
        nj.Policy.load(tmp_path / "arm-features", linear)
