"""Vowpal Wabbit's logs read as its grammar says, however they are spelled."""

import collections
import json

import numpy as np
import pytest

from neuralucb_jax import LinUCB, Policy
from tests.test_exports import write
from tests.test_formats import rows_of

ACTION, COST, PROBABILITY, OFFERED = "_label_action", "_label_cost", "_label_probability", "_available"


def drawn(rng):
    """Returns a round's features: numbers by name and by position, a category, one with several values, and words."""
    numbers = {name: float(rng.choice([0, 1, 2, -0.5, 3.25])) for name in ("x", "y")}
    return {
        "numbers": numbers,
        "vector": rng.choice([1, 0.25, -2], 2).tolist(),
        "town": str(rng.choice(["rome", "oslo"])),
        "genres": sorted(rng.choice(["pop", "rap", "ska"], rng.integers(1, 3), replace=False).tolist()),
        "words": sorted(rng.choice(["new", "vip", "app"], rng.integers(1, 3), replace=False).tolist()),
    }


def spelled(features, rng, has_chains=True):
    def one(*ways):
        return ways[rng.integers(len(ways))]

    def number(name, value):
        ways = [f"{name}:{value}", f"{name}:{value:e}", f"{name}:{value / 2} {name}:{value / 2}"]
        return one(*ways, *[name] * (value == 1), *[""] * (value == 0))

    weight = one(1, 1, 2, 0.5)
    numbers = [number(name, value / weight) for name, value in features["numbers"].items()]
    town = one(f"town={features['town']}", f"town{':' if has_chains else '='}{features['town']}")
    texts = [town, *(f"genre={genre}" for genre in features["genres"])]
    texts += [word + one("", ":1", ":1.0") for word in features["words"]]
    spaces = [f"|n{f':{weight}' if weight != 1 else one('', ':1')} " + " ".join(rng.permutation(numbers))]
    spaces += ["|v " + " ".join(f":{value}" for value in features["vector"])]
    spaces += one([f"|t {word}" for word in texts], ["|t " + one(" ", "  ", "\t").join(rng.permutation(texts))])
    return one(" ", "  ").join(rng.permutation(spaces))


def tag(rng):
    return rng.choice([" ", " 17", " '12:30", " 'a1 ", " r9", " ' "])


def features_in(row):
    return {
        "numbers": {name: row[f"n.{name}"] for name in "xy"},
        "vector": [row["v.0"], row["v.1"]],
        "town": row["t.town"],
        "genres": row["t.genre"],
        "words": sorted(row["t.tags"]),
    }


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("has_blocks", [False, True])
def test_every_spelling_gives_the_same_rounds(tmp_path, seed, has_blocks):
    rng, lines = np.random.default_rng(seed), []
    rounds = [(drawn(rng), int(rng.integers(1, 4)), float(rng.choice([0, -1, 0.5]))) for _ in range(30)]
    for features, action, cost in rounds:
        if not has_blocks:
            lines += [f"{action}:{cost}:0.25{tag(rng)}{spelled(features, rng)}", *[""] * (rng.random() < 0.2)]
            continue
        lines.append(f"shared{tag(rng)}{spelled(features, rng)}")
        for arm in rng.permutation([1, 2, 3]):
            lines.append(f"{rng.integers(3)}:{cost}:0.25{tag(rng)}" * int(arm == action) + f"|a item={arm}")
        lines += [""] * rng.integers(1, 3)
    rows = rows_of(write(tmp_path / "a", rng.choice(["\n", "\r\n"]).join(lines)))
    assert [(features_in(row), int(row[ACTION]), row[COST]) for row in rows] == rounds
    assert {row[PROBABILITY] for row in rows} == {0.25}


@pytest.mark.slow
def test_vowpal_wabbit_itself_finds_the_same_labels_and_values(tmp_path):
    vowpalwabbit, rng = pytest.importorskip("vowpalwabbit"), np.random.default_rng(0)
    lines = [f"{i % 3 + 1}:{-i / 8}:0.25{tag(rng)}{spelled(drawn(rng), rng, has_chains=False)}" for i in range(300)]
    workspace = vowpalwabbit.Workspace("--cb 3 --cb_force_legacy --noconstant --quiet -b 28 --sparse_weights")

    def values_in(example):
        values = collections.Counter()
        for index, value in example.iter_features():
            values[index] += value
        return {index: value for index, value in values.items() if value}

    for line, row in zip(lines, rows_of(write(tmp_path / "a", "\n".join(lines))), strict=True):
        ours, theirs = features_in(row), workspace.parse(line)
        (label,) = theirs.get_label(vowpalwabbit.LabelType.CONTEXTUAL_BANDIT).costs
        assert (label.action, label.cost, label.probability) == pytest.approx(
            (int(row[ACTION]), row[COST], row[PROBABILITY])
        )
        words = " ".join([f"town={ours['town']}", *(f"genre={x}" for x in ours["genres"]), *ours["words"]])
        plain = "|n x:{x} y:{y} |v :{} :{} |t {}".format(*ours["vector"], words, **ours["numbers"])
        assert values_in(theirs) == pytest.approx(values_in(workspace.parse(plain)), rel=1e-6)


