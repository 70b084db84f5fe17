"""Logs: agreement with the Open Bandit Pipeline, reading beside pyarrow, a long log, and a policy's `select`."""

import functools
import json
import resource
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv

import neuralucb_jax as nj
from benchmarks import common, coverage
from benchmarks.speed import environment, result_of, start
from benchmarks.tasks import drawn
from neuralucb_jax._core.text import table
from neuralucb_jax.logs.offers import Requests
from neuralucb_jax.policy.scoring import scores_of

ARMS, COLUMNS = 5, 12  # of the long logs

# obp pins old versions of Python and of its dependencies, which its estimators do not need.
OBP_PACKAGES = [
    ["torch==2.13.0", "scikit-learn", "pandas", "tqdm", "pyyaml", "seaborn", "mypy_extensions"],
    ["--no-deps", "--ignore-requires-python", "obp==0.5.7"],
]


def agreement(options, scratch):
    python, rows = environment(options.out / "obp", OBP_PACKAGES), []
    for name in ("softmax logs, 10% clicks", "sharp logs, normal rewards"):
        (taught, _), (logs, _) = (coverage.WORLDS[name].draw(5000, seed) for seed in (0, 1))
        agent, key = nj.LinUCB(coverage.ARMS, rule=nj.rules.UCB(0.05)), jax.random.key(0)
        state = nj.offline.warm_start(agent, agent.init(key, taught[0][0]), *taught[:3])
        policy = np.float64(jax.vmap(agent.probabilities, (None, 0))(state, logs[0]))
        means = np.float64(jax.vmap(agent.select, (None, None, 0))(key, state, logs[0]).mean)
        arrays = dict(zip(("action", "reward", "pscore"), logs[1:], strict=True), position=np.zeros(5000, int))
        np.savez(
            scratch / "a.npz", **arrays, action_dist=policy[..., None], estimated_rewards_by_reg_model=means[..., None]
        )
        for method, theirs in result_of(start(python, "-m", "benchmarks.obp_values", scratch / "a.npz")).items():
            ours = nj.offline.evaluate(agent, state, *logs, method=method).value
            rows.append([name, method, f"{ours:.8f}", f"{theirs:.8f}", f"{abs(ours - theirs):.0e}"])
    return table(["logs", "method", "ours", "obp", "difference"], rows)


def write(path, columns_of, rows):
    """Writes a CSV file, 100,000 rows at a time."""
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for done in range(0, rows, 100_000):
            part = pa.table(columns_of(rng, min(rows - done, 100_000)))
            pyarrow.csv.write_csv(part, file, pyarrow.csv.WriteOptions(include_header=not done, quoting_style="none"))


def floats(rng, rows):
    return {**{f"x{i}": rng.normal(size=rows) for i in range(20)}, "label": rng.integers(5, size=rows)}


def requests(rng, rows):
    """Ten fields, among them an id of 50,000 values, and clicks on four arms."""
    numbers, actions = rng.normal(size=(6, rows)).round(3), rng.integers(4, size=rows)
    return {
        **{f"x{i}": column for i, column in enumerate(numbers)},
        **{name: rng.choice(list("abcdefgh"), rows) for name in ("country", "device", "plan")},
        "user_id": rng.integers(50_000, size=rows),
        "action": actions,
        "reward": 1 * (rng.random(rows) < 0.05 + 0.1 * (actions == (numbers[0] > 0) + 2 * (numbers[1] > 0))),
        "propensity": np.full(rows, 0.25),
    }


def peak():
    """Returns the most bytes that this process has held. Linux alone keeps that apart from its parent's."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(reader, path):
    """Runs in a process of its own, and prints the best time and the growth of the peak memory."""
    from neuralucb_jax.cli.commands import app

    def fit():
        app(["fit", path, "--out", f"{path}.npz"], standalone_mode=False)

    reads = {"ours": lambda: nj.envs.from_file(path, quiet=True), "pyarrow": lambda: pyarrow.csv.read_csv(path)}
    if reader in reads:  # starting JAX is no part of reading
        jax.numpy.zeros(1).block_until_ready()
    before, seconds = peak(), timeit.timeit(reads.get(reader, fit), number=1)
    found = {"first": seconds, "memory": peak() - before, "peak": peak()}
    print(json.dumps(found | ({"best": min(timeit.repeat(reads[reader], number=1))} if reader in reads else {})))


def measured(reader, path):
    return result_of(start(sys.executable, "-c", f"import benchmarks.logs as b; b.measure({reader!r}, {str(path)!r})"))


def reading(options, scratch):
    rows = []
    for count in (100_000, 1_000_000):
        write(scratch / "a.csv", floats, count)
        ours, theirs = (measured(reader, scratch / "a.csv") for reader in ("ours", "pyarrow"))
        ratios = (f"{ours[name] / theirs[name]:.1f}" for name in ("best", "first", "memory"))
        rows.append([f"{count:,}", f"{ours['best']:.2f}", f"{theirs['best']:.2f}", *ratios])
    return table(["rows", "ours, s", "pyarrow, s", "ratio", "ratio of the first calls", "ratio of memory"], rows)


def streaming(options, scratch):
    write(scratch / "a.csv", requests, options.rows)
    found = measured("fit", scratch / "a.csv")
    return f"`fit` on {options.rows:,} rows took {found['first']:,.0f} s and {found['peak'] / 1e9:.2f} GB."


def curved_clicks(seed, rows):
    return drawn(nj.envs.CurvedClicks(num_arms=ARMS, num_features=COLUMNS, rate=0.02), seed, rows)


def jumping_clicks(seed, rows):
    """Each arm's rate of 5% doubles on one side of each of three thresholds, and halves on the other."""
    rng = np.random.default_rng(seed)
    x, columns = rng.normal(size=(rows, COLUMNS)).astype(np.float32), rng.integers(COLUMNS, size=(ARMS, 3))
    sides = np.sign(x[:, columns] - rng.uniform(-1, 1, (ARMS, 3))) * rng.choice([-1, 1], (ARMS, 3))
    rates = 0.05 * 2 ** sides.sum(axis=-1)
    return x, rates, 1.0 * (rng.random(rates.shape) < rates)


