"""The example service, with real workers on localhost."""

import contextlib
import itertools
import json
import os
import signal
import socket
import sqlite3
import subprocess
import time
import types
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neuralucb_jax as nj
from examples import service
from tests.helpers import output_of, python


@pytest.mark.slow
def test_a_killed_worker_loses_no_answered_decision_and_the_night_replaces_the_policy(tmp_path):
    nj.Policy(["a", "b"], {"age": 30.0}, agent=nj.LinUCB, epsilon=1).save(tmp_path / "policy.npz")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 300

    def post(path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), headers)
        with opener.open(request, timeout=200) as response:
            return json.loads(response.read() or "null")

    def answer(age):
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError, json.JSONDecodeError):
                return post("decisions", {"age": age})
            time.sleep(0.1)
        raise TimeoutError

    server = python("-m", "examples.service", "serve", tmp_path, "--port", port)
    try:
        first = answer(20)
        with ThreadPoolExecutor(4) as pool:
            pending = [pool.submit(answer, 20 + index / 7) for index in range(200)]
            os.kill(pending[50].result()["worker"], signal.SIGKILL)
        answers = [first, *(each.result() for each in pending)]
        with contextlib.closing(sqlite3.connect(tmp_path / "log.sqlite")) as log:
            logged = {row: json.loads(choice)[0] for row, choice in log.execute("SELECT id, choice FROM decisions")}
        assert len({each["id"] for each in answers}) == 201 and all(logged[a["id"]] == a["arm"] for a in answers)
        for each in (each for each in answers if each["arm"] == "b"):
            post(f"rewards/{each['id']}", {"reward": 1})
        bad = [(f"rewards/{row}", {"reward": 1}) for row in (9999, 10**30)] + [("decisions", float("nan"))]
        bad += [("rewards/1", {"reward": x}) for x in (float("nan"), 1e300, "x")] + [
            ("rewards/1", {"reward": 1, "cost": 1})
        ]
        for path, body in [*bad, ("decisions", {"age": "\ud800"})]:
            with pytest.raises(urllib.error.HTTPError, match=r"404|422"):
                post(path, body)
        night = python("-m", "examples.service", "nightly", tmp_path, "--wait", 0)
        assert output_of(night).endswith("Replaced the policy.\n")
        assert nj.Policy.load(tmp_path / "policy.npz", epsilon=0).select({"age": 30}).arm == "b"
        assert any(answer(30)["version"] != first["version"] for _ in itertools.count())
    finally:
        server.terminate()
        server.communicate(timeout=200)


def stored(folder, seed, rows):
    """Logs some decisions of a router whose dear arm is better. The last three could not be learned."""
    policy, rng = nj.Policy.load(folder / "policy.npz", seed=seed), np.random.default_rng(seed)
    choices = policy.select_batch([{"age": age} for age in rng.uniform(18, 62, rows)])
    outcomes = [(1 * (rng.random() < 0.3 + 0.1 * (c.arm == "b")), 1 + (c.arm == "b")) for c in choices]
    choices += [choices[0], choices[0]._replace(record={}), choices[0]]
    with service.database(folder) as log:
        log.executescript(service.TABLES)
        for choice, (reward, cost) in zip(choices, [*outcomes, (1e300, 1), (1, 1), (1, -1)], strict=True):
            row = log.execute("INSERT INTO decisions VALUES (NULL, 0, ?)", (json.dumps(choice),)).lastrowid
            log.execute("INSERT INTO rewards VALUES (?, ?)", (row, reward))
            log.execute("INSERT INTO costs VALUES (?, ?)", (row, cost))


@pytest.mark.slow
def test_a_candidate_stays_fixed_until_enough_nights_have_judged_it(tmp_path, command, monkeypatch):
    def run_here(arguments, input, **_):  # a new process would trace the model of the costs again each time
        (tmp_path / "lines").write_text(input)
        return subprocess.CompletedProcess(arguments, *command(" ".join(arguments[3:]).replace("/dev/stdin", "lines")))

    monkeypatch.setattr(service, "subprocess", types.SimpleNamespace(run=run_here, PIPE=None))
    nj.Policy(["a", "b"], {"age": 30.0}, agent=nj.LinUCB, budget=5, epsilon=0.5).save(tmp_path / "policy.npz")
    stored(tmp_path, 0, 200)
    assert not service.nightly(tmp_path, 0)
    candidate = (tmp_path / "candidate.npz").read_bytes()
    stored(tmp_path, 1, 20_000)
    assert service.nightly(tmp_path, 0) and (tmp_path / "policy.npz").read_bytes() == candidate
    figures = (policy := nj.Policy.load(tmp_path / "policy.npz")).explain({"age": 30})
    assert policy.state.num_observations == 140 and figures["a"]["cost"] == pytest.approx(1, rel=0.05)
