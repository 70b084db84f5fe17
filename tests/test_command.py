import csv
import json
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax.cli import catalog
from neuralucb_jax.reports import results as reported
from tests.helpers import KEY, assert_same, blobs, python
from tests.logs import best_arms, logs


@pytest.fixture(autouse=True)
def _data_set(tmp_path):
    rows = np.c_[1000 * blobs().features + 5000, blobs().labels]
    np.savetxt(tmp_path / "$a_{b$.csv", rows, delimiter=",", header="a,b,c,d,y", comments="")


def test_run_repeats_exactly_and_writes_what_it_prints(command, tmp_path):
    line = "run $a_{b$.csv --label y --rounds 300 --seeds 2"
    status, out, error = command(f"{line} --json --out results")
    assert (status, out) == command(f"{line} --json")[:2] and status == 0 and "600 rows" in error
    results = json.loads(out)
    assert set(results) == {"task", "arms", "features", "rounds", "seeds", "seed", "batch", "agents"}
    assert set(results["agents"]["lin-ucb"]) == {"regret_mean", "regret_stderr"}
    header = "round,neural-ucb_mean,neural-ucb_stderr,lin-ucb_mean,lin-ucb_stderr\n"
    assert (tmp_path / "results" / "curves.csv").read_text().startswith(header)
    assert (results["arms"], results["features"], results["rounds"]) == (3, 4, 300)
    curves = np.genfromtxt(tmp_path / "results" / "curves.csv", delimiter=",", skip_header=1)
    assert curves[-1] == pytest.approx(
        [300, *(value for agent in results["agents"].values() for value in agent.values())]
    )
    assert max(curves[-1, [1, 3]]) < 70  # LinUCB too, which takes standardised columns and an intercept
    assert json.loads((tmp_path / "results" / "results.json").read_text())["agents"] == results["agents"]
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == [
        "curves.csv",
        "regret.png",
        "results.json",
    ]
    assert f"{results['agents']['lin-ucb']['regret_mean']:.1f}" in command(line)[1]


@pytest.mark.slow
def test_evaluate_finds_the_value_of_a_better_policy_and_names_a_bad_row(command, monkeypatch):
    trials, tried = [], reported.tried
    monkeypatch.setattr(reported, "tried", lambda plan: trials.append(tried(plan)) or trials[-1])
    env, actions = blobs(3000), np.random.default_rng(1).integers(3, size=3000)
    rows = np.c_[env.features, actions, actions == env.labels, np.full(3000, 1 / 3)]
    np.savetxt("logs.csv", rows, delimiter=",", header="a,b,c,d,action,reward,propensity", comments="")
    results = json.loads(command("evaluate logs.csv --agents lin-ucb --json")[1])
    assert set(results) == {"rows", "arms", "features", "logged", "agents"}
    assert set(results["agents"]["lin-ucb"]["ips"]) == {
        "value",
        "stderr",
        "effective_sample_size",
        "interval",
        "method",
    }
    assert len(held := trials[0].held) == 900 and results["logged"]["value"] == pytest.approx(rows[held, -2].mean())
    assert "rewards from 0 to 1" in command("evaluate logs.csv --reward a --agents neural-ucb-logistic")[2]
    assert [e["value"] for e in results["agents"]["lin-ucb"].values()] == pytest.approx([0.92] * 6, abs=0.08)
    assert "doubly_robust" in command("evaluate logs.csv --agents lin-ucb")[1]
    Path("words.csv").write_text("a,action,reward,propensity\n1,0,won,0.5\n2,1,lost,0.5\n")
    assert "'won' is not a number. Write it as one" in command("evaluate words.csv")[2]
    rows[40, -1] = 0
    np.savetxt("logs.csv", rows, delimiter=",", header="a,b,c,d,action,reward,propensity", comments="")
    assert "column 'propensity', row 42" in command("evaluate logs.csv")[2]


