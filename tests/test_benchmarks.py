"""The baselines are real ones, and an interrupted benchmark goes on. Nothing is timed here."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from benchmarks import coat, common, peers, regret, rivals, steps, suite
from benchmarks.baselines import GLMUCB
from tests.helpers import ARMS, FEATURES, KEY, blobs


def test_the_papers_logistic_baseline_learns():
    assert nj.rollout(KEY, GLMUCB(0.3, num_arms=ARMS), blobs(), 400)[1].regret[200:].mean() < 0.2


@pytest.mark.parametrize(("loop", "most"), [(peers.numpy_linucb, 120), (peers.numpy_neuralucb, 200)])
def test_the_numpy_loops_learn(loop, most):
    """Uniform play has a regret of 400."""
    env = blobs()
    assert peers.play(*loop(ARMS, FEATURES), np.asarray(env.features), np.asarray(env.labels))["regret"] < most


def test_the_loop_for_numba_plays_as_the_numpy_one_does():
    contexts, labels = np.asarray(blobs().features)[:200], np.asarray(blobs().labels)[:200]
    expected = peers.play(*peers.numpy_linucb(ARMS, FEATURES), contexts, labels)["regret"]
    assert rivals.scalar_linucb(contexts, labels, ARMS) == expected


def test_a_frame_from_openml_becomes_a_task(monkeypatch):
    data = pd.DataFrame({"age": [30, 41, 52], "work": pd.Categorical(["a", None, "b"])})
    fetched = SimpleNamespace(data=data, target=pd.Series(["<=50K", ">50K", ">50K"], dtype="category"))
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda *_, **__: fetched)
    env = common.dataset("adult", None)
    assert (env.classes, env.features.tolist()) == (("<=50K", ">50K"), [[30, 0, 1, 0], [41, 1, 0, 0], [52, 0, 0, 1]])


@pytest.mark.slow
def test_the_noisy_table_shows_what_the_context_is_worth(tmp_path, capsys):
    contexts = np.random.default_rng(0).normal(size=(300, 2))
    np.savez(tmp_path / "jester.npz", contexts=contexts, rewards=contexts)
    flags = ["--tasks", "jester", "--columns", "no context", "LinUCB", "--seeds", "2", "--out", str(tmp_path)]
    with pytest.raises(SystemExit):
        regret.main(flags)
    regret.main([*flags, "--data-dir", str(tmp_path)])
    blind, linear = map(float, re.findall(r"([\d.]+) ±", capsys.readouterr().out))
    assert blind > 70 and linear < 10


@pytest.mark.slow
def test_the_regret_table_repeats_from_its_file(tmp_path, capsys):
    arguments = f"--tasks digits --columns LinUCB --rounds 100 --seeds 2 --out {tmp_path}".split()
    regret.main(arguments)
    first = capsys.readouterr()
    regret.main(arguments)
    assert "digits, LinUCB" in first.err and capsys.readouterr() == (first.out, "")


def test_a_suites_score_is_the_geometric_mean_of_the_ratios_of_mean_regrets():
    theirs = {"a": np.array([1.0, 3.0]), "b": np.array([10.0, 10.0])}
    each, score, error = suite.ratios({"a": 2 * theirs["a"], "b": np.array([70.0, 90.0])}, theirs)
    assert (each, score, error) == ({"a": 2, "b": 8}, pytest.approx(4), pytest.approx(4 * (10 / 80) / 2))


def test_steps_are_counted_once_for_each_turn_of_a_scan():
    def turn(x, _):
        return jax.lax.while_loop(lambda x: x < 0, lambda x: x + 1, jax.lax.sin(jax.lax.cos(x))), None

    assert steps.counts(jax.make_jaxpr(lambda x: jax.lax.scan(turn, x, length=5))(1.0)).tolist() == [5, 15, 5]


def test_each_ablation_changes_a_tuned_number():
    whole = suite.tuned(nj.Auto(), {})
    assert all(suite.tuned(nj.Auto(), changes) != whole for _, changes in suite.ABLATIONS.values())


def test_coat_offers_each_user_the_items_that_they_rated(tmp_path):
    ratings = np.array([[0, 5, 2, 0], [1, 0, 0, 4]])
    np.savez(tmp_path / "coat.npz", random=ratings, user_features=np.eye(2), item_features=np.eye(4))
    drawn = coat.build(tmp_path, with_ids=True).env.replace(shuffle=False).draw(KEY, None, 1)
    assert drawn.rewards.tolist() == [1, 4]
    assert drawn.context.arms["id"].index.tolist() == [0, 3]
    assert regret.as_text(drawn.context.shared) == "1:1 id1"
