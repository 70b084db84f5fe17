"""`Policy` in service: records, feedback, arms and threads. LinUCB stands in wherever the agent does not matter."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuralucb_jax as nj
from neuralucb_jax.cli import catalog
from neuralucb_jax.logs.values import key_of
from neuralucb_jax.policy import agents
from neuralucb_jax.tables.words import escaped, unescaped
from tests.helpers import assert_same
from tests.logs import NAMES, RECORD, best_arms, logs, share_of_best

ITEMS = {"a": {"cost": 1.0, "family": "x"}, "b": {"cost": 3.0, "family": "y"}}


def fresh(**options):
    return nj.Policy(NAMES, RECORD, **{"agent": nj.LinUCB, "capacity": 16, "seed": 0, **options})


def state_after(record):
    policy = fresh()
    policy.update(policy.select(record)._replace(arm="small"), 1)
    return policy.state


def test_it_learns_from_choices_that_went_through_json():
    policy, frame = fresh(), logs(900)
    for record, best in zip(frame.to_dict("records"), best_arms(frame), strict=True):
        choice = policy.select(record)
        policy.update(json.loads(json.dumps(choice if record["user_id"] % 2 else choice._asdict())), choice.arm == best)
    assert share_of_best(policy) > 0.8


def test_it_explores_as_often_as_its_propensities_and_its_repr_say():
    policy = fresh()
    for _ in range(30):
        policy.update(nj.Choice("small", 1.0, RECORD), 5)
    choices = [policy.select(RECORD) for _ in range(1500)]
    others = [choice.propensity for choice in choices if choice.arm != "small"]
    assert others == pytest.approx([0.05 / 3] * len(others)) and 30 < len(others) < 72
    assert "5% of its choices are random" in repr(policy) and "never chooses at random" in repr(fresh(epsilon=0))


@pytest.mark.parametrize(
    "same",
    [
        dict(reversed(RECORD.items())),
        {**RECORD, "extra": object()},
        {**RECORD, "tokens": " 300.5", "user_id": "7", "text": "[0.5, -1]"},
        {**RECORD, "country": "fr ", "user_id": 7.0, "tokens": np.float32(300.5), "text": np.array([0.5, -1])},
        pd.Series(RECORD),
    ],
)
def test_a_record_means_the_same_however_it_is_spelled(same):
    assert_same(state_after(same), state_after(RECORD))


@pytest.mark.parametrize("gap", [float("nan"), "", "N/A", pd.NA])
def test_every_missing_value_is_answered_alike(gap):
    assert_same(state_after(dict.fromkeys(RECORD, gap)), state_after(dict.fromkeys(RECORD)))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"country": "DE", "user_id": 1, "text": None}, "no key 'tokens'"),
        ({**RECORD, "tokens": "many"}, "'many' under 'tokens', which is not a number"),
        ({**RECORD, "tokens": np.inf}, "'tokens', which is too large"),
        ({**RECORD, "text": [1, 2, 3]}, "'text', which is not a list of 2 numbers"),
        ({**RECORD, "country": ["DE"]}, "'country', which is not a single value"),
        ([1, 2], "must be a dict"),
    ],
)
def test_a_bad_record_is_refused_by_name(record, message):
    with pytest.raises(ValueError, match=message):
        fresh().select(record)


@pytest.mark.parametrize(
    ("changes", "reward"),
    [({}, np.nan), ({}, "lots"), ({}, [1, 0]), ({}, 1e30), ({"arm": "huge"}, 1), ({"record": {"country": "new"}}, 1)],
)
def test_bad_feedback_raises_and_changes_nothing(changes, reward):
    policy = fresh()
    choice, before = policy.select(RECORD)._replace(**changes), policy.state
    with pytest.raises(ValueError, match=r"reward|no arm 'huge'|no key"):
        policy.update(choice, reward)
    assert policy.state is before


def test_arms_come_and_go_and_late_feedback_is_only_counted():
    policy = fresh()
    late = policy.select(RECORD, ["small"])
    assert late[:2] == ("small", pytest.approx(1))
    policy.add_arms(["tiny"])
    policy.drop_arms(["small"])
    policy.update(late, 1)
    assert (policy.arms, policy.num_discarded, int(policy.state.num_observations)) == (("=big", "medium", "tiny"), 1, 0)
    assert {policy.select(RECORD, ["small", "tiny", "medium"]).arm for _ in range(20)} == {"tiny", "medium"}
    with pytest.raises(ValueError, match="drop all 3 arms"):
        policy.drop_arms(policy.arms)


def test_arms_never_seen_are_judged_by_their_features_and_offers_of_any_size_need_few_programs():
    policy, compiled = nj.Policy(ITEMS, {"hour": 3.0}, agent=nj.LinUCB, epsilon=0, capacity=16), []
    for index in range(60):
        cost = 1.0 + index % 3
        policy.update(policy.select({"hour": 3}, {f"old {index % 9}": {"cost": cost, "family": "x"}}), 3 - cost)

    def count(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    for size in range(2, 33):
        offer = {f"new {i}": {"cost": 1.0 if i == size // 2 else 3.0, "family": "x"} for i in range(size)}
        assert policy.select({"hour": 3}, offer).arm == f"new {size // 2}"
    jax.monitoring.unregister_event_duration_listener(count)
    assert sum(compiled) == 2


def test_a_linear_agent_gets_capacities_whose_products_it_can_take():
    assert nj.Policy(ITEMS, RECORD, agent=nj.LinUCB).state.params.size <= 4096


def test_only_learning_adds_values_and_beyond_the_capacity_they_share_rows():
    policy = fresh()
    choices = [policy.select({**RECORD, "user_id": user}) for user in range(40)]
    for choice in choices[:13]:
        policy.update(choice, 1)
    with pytest.warns(UserWarning, match="'user_id' has more values than its capacity of 16") as caught:
        for choice in choices[13:]:
            policy.update(choice, 1)
    assert len(caught) == 1 and policy.state.num_observations == 40


def test_eight_threads_select_while_one_updates():
    policy, alone = fresh(), fresh()
    choices = [nj.Choice(NAMES[i % 3], 1.0, {**RECORD, "user_id": i % 9}) for i in range(150)]

    def work(thread):
        return [policy.select(RECORD).arm if thread else policy.update(choice, 1) for choice in choices]

    with ThreadPoolExecutor(9) as pool:
        assert set(np.ravel(list(pool.map(work, range(9)))[1:])) == set(NAMES)
    for choice in choices:
        alone.update(choice, 1)
    assert_same(policy.state, alone.state)


@pytest.mark.parametrize("name", catalog.AGENTS)
def test_every_built_in_agent_can_be_written_in_a_policys_file(name):
    agent = agents.agent_for(catalog.AGENTS[name], 3, None, is_binary=True)
    assert agents.built(json.loads(json.dumps(agents.spelled(agent)))) == agent


@given(st.integers(-(2**70), 2**70))
def test_a_whole_number_has_one_key_and_its_neighbour_another(number):
    assert key_of(number) == key_of(f" {number}.0") != key_of(number + 1)


@given(st.text("=+-@' \t1a", max_size=5))
def test_escaping_can_be_undone(text):
    assert unescaped(escaped(text)) == text and not escaped(text).startswith(("=", "+", "@", "\t"))


def test_a_number_alone_is_not_taken_for_the_name_of_a_new_arm():
    for add in (nj.Policy, fresh().add_arms):
        with pytest.raises(ValueError, match=r"list of names.*the number 3"):
            add(3)


def test_a_quantity_is_not_taken_for_an_id_by_the_end_of_its_name():
    example = {"BID": 3, "AMOUNT_PAID": 20, "price_index": 100.0, "jobID": 4, "item_index": 5, "userId": 6.0}
    cleaned = nj.Policy(NAMES, example, agent=nj.LinUCB, capacity=4).select(dict.fromkeys(example, "7")).record
    assert list(cleaned.values()) == [7, 7, 7, "7", "7", "7"]