def test_fit_says_what_a_policy_is_worth_and_choose_gives_logs_that_it_reads_back(command):
    (frame := logs(3000)).to_csv("logs.csv", index=False)
    line = "--agent lin-ucb --categorical user_id --json"
    status, out, error = command(f"fit logs.csv --out policy.npz {line}")
    found, policy = json.loads(out)["held_out"], nj.Policy.load("policy.npz", seed=1)
    assert status == 0 and "Wrote policy.npz" in error and policy.state.num_observations == 3000

    (records := logs(400, seed=1)).iloc[:, 3::-1].to_csv("records.csv", index=False)
    header, *rows = csv.reader(command("choose policy.npz records.csv --seed 1")[1].splitlines())
    arms, propensities = zip(*rows, strict=True)
    choices = [policy.select(record) for record in records.to_dict("records")]
    assert header == ["arm", "propensity"] and list(arms) == [c.arm.replace("=", "'=") for c in choices]
    assert list(map(float, propensities)) == pytest.approx([choice.propensity for choice in choices])
    truths = {
        "policy": 0.1 + 0.7 * np.mean([choice.arm for choice in choices] == best_arms(records)),
        "best_arm": 0.1 + 0.7 / 3,
        "logging": frame.reward.mean(),
    }
    assert all(abs(found[name]["value"] - truth) < 3 * found[name]["stderr"] < 0.12 for name, truth in truths.items())

    records.assign(action=arms, propensity=propensities).to_csv("next.csv", index=False)
    assert json.loads(command(f"fit next.csv --resume policy.npz --seed 1 {line}")[1])["arms"] == list(policy.arms)
    policy.learn("next.csv")
    assert_same(nj.Policy.load("policy.npz").state, policy.state)
    assert "--agent" in command("fit next.csv --resume policy.npz --agent auto")[2]
    policy.drop_arms(["medium"])
    policy.save("fewer.npz")
    found = json.loads(command(f"fit logs.csv --resume fewer.npz --again {line}")[1])
    best = found["held_out"]["policy"]  # the two arms that are left suit two records in three
    assert found["discarded"] == np.sum(frame.action == "medium")
    assert abs(best["value"] - 0.1 - 1.4 / 3) < 3 * best["stderr"]
    Path("records.csv").write_text("country,tokens,user_id,text\n,,,\nXX,5,123456,\n")
    assert len(command("choose policy.npz records.csv")[1].splitlines()) == 3
    Path("records.csv").write_text("country,tokens,user_id,text\nDE,1,1,\nDE,many,1,\n")
    status, out, error = command("choose policy.npz records.csv")
    assert (status, out) == (2, "") and "column 'tokens', row 3" in error


@pytest.mark.slow
def test_logs_without_propensities_or_context_are_fitted_and_the_estimates_are_labelled(command):
    frame = logs(1000)[["action"]]
    frame.assign(reward=(frame.action == "medium") + np.arange(1000) % 2).to_csv("logs.csv", index=False)
    out = command("fit logs.csv --out policy.npz --agent lin-ucb")[1]
    labels = ("estimated propensities", "direct method", "hidden confounding", "arm, 'medium'", "5% of its choices")
    assert all(label in out for label in labels)
    assert nj.Policy.load("policy.npz", epsilon=0).select(arms=["small", "medium"]).arm == "medium"


def test_fit_replaces_no_other_archive_and_resumes_under_no_other_agent(command):
    logs(100).to_csv("logs.csv", index=False)
    np.savez("data.npz", x=[1])
    assert "is no policy" in command("fit logs.csv --out data.npz")[2] and np.load("data.npz")["x"] == 1
    nj.Policy(["a", "b"], agent=nj.NeuralUCB).save("p.npz")
    for name in ("neural-greedy", "neural-softmax", "neural-ucb-logistic"):
        assert "not built with this --agent" in command(f"fit logs.csv --resume p.npz --agent {name}")[2]


def test_choose_gives_a_row_for_every_line_of_a_single_column(command):
    Path("r.csv").write_text("c\nDE\n\nc\nFR\n")
    for example in ({"c": "DE"}, None):
        nj.Policy(["a", "b"], example, agent=nj.LinUCB).save("p.npz")
        assert len(command("choose p.npz r.csv")[1].splitlines()) == 5


def test_choose_gives_a_row_for_an_empty_row_of_a_sheet(command):
    pd.DataFrame({"c": ["DE", None, "FR"], "n": [1, None, 2]}).to_excel("r.xlsx", index=False)
    nj.Policy(["a", "b"], {"c": "DE", "n": 1.0}, agent=nj.LinUCB).save("p.npz")
    _, out, error = command("choose p.npz r.xlsx")
    assert len(out.splitlines()) == 4 and "empty in 1 record, from row 3" in error
    with pytest.raises(ValueError, match="one by one"):
        nj.Policy.load("p.npz").select(pd.read_excel("r.xlsx"))


