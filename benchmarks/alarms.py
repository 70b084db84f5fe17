"""How often `fit` refuses a column, or forgets, on logs where it should not and on logs where it should."""

import warnings

import numpy as np

import neuralucb_jax as nj
from benchmarks import common
from neuralucb_jax._core.text import table
from neuralucb_jax.logs.roles import LogOptions
from neuralucb_jax.policy import opening, preparing
from neuralucb_jax.policy.snapshot import Design

ARMS = 3
LOGGERS = {  # from the scores [rows, arms] of a logging policy to its probabilities, before they are normalised
    "uniform": np.ones_like,
    "softmax": lambda scores: np.exp(3 * scores),
    "ε-greedy": lambda scores: 0.95 * (scores == scores.max(axis=1, keepdims=True)) + 0.05 / ARMS,
    "deterministic": lambda scores: 1.0 * (scores == scores.max(axis=1, keepdims=True)),
    "one arm not on offer": lambda scores: 1.0 * (scores > scores.min(axis=1, keepdims=True)),
}


def log(seed, rows, logger, fault=None):
    """Clicks at about 15%, with numbers, skewed numbers, a flag and a category. Only the fault varies with time."""
    rng = np.random.default_rng(seed)
    x, country = rng.normal(size=(rows, 6)) @ (np.eye(6) + 0.3 * rng.normal(size=(6, 6))), rng.integers(8, size=rows)
    effects = 0.3 * x[:, :2] @ rng.normal(size=(2, ARMS)) + 0.3 * rng.normal(size=(8, ARMS))[country] + [0.5, 0, -0.5]
    chances = LOGGERS[logger](effects + 0.5 * x[:, 2:5])
    chances /= chances.sum(axis=1, keepdims=True)
    arms, is_late = (chances.cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1), np.arange(rows) >= 0.75 * rows
    effects = np.where(is_late[:, None] & (fault == "drift"), effects[:, ::-1], effects)
    clicks = rng.random(rows) < 1 / (1 + np.exp(1.8 - effects[np.arange(rows), arms]))
    clicks &= ~((np.arange(rows) >= rows - 600) & (fault == "outage"))
    columns = {"a": x[:, 0], "b": np.exp(x[:, 1]), "c": x[:, 2] > 1, "d": x[:, 3], "e": x[:, 4], "f": x[:, 5]}
    is_stocked = rng.random(rows) < 0.7
    clicks &= is_stocked | (fault != "in stock")
    outcomes = {
        "noisy flag": clicks ^ (rng.random(rows) < 0.1),
        "in stock": is_stocked,
        "dwell time": clicks * rng.exponential(30, rows),
        "latency": rng.lognormal(0.3 * arms, 0.5),
    }
    columns |= {"outcome": outcomes[fault]} if fault in outcomes else {}
    feedback = {"action": arms, "reward": 1 * clicks, "propensity": chances[np.arange(rows), arms]}
    return columns | {"country": np.array(list("ABCDEFGH"))[country], **feedback}


def verdict(columns):
    """Returns "refuses", "forgets" or "keeps". Nothing is learned."""
    design = Design(agent=nj.LinUCB)
    try:
        with opening.first_log(columns, LogOptions(), design) as opened:
            snapshot = opening.untrained(opened, design)[0]
            return "forgets" if preparing.prepared(snapshot, opened).snapshot.agent.discount < 1 else "keeps"
    except ValueError as error:
        if "after the choice" not in str(error):
            raise
        return "refuses"


def main(arguments=None):
    flags = common.parser(__doc__)
    flags.add_argument("--seeds", type=int, default=50)
    flags.add_argument("--rows", type=int, nargs="+", default=[2_000, 20_000])
    options = flags.parse_args(arguments)
    faults = {None: ("refuses", "forgets"), "outage": ("forgets",), "drift": ("forgets",)}
    faults |= dict.fromkeys(("dwell time", "latency", "noisy flag", "in stock"), ("refuses",))

    def shares(logger, rows, fault):
        found = [verdict(log(seed, rows, logger, fault)) for seed in range(options.seeds)]
        return [f"{found.count(wanted) / len(found):.0%}" for wanted in faults[fault]]

    with warnings.catch_warnings(action="ignore"):
        lines = [
            [logger, f"{rows:,}", *(share for fault in faults for share in shares(logger, rows, fault))]
            for logger in LOGGERS
            for rows in options.rows
        ]
    header = [f"{fault or 'clean'}: {wanted}" for fault in faults for wanted in faults[fault]]
    print(table(["logs", "rows", *header], lines, labels=2))


if __name__ == "__main__":
    main()
