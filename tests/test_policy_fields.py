"""Free text, tags, dates and nested records mean the same in a log and in a request."""

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax.logs.fields import Vocabulary
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
ROWS = 600
ACTIONS, IS_B = RNG.choice(["a", "b"], ROWS), RNG.random(ROWS) < 0.5


def fitted(values, name="field", **options):
    """The arm "b" pays where `IS_B` holds, and "a" elsewhere."""
    logs = pd.DataFrame({name: values, "action": ACTIONS, "reward": 1 * ((ACTIONS == "b") == IS_B)})
    return nj.Policy.from_logs(logs, agent=nj.LinUCB, epsilon=0, **options)


def arms(policy, *values):
    return "".join(policy.select({policy.fields[0]: value}).arm for value in values)


def noise():
    return [f"w{chr(97 + index)}" for index in RNG.integers(20, size=RNG.integers(1, 5))]


def test_the_words_of_a_prompt_decide():
    policy = fitted([" ".join(["please", "code" if is_b else "sum", *noise()]) for is_b in IS_B])
    assert arms(policy, "Code this, please!", "please give the SUM") == "ba"


@pytest.mark.parametrize("written", [list, str])
def test_tags_of_any_number_decide(written):
    policy = fitted([written(["cats"] * int(is_b) + noise()) for is_b in IS_B])
    assert arms(policy, ["wa", "Cats"], "['cats', 'new']", ("wa", "wb"), []) == "bbaa"


def test_a_log_and_its_records_give_words_and_tags_the_same_numbers():
    example = {"prompt": "tell me a long story", "seen": ["x", "y"], "usage": {"tokens": 3.0}}
    records = [{"prompt": f"say {' '.join(noise())}", "seen": noise(), "usage": {"tokens": i}} for i in range(9)]
    records.append(dict.fromkeys(example))
    together, in_turn = (nj.Policy(["a", "b"], example, agent=nj.LinUCB) for _ in range(2))
    together.learn([record | {"action": "a", "reward": 1} for record in records])
    for record in records:
        in_turn.update(in_turn.select(record, ["a"]), 1)
    assert together.fields == ("prompt", "seen", "usage.tokens")
    assert_close(together.state.params, in_turn.state.params)


SPELLINGS = ["2026-03-01", 20260301, "01.03.2026", 46082, 1772323200, 1772323200000, "1 March 2026"]


@pytest.mark.parametrize("date", SPELLINGS)
def test_a_date_is_no_field_however_it_is_written(date):
    with pytest.warns(UserWarning, match=r"'createdAt' \(dates\)"):
        assert nj.Policy(["a", "b"], {"createdAt": date, "x": 46082}, agent=nj.LinUCB).fields == ("x",)
    assert fitted([date] * ROWS, "createdAt").fields == ()


def test_dates_that_are_categories_match_in_any_spelling():
    policy = fitted(np.where(IS_B, "01.03.2026", "02.03.2026"), "day", categorical=["day"])
    assert arms(policy, *SPELLINGS, 20260302) == "b" * len(SPELLINGS) + "a"


@pytest.mark.parametrize("values", [IS_B, 1 * IS_B, np.where(IS_B, "Yes", "No")])
def test_yes_is_true(values):
    assert arms(fitted(values), True, "TRUE", "yes", 1, False, "no") == "bbbbaa"


def test_an_id_can_be_a_quantity():
    values = np.where(IS_B, 60, 10) + RNG.integers(30, size=ROWS)
    assert arms(fitted(values, "uv_index", numeric=["uv_index"]), 200, 0) == "ba"


def test_a_vocabulary_grows_in_place_and_an_older_one_stays_as_it_was():
    first = Vocabulary("id", 16).with_keys(["a"])
    second, other = first.with_keys(["b", "c"]), first.with_keys(["c"])
    assert second.rows is first.rows
    assert [[each.row_of(key) for key in "abc"] for each in (first, second, other)] == [[1, 2, 2], [1, 2, 3], [1, 3, 2]]


def test_json_lines_may_lack_an_optional_key_altogether(tmp_path):
    policy = nj.Policy(["a", "b"], {"age": 3.0, "coupon": "x", "seen": ["y"]}, agent=nj.LinUCB)
    (tmp_path / "day").write_text('{"age": 4, "action": "a", "reward": 1}')
    with pytest.warns(UserWarning, match="no record has 'coupon', 'seen'"):
        policy.learn(tmp_path / "day")
    twin = nj.Policy(["a", "b"], {"age": 3.0, "coupon": "x", "seen": ["y"]}, agent=nj.LinUCB)
    twin.update(nj.Choice("a", 1, {"age": 4, "coupon": None, "seen": None}), 1)
    assert_close(policy.state.params, twin.state.params)
