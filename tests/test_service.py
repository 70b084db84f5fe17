"""The example service, with real workers on localhost."""

import contextlib
import itertools
import json
import os
import signal
import socket
import sqlite3
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import neuralucb_jax as nj
from tests.helpers import ROOT, output_of, python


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
        with pytest.raises(urllib.error.HTTPError, match="404"):
            post("rewards/9999", {"reward": 1})
        night = python("-m", "examples.service", "nightly", tmp_path, "--wait", 0)
        assert output_of(night).endswith("Replaced the policy.\n")
        assert nj.Policy.load(tmp_path / "policy.npz", epsilon=0).select({"age": 30}).arm == "b"
        assert any(answer(30)["version"] != first["version"] for _ in itertools.count())
    finally:
        server.terminate()
        server.communicate(timeout=200)


def test_it_is_short():
    assert len((ROOT / "examples" / "service.py").read_text().splitlines()) < 150
