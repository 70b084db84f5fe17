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
CREATE TABLE IF NOT EXISTS costs (id INTEGER PRIMARY KEY REFERENCES decisions, cost REAL);
CREATE TABLE IF NOT EXISTS learned (id INTEGER);
CREATE TABLE IF NOT EXISTS candidates (id INTEGER PRIMARY KEY, taught INTEGER, looks INTEGER);
"""
JUDGED_SHARE = 0.3  # of the new decisions. They judge a new candidate, and are learned by the next
LOOKS = 7  # the most nights on which one candidate is judged. The gate allows for them all
FEWEST_TAUGHT, LONGEST_CHOICE = 100, 1_000_000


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


def spelled(choice: nj.Choice) -> str:
    """Returns a choice as JSON. One that is too long, or holds broken Unicode, is a `ValueError`."""
    if len((text := json.dumps(choice, ensure_ascii=False)).encode()) > LONGEST_CHOICE:
        raise ValueError("The record is too long.")
    return text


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

    @app.exception_handler(ValueError)
    @app.exception_handler(fastapi.exceptions.RequestValidationError)  # its own answer could not show a NaN
    def refuse(_: fastapi.Request, error: Exception) -> fastapi.Response:
        said = "; ".join(each["msg"] for each in error.errors()) if hasattr(error, "errors") else str(error)
        return fastapi.Response(json.dumps({"detail": said}), 422, media_type="application/json")

    @app.post("/decisions")
    def decide(record: dict) -> dict:
        choice = app.state.policy.select(record)
        with database(folder) as log:  # the answer leaves only after the commit
            row = log.execute("INSERT INTO decisions VALUES (NULL, ?, ?)", (time.time(), spelled(choice))).lastrowid
        return {"id": row, "arm": choice.arm, "worker": os.getpid(), "version": app.state.version}

    @app.post("/rewards/{decision}", status_code=204)
    def report(decision: int, reward: float = fastapi.Body(), cost: float | None = fastapi.Body(None)) -> None:
        app.state.policy.check_outcome(reward, cost)
        try:
            with database(folder) as log:
                log.execute("INSERT OR REPLACE INTO rewards VALUES (?, ?)", (decision, reward))
                log.executemany("INSERT OR REPLACE INTO costs VALUES (?, ?)", [(decision, cost)] * (cost is not None))
        except (sqlite3.IntegrityError, OverflowError):
            raise fastapi.HTTPException(404, "There is no such decision.") from None

    threading.Thread(target=reload, daemon=True).start()
    return app


def lines_after(log: sqlite3.Connection, first: int, wait: float, policy: nj.Policy) -> dict[int, str]:
    """Returns the decisions that have had `wait` seconds for their rewards, as JSON Lines by their ids."""
    query = "SELECT id, choice, reward, cost FROM decisions LEFT JOIN rewards USING (id) LEFT JOIN costs USING (id)"
    lines = {}
    for row, text, reward, cost in log.execute(
        f"{query} WHERE id > ? AND time < ? ORDER BY id", (first, time.time() - wait)
    ):
        try:  # it may have been stored under another policy
            spelled(choice := nj.Choice(*json.loads(text)))
            policy.check_outcome(reward or 0, cost, choice)
        except (ValueError, TypeError) as error:
            print(f"Leaving out decision {row}: {error}", file=sys.stderr)
            continue
        feedback = {"_id": row, "_arm": choice.arm, "_p": choice.propensity, "_reward": reward or 0, "_cost": cost}
        lines[row] = json.dumps(choice.record | (choice.features or {}) | feedback)
    return lines


def command(name: str, lines: list[str], *words: object) -> dict:
    """Runs `neuralucb fit` or `neuralucb evaluate` on some lines, and returns its results."""
    flags = ["--key", "_id", "--action", "_arm", "--propensity", "_p", "--reward", "_reward", "--wait", "0", "--json"]
    flags += ["--cost", "_cost"] * any(json.loads(line)["_cost"] is not None for line in lines)
    arguments = [sys.executable, "-m", "neuralucb_jax", name, "/dev/stdin", *map(str, words), *flags]
    done = subprocess.run(arguments, input="\n".join(lines), stdout=subprocess.PIPE, text=True)
    return sys.exit(done.returncode) if done.returncode else json.loads(done.stdout)


def nightly(folder: Path, wait: float) -> bool:
    """Holds a candidate fixed until enough decisions have judged it. Returns whether the policy was replaced."""
    current, candidate = folder / "policy.npz", folder / "candidate.npz"
    policy = nj.Policy.load(current)
    with database(folder) as log:
        taught, looks = log.execute("SELECT taught, looks FROM candidates").fetchone() or (0, LOOKS)
        if is_new := looks >= LOOKS or not candidate.exists():
            (taught,), looks = log.execute("SELECT coalesce(max(id), 0) FROM learned").fetchone(), 0
        lines = lines_after(log, taught, wait, policy)
    if (split := int((1 - JUDGED_SHARE) * len(lines)) * is_new) < FEWEST_TAUGHT * is_new or len(lines) - split < 20:
        return False
    if is_new:
        command("fit", list(lines.values())[:split], "--resume", current, "--out", candidate, "--force")
        taught = list(lines)[split - 1]
    found = command(
        "evaluate", list(lines.values())[split:], "--policy", candidate, "--against", current, "--looks", LOOKS
    )
    # After a price has risen, a policy that keeps the budget has to earn less than one that breaks it.
    ships = (found["not_worse"] or found["against"].get("over_budget")) and not found.get("over_budget")
    with database(folder) as log:
        is_over = ships or found["verdict"] == "worse" or found.get("over_budget")
        log.execute("REPLACE INTO candidates VALUES (0, ?, ?)", (taught, LOOKS if is_over else looks + 1))
        if ships:
            log.execute("INSERT INTO learned VALUES (?)", (taught,))
    return bool(ships and candidate.replace(current))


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
