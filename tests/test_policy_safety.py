"""A policy loses nothing that it has learned, and its files give no rows away."""

import gzip
import json
import os
import stat
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuralucb_jax as nj
from neuralucb_jax.cli.outputs import reserved
from tests.helpers import output_of, python
from tests.logs import logs, offers

FIT = "fit monday.csv --agent lin-ucb --out p.npz"


@pytest.fixture(autouse=True)
def _days(tmp_path):
    for seed, day in enumerate(["monday", "tuesday", "wednesday"]):
        offers(60, seed).to_csv(tmp_path / f"{day}.csv", index=False)


def num_learned(path="p.npz"):
    return int(nj.Policy.load(path).state.num_observations)


def test_a_second_fit_waits_and_goes_on_from_what_the_first_saved(command):
    command(FIT)
    (first := nj.Policy.load("p.npz")).learn("tuesday.csv")
    has_begun = threading.Event()

    def other_fit():
        with reserved(Path("p.npz"), None, "tuesday.csv", Path("p.npz"), force=False):
            has_begun.set()
            time.sleep(0.3)
            first.save("p.npz")

    threading.Thread(target=other_fit).start()
    has_begun.wait(10)
    assert command("fit wednesday.csv --resume p.npz")[0] == 0 and num_learned() == 180


def test_a_log_is_learned_twice_only_if_that_is_asked_for(command):
    command(FIT)
    monday = pd.read_csv("monday.csv")
    monday[::-1].to_parquet("copy.parquet")
    pd.concat([monday, pd.read_csv("tuesday.csv")]).to_csv("grown.csv", index=False)
    for name in ("monday.csv", "copy.parquet", "grown.csv"):
        status, _, error = command(f"fit {name} --resume p.npz")
        assert status == 2 and "already learned" in error and "--again" in error
    assert "already learned" in command("fit monday.csv --resume p.npz --drop-arm a")[2]
    assert num_learned() == 60 and command("fit monday.csv --resume p.npz --again")[0] == 0 and num_learned() == 120


def rolling(rows, told_by, seed=0):
    """Unless their values tell the rows apart, there are only twelve kinds."""
    frame, stamps = offers(rows, seed), pd.date_range("2026-03-01", periods=rows, freq="min")
    frame["age"] = np.random.default_rng(seed).random(rows) if told_by == "values" else frame.age > 40
    names = [f"r{row}" for row in range(rows)]
    return frame.assign(
        **{"time": {"at": stamps}, "key": {"request": names}, "id": {"request_id": names}}.get(told_by, {})
    )


@pytest.mark.parametrize("told_by", ["key", "id", "time", "values"])
def test_an_overlap_of_a_twentieth_is_refused_with_its_size(told_by, tmp_path):
    frame, options = rolling(16_000, told_by), {"key": "request"} if told_by == "key" else {}
    nj.Policy.from_logs(frame[:10_000], agent=nj.LinUCB, **options).save(tmp_path / "p.npz")
    policy = nj.Policy.load(tmp_path / "p.npz")
    for method in (policy.learn, policy.evaluate):
        with pytest.raises(ValueError, match=r"already learned about [3-6]\d0 of its rows"):  # 500, give or take 27
            method(frame[9_500:].sample(frac=1, random_state=0))
    size = (tmp_path / "p.npz").stat().st_size
    policy.learn(frame[10_000:])
    policy.learn(rolling(16_000, told_by, seed=1))  # other rows under the same times or keys
    policy.save(tmp_path / "p.npz")
    assert policy.state.num_observations == 32_000 and (tmp_path / "p.npz").stat().st_size < size + 200


@pytest.mark.parametrize("kind", ["few values", "one day", "panel"])
def test_equal_rows_that_are_new_pass(kind):
    def day(seed):
        frame = offers(5000, seed)
        if kind != "panel":
            return frame.assign(age=frame.age.round(), **({"date": "2026-03-01"} if kind == "one day" else {}))
        is_usual = np.random.default_rng(seed).random(5000) < 0.9
        return frame.assign(age=np.random.default_rng(9).random(5000), action=frame.action.mask(is_usual, "a"))

    policy = nj.Policy.from_logs(day(0).drop(columns="propensity"), agent=nj.LinUCB)
    for seed in range(1, 4):
        policy.learn(day(seed))
    assert policy.state.num_observations == 20_000


