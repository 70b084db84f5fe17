"""A policy as a service on localhost, with several workers, a decision log in SQLite and a nightly step.

pip install fastapi uvicorn
neuralucb fit logs.csv --out shop/policy.npz
python -m examples.service serve shop       POST /decisions with a record, then /rewards/ID with {"reward": 1}
python -m examples.service nightly shop
"""

import argparse
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import fastapi
import uvicorn

import neuralucb_jax as nj

TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS decisions (id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, choice TEXT);
CREATE TABLE IF NOT EXISTS rewards (id INTEGER PRIMARY KEY REFERENCES decisions, reward REAL NOT NULL);
CREATE TABLE IF NOT EXISTS learned (id INTEGER);
"""
JUDGED_SHARE = 0.3  # of the new decisions. They judge tonight's policy, and are learned on the next night


@contextlib.contextmanager
def database(folder: Path):
    """Yields a connection, and commits at the end."""
    with contextlib.closing(sqlite3.connect(folder / "log.sqlite", timeout=30)) as connection, connection:
        connection.execute("PRAGMA foreign_keys = ON")
        yield connection


def loaded(path: Path) -> nj.Policy:
    policy = nj.Policy.load(path)
    policy.select(dict.fromkeys(policy.fields))  # compiles now, so that no request waits for it
    return policy


def worker() -> fastapi.FastAPI:
    """Builds one worker. It takes requests only once its policy is compiled."""
    folder, app = Path(os.environ["SERVICE_FOLDER"]), fastapi.FastAPI()
    path = folder / "policy.npz"
    app.state.version, app.state.policy = path.stat().st_mtime_ns, loaded(path)

    def reload() -> None:
        while not time.sleep(1):
            try:
                if (version := path.stat().st_mtime_ns) != app.state.version:
                    app.state.policy, app.state.version = loaded(path), version
            except (OSError, ValueError) as error:
                print(f"Keeping the former policy: {error}", file=sys.stderr)

    @app.post("/decisions")
    def decide(record: dict) -> dict:
        try:
            choice = app.state.policy.select(record)
        except ValueError as error:
            raise fastapi.HTTPException(422, str(error)) from None
        with database(folder) as log:  # the answer leaves only after the commit
            row = log.execute("INSERT INTO decisions VALUES (NULL, ?, ?)", (time.time(), json.dumps(choice))).lastrowid
        return {"id": row, "arm": choice.arm, "worker": os.getpid(), "version": app.state.version}

    @app.post("/rewards/{decision}", status_code=204)
    def report(decision: int, reward: float = fastapi.Body(embed=True, allow_inf_nan=False)) -> None:
        try:
            with database(folder) as log:
                log.execute("INSERT OR REPLACE INTO rewards VALUES (?, ?)", (decision, reward))
        except sqlite3.IntegrityError:
            raise fastapi.HTTPException(404, "There is no such decision.") from None

    threading.Thread(target=reload, daemon=True).start()
    return app


def nightly(folder: Path, wait: float) -> bool:
    """Learns the decisions that have had `wait` seconds for their rewards. Returns whether the policy was replaced."""
    with database(folder) as log:
        rows = log.execute(
            "SELECT id, choice, reward FROM decisions LEFT JOIN rewards USING (id) "
            "WHERE id > (SELECT coalesce(max(id), 0) FROM learned) AND time < ? ORDER BY id",
            (time.time() - wait,),
        ).fetchall()
    if (split := int((1 - JUDGED_SHARE) * len(rows))) < 100:
        return False

    def line(choice: nj.Choice, reward: float | None) -> str:
        return json.dumps(choice.record | {"_arm": choice.arm, "_propensity": choice.propensity, "_reward": reward})

    def command(*words: object) -> int:
        columns = "--action", "_arm", "--propensity", "_propensity", "--reward", "_reward", "--default-reward", "0"
        status = subprocess.run([sys.executable, "-m", "neuralucb_jax", *map(str, words), *columns]).returncode
        return status if status in (0, 1) else sys.exit(status)

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        taught, judged, candidate = (Path(scratch, name) for name in ("taught.jsonl", "judged.jsonl", "policy.npz"))
        for path, part in ((taught, rows[:split]), (judged, rows[split:])):
            path.write_text("\n".join(line(nj.Choice(*json.loads(choice)), reward) for _, choice, reward in part))
        current = folder / "policy.npz"
        if command("fit", taught, "--resume", current, "--out", candidate):
            return False
        if command("evaluate", judged, "--policy", candidate, "--against", current, "--gate", "not-worse"):
            return False
        candidate.replace(current)
    with database(folder) as log:
        log.execute("INSERT INTO learned VALUES (?)", (rows[split - 1][0],))
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["serve", "nightly"])
    parser.add_argument("folder", type=Path, help="holds policy.npz and the log")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--wait", type=float, default=3600, help="the seconds after which no reward counts as 0")
    options = parser.parse_args()
    os.umask(0o077)  # the log holds users' records
    with database(options.folder) as connection:
        connection.executescript(TABLES)
    if options.step == "nightly":
        print("Replaced the policy." if nightly(options.folder, options.wait) else "Kept the policy.")
    else:
        os.environ["SERVICE_FOLDER"] = str(options.folder)
        settings = {"port": options.port, "workers": options.workers, "timeout_worker_healthcheck": 30}
        uvicorn.run("examples.service:worker", factory=True, host="127.0.0.1", access_log=False, **settings)