def event(played=1, cost=-1, shared=None, **more):
    label = {"_label_cost": cost, "_label_probability": 0.5, "_label_Action": played + 1, "_labelIndex": played}
    return label | {"a": [played + 1, 2 - played], "c": (shared or {}) | {"_multi": [{"_tag": x} for x in "ab"]}} | more


def test_json_has_the_same_rounds_in_each_spelling_of_its_label(tmp_path):
    usual = event(shared={"q": {"_text": "red shoes", "n": 1}})
    capitals = {key.replace("_cost", "_Cost").replace("_prob", "_Prob"): value for key, value in usual.items()}
    labels = "0:-1:0.5", {"Cost": -1, "Probability": 0.5}
    inner = [usual["c"] | {"_multi": [{"_tag": "a"}, {"_tag": "b", "_label": label}]} for label in labels]
    rows = rows_of(write(tmp_path / "a", "\n".join(map(json.dumps, [usual, capitals, *inner]))))
    assert (
        rows
        == [{"q.tags": ["red", "shoes"], "q.n": 1, ACTION: "b", COST: -1, PROBABILITY: 0.5, OFFERED: ["a", "b"]}] * 4
    )


def test_pdrop_changes_the_mean_and_adds_no_evidence(tmp_path):
    rng = np.random.default_rng(0)
    clicks = rng.random(20_000) < 0.02
    is_kept = clicks | (rng.random(len(clicks)) < 0.02)
    events = [event(int(rng.integers(2)), -int(click), **{} if click else {"pdrop": 0.98}) for click in clicks[is_kept]]
    path = write(tmp_path / "a", "\n".join(map(json.dumps, events)))
    first = write(tmp_path / "b", "\n".join(json.dumps(event(row % 2, -(row % 3))) for row in range(9)))
    estimate = Policy.from_logs(first, agent=LinUCB(num_arms=2)).evaluate(path)["against"]
    assert estimate["value"] == pytest.approx(-0.02, abs=0.004)
    assert estimate["stderr"] > 0.02 / np.sqrt(clicks.sum()) * 1.25  # 20,000 rounds would give about that over 1.25


def scored(rng, count):
    for _ in range(count):
        scores, played = rng.random(3).round(3), rng.integers(3)
        label = f"0:{-int(rng.random() < scores[played])}:0.3333 "
        lines = (f"{label * int(i == played)}|a item={x} score:{scores[i]}" for i, x in enumerate("xyz"))
        yield "\n".join([f"shared |u n:{rng.random():.2f}", *lines, "\n"])


@pytest.mark.slow
def test_features_that_vary_belong_to_the_request(tmp_path):
    policy = Policy.from_logs(write(tmp_path / "a", "".join(scored(np.random.default_rng(0), 600))), epsilon=0)
    assert sorted(policy.arms) == ["x", "y", "z"]
    for best in "xyz":
        request = "shared |u n:0.5\n" + "".join(f"|a item={x} score:{0.9 if x == best else 0.1}\n" for x in "xyz")
        assert [choice.arm for choice in policy.select_batch(write(tmp_path / "b", request))] == [best]


def test_a_number_that_one_file_lacks_is_zero_there(tmp_path):
    write(tmp_path / "day1", "1:0:0.5 |f x:2 promo\n2:0:0.5 |f x:3\n")
    write(tmp_path / "day2", "1:0:0.5 |f x:2 promo:5 new:2\n")
    assert [(row["f.promo"], row["f.new"]) for row in rows_of(tmp_path)] == [(1, 0), (0, 0), (5, 2)]


def test_a_saved_policys_fields_decide_what_a_name_is(tmp_path):
    path = write(tmp_path / "a", "1:0:0.5 |f x:1 genre=a genre=b\n")
    (row,) = rows_of(path, fields={"f.x": "Number", "f.genre": "Vocabulary", "f.tags": "Bag"})
    assert (row["f.x"], row["f.genre"], row["f.tags"]) == (1, "a", ["genre=b"])
    (row,) = rows_of(write(path, json.dumps(event(shared={"_text": "red shoes"}))), fields={"_text": "Bag"})
    assert row["_text"] == "red shoes"
    (row,) = rows_of(
        write(path, "1:0:0.5 |f:10 x:3 |g :2\n"), fields={"f.x": "Number", "g.tags": "Bag"}, as_of_0_3=True
    )
    assert (row["f.x"], row["g.tags"]) == (3, [":2"])


def test_unlabelled_lines_between_blank_ones_do_not_make_blocks(tmp_path):
    rows = rows_of(write(tmp_path / "a", "3:0:0.5 | n:4\n| n:2\n\n1:0:0.5 | n:3\n| n:4\n"))
    assert [(row[ACTION], row["n"]) for row in rows] == [("3", 4), ("1", 3)]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("ccb shared |u a\nccb action |a b\nccb slot 0:0:0.5 |s c\n", "ccb"),
        ('{"c": {"_multi": [{}], "_slots": [{}]}, "_outcomes": []}', "ccb"),
        ("slates shared 0.8 |u a\nslates action 0 |a b\n", "slates"),
        ("ca 1.5:0.2:0.1 | a b\n", "cats"),
    ],
)
def test_its_other_kinds_of_log_are_refused_by_name(tmp_path, content, name):
    with pytest.raises(ValueError, match=f"Vowpal Wabbit's {name}"):
        rows_of(write(tmp_path / "a", content))