def test_linucb_gets_an_intercept_on_a_built_in_task():
    agent = nj.LinUCB(5)
    trace = nj.rollout(KEY, agent, catalog.task_for(agent, nj.envs.Wheel(delta=1)), 600)[1]
    assert np.mean(trace.actions[300:] == 0) > 0.8  # it pays 1.2 everywhere, and the others 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run wheel --agents auto-logistic", "needs rewards from 0 to 1"),
        ("run whel", "Did you mean 'wheel'"),
        ("run wheel --agents linucb", "Did you mean 'lin-ucb'"),
        ("run $a_{b$.csv --label z", "no column 'z'"),
        ("run missing.csv", "no such file"),
        ("run wheel --rounds 0", "--rounds"),
        ("run wheel --colour", "--colour"),
        ("run wheel --out $a_{b$.csv", "is a file"),
        ("fit $a_{b$.csv", "--out policy.npz"),
        ("fit $a_{b$.csv --out nowhere/policy.npz", "no folder nowhere"),
        ("fit $a_{b$.csv --out $a_{b$.csv", "replace its own logs"),
        ("choose $a_{b$.csv $a_{b$.csv", "not a neuralucb_jax checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(command, line, message):
    status, out, error = command(line)
    assert (status, out, len(error.splitlines())) == (2, "", 1) and message in error


EARLY = """
import signal, sys, _neuralucb_launcher
sys.addaudithook(lambda event, args: event == "import" and args[0] == "jaxlib" and signal.raise_signal(signal.SIGINT))
_neuralucb_launcher.main()
"""
IN_A_FINALISER = """
import time
from neuralucb_jax import cli
class Doomed:
    def __del__(self):
        raise KeyboardInterrupt
cli.configure_jax = lambda: (bool(Doomed()), [time.sleep(0.01) for _ in range(1000)])
cli.main()
"""


@pytest.mark.parametrize(("program", "status"), [(EARLY, -signal.SIGINT), (IN_A_FINALISER, 130)], ids=["early", "gc"])
def test_ctrl_c_at_an_awkward_moment_ends_the_command_without_a_traceback(program, status):
    process = python("-c", program)
    assert "Traceback" not in process.communicate()[1] and process.returncode == status


@pytest.mark.slow
def test_ctrl_c_keeps_the_progress_without_a_traceback(command, tmp_path):
    line = "run linear --agents lin-ucb --seeds 2 --rounds"
    process = python("-m", "neuralucb_jax", *line.split(), 20_000, "--out", tmp_path, XDG_CACHE_HOME=str(tmp_path))
    while process.poll() is None and not any(tmp_path.glob(".progress-*/*.npz")):
        time.sleep(0.005)
    process.send_signal(signal.SIGINT)
    error = process.communicate()[1]
    assert process.returncode == 130 and "goes on where it stopped" in error and "Traceback" not in error
    assert command(f"{line} 5 --out .")[0] == 0
    assert any(tmp_path.glob(".progress-*/*.npz")), "another run took it away"
    status, out, error = command(f"{line} 20000 --out .")
    assert "Going on" in error and (status, out) == command(f"{line} 20000")[:2] and status == 0


@pytest.mark.slow
def test_a_truncated_entry_of_the_compilation_cache_heals(tmp_path):
    program = """
import jax
from neuralucb_jax.cli.compilation import configure_jax
configure_jax()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: x + 1)(1), jax.config.jax_compilation_cache_max_size > 0)
"""

    def sizes_after_a_run():
        process = python("-c", program, XDG_CACHE_HOME=str(tmp_path), JAX_COMPILATION_CACHE_DIR="")
        assert process.communicate() == ("2 True\n", "")
        return {entry: entry.stat().st_size for entry in tmp_path.glob("*/*-cache")}

    (entry,) = sizes_after_a_run()
    entry.write_bytes(entry.read_bytes()[:50])
    assert sizes_after_a_run()[entry] > 50