def test_a_policy_is_replaced_only_by_force(command):
    command(FIT)
    command("fit tuesday.csv --resume p.npz --out q.npz")
    for line in (FIT.replace("p.npz", "q.npz"), "fit wednesday.csv --resume p.npz --out q.npz"):
        assert "--force" in command(line)[2]
    assert "--force" in command(FIT.replace("p.npz", "r.npz --serving-out q.npz"))[2]
    assert num_learned("q.npz") == 120
    assert command(FIT.replace("p.npz", "q.npz --force"))[0] == 0 and num_learned("q.npz") == 60


def test_saving_spares_a_pipe_and_keeps_the_mode_and_the_owner(tmp_path):
    policy, path = nj.Policy(["a", "b"], agent=nj.LinUCB), tmp_path / "p.npz"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="a pipe or a device"):
        policy.save(tmp_path / "pipe")
    policy.save(path)
    assert (tmp_path / "pipe").is_fifo() and stat.S_IMODE(path.stat().st_mode) == 0o600
    owner = (12345, 54321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o640)
    policy.save(path)
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid, path.stat().st_gid) == (0o640, *owner)


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_does_not_hang(tmp_path):
    nj.Policy(["a", "b"], agent=nj.LinUCB).save(tmp_path / "p.npz")
    program = """
import os, signal, sys, neuralucb_jax as nj
policy = nj.Policy.load(sys.argv[1])
if os.fork():
    sys.exit(os.wait()[1])
signal.alarm(60)
try:
    policy.select()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    assert "Load the policy in each worker" in output_of(python("-c", program, tmp_path / "p.npz"))


@pytest.mark.slow
def test_the_file_for_servers_holds_no_users_value(command):
    frame = logs(601).assign(tokens=np.random.default_rng(0).lognormal(10, 1, 601).astype("f"))
    frame.to_parquet("logs.parquet")
    assert command("fit logs.parquet --out p.npz --serving-out s.npz")[0] == 0

    def shown(path):
        with np.load(path) as file:
            numbers = [number for name in file if file[name].dtype.kind == "f" for number in file[name].ravel()]
            json.loads(file["header"].tobytes(), parse_float=numbers.append)
        return np.isin(frame.tokens, np.float32(list(map(float, numbers))))

    assert shown("p.npz").all() and not shown("s.npz").any()
    assert Path("p.npz").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("agent", [nj.LinUCB, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("usual", [np.nan, 0, "random"])
def test_no_figure_in_the_file_for_servers_follows_one_rows_number(agent, usual, tmp_path):
    def figures(salary):
        others = np.random.default_rng(0).random(2999) if usual == "random" else np.full(2999, usual)
        policy = nj.Policy.from_logs(offers(3000).assign(salary=np.r_[others, salary]), agent=agent, seed=0)
        policy.save(tmp_path / "s.npz", serving_only=True)
        served, record = nj.Policy.load(tmp_path / "s.npz"), {"age": 30, "salary": others[0]}
        assert served.explain(record)["a"] == pytest.approx(policy.explain(record)["a"], abs=1e-3)
        field = served._snapshot.encoder.fields[1]
        columns = [] if agent else np.ravel(served.state.learner.network.scales.columns)
        return [field.fill, field.centre, field.scale, *columns]

    assert figures(51_234.0) == pytest.approx(figures(87_650.0))


def test_two_policies_share_no_hash_of_an_id(tmp_path):
    def hashes(name):
        nj.Policy.from_logs(logs(100), agent=nj.LinUCB, seed=0).save(tmp_path / name)
        with np.load(tmp_path / name) as file:
            return {int(value) for name in file if file[name].dtype == np.uint64 for value in file[name]}

    first, second = hashes("a"), hashes("b")
    assert len(first) == len(second) == 9 + 100 and not first & second


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_piped_input_has_no_copy_with_a_name(pack, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    os.mkfifo(pipe := tmp_path / "pipe")
    seen = []

    def feed():
        with open(pipe, "wb") as file:
            file.write(pack(offers(30_000).to_parquet()))  # more than a pipe holds, so the copying has begun
            seen.extend(scratch.rglob("*"))

    threading.Thread(target=feed).start()
    assert nj.Policy.from_logs(pipe, agent=nj.LinUCB).state.num_observations == 30_000 and seen == []


def test_each_file_of_a_folder_is_recognised_later(tmp_path):
    policy = nj.Policy.from_logs(tmp_path / "*sday.csv", agent=nj.LinUCB)
    with pytest.raises(ValueError, match="already learned it"):
        policy.evaluate(tmp_path / "wednesday.csv")
    with pytest.raises(ValueError, match=r"already learned tuesday\.csv"):
        policy.learn(tmp_path)