def long_logs(options, scratch):
    """Returns the share of the possible gain that each learner misses, from a uniform log of a million rows."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from vowpalwabbit import Workspace

    def ours(x, arms, rewards, tests):
        snapshot = nj.Policy.from_logs({"x": x, "action": arms, "reward": rewards}, epsilon=0)._snapshot  # noqa: SLF001
        return scores_of(snapshot, Requests(np.float32(tests), np.ones((len(tests), ARMS), bool))).probability.argmax(
            axis=1
        )

    def trees(x, arms, rewards, tests):
        models = (
            HistGradientBoostingClassifier(max_iter=500).fit(x[arms == arm], rewards[arms == arm])
            for arm in range(ARMS)
        )
        return np.argmax([model.predict_proba(tests)[:, 1] for model in models], axis=0)

    def wabbit(x, arms, rewards, tests, rate):
        def lines(rows):
            standard = ((rows - x.mean(axis=0)) / x.std(axis=0)).tolist()
            return (" ".join(f"{i}:{value:.4g}" for i, value in enumerate(row)) for row in standard)

        learner = Workspace(f"--cb {ARMS} --cb_type dm -q ff --learning_rate {rate} --quiet")
        for arm, reward, line in zip(arms, rewards, lines(x), strict=True):
            learner.learn(f"{arm + 1}:{-reward}:{1 / ARMS} |f {line}")
        return np.array([learner.predict(f"|f {line}") - 1 for line in lines(tests)])

    learners = {"ours": ours, "boosted trees": trees}
    learners |= {f"Vowpal Wabbit, -l {rate}": functools.partial(wabbit, rate=rate) for rate in (0.5, 0.05, 0.005)}
    rows = []
    for task in (curved_clicks, jumping_clicks):
        x, means, rewards = task(options.seed, (count := 1_000_000) + 20_000)
        arms, means = np.random.default_rng(0).integers(ARMS, size=count), means[count:]
        for name, learner in learners.items():
            began = time.perf_counter()
            chosen = means[np.arange(len(means)), learner(x[:count], arms, rewards[np.arange(count), arms], x[count:])]
            missed = (means.max(axis=1) - chosen).mean() / (means.max(axis=1).mean() - means.mean())
            rows.append([task.__name__, name, f"{missed:.1%}", f"{time.perf_counter() - began:.0f}"])
    return table(["task", "learner", "of the gain missed", "seconds"], rows, labels=2)


def rounds(options, scratch):
    logs, seconds = pa.table(requests(np.random.default_rng(0), 20_000)), []
    policies, rows = (
        [nj.Policy.from_logs(logs, drop=drop) for drop in ((), ["user_id"])],
        logs.slice(0, 200).to_pylist(),
    )
    for policy in policies * 4:
        began = time.perf_counter()
        for row in rows:
            policy.update(policy.select(row), row["reward"])
        seconds.append((time.perf_counter() - began) / len(rows))
    own, plain = np.min(np.reshape(seconds, (-1, 2)), axis=0)
    return f"A round with a user's id takes {1e3 * own:.2f} ms, which is {own / plain:.1f} times one without."


def selecting(options, scratch):
    logs = pa.table(requests(np.random.default_rng(0), 20_000))
    policy, rows = nj.Policy.from_logs(logs), logs.slice(0, 200).to_pylist()
    agent, state, key = policy.agent, policy.state, jax.random.key(0)
    context = policy._snapshot.packings.record.context(policy._snapshot.encoder.encode(rows[0]))  # noqa: SLF001

    def own(_):
        decision = agent.select(key, state, context)
        return int(decision.action), float(decision.propensity)

    def seconds(select):
        began = time.perf_counter()
        for row in rows:
            select(row)
        return (time.perf_counter() - began) / len(rows)

    ours, theirs = np.min([[seconds(policy.select), seconds(own)] for _ in range(10)], axis=0)
    return f"`Policy.select` takes {1e6 * ours:.0f} µs, which is {ours / theirs:.2f} times its agent's `select`."


def main():
    parts, flags = (
        {part.__name__: part for part in (agreement, reading, selecting, rounds, streaming, long_logs)},
        common.parser(__doc__),
    )
    flags.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    flags.add_argument("--rows", type=int, default=10_000_000, help="of the long log")
    flags.add_argument("--seed", type=int, default=5, help="of the tasks of long_logs")
    options = flags.parse_args()
    print(common.machine())
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            print(f"\n{parts[name](options, Path(scratch))}", flush=True)


if __name__ == "__main__":
    main()
