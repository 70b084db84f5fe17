"""Checks Z against float64 and measures rounds a second, on whatever device JAX finds and on this machine's CPU.

It also counts the steps that run in turn. It needs no data, ends within its time limit, and writes one JSON file.
"""

import json
import subprocess
import sys
import time

import flax.linen as nn
import jax
import numpy as np

import neuralucb_jax as nj
from benchmarks import common, contest, steps
from benchmarks.speed import start
from neuralucb_jax._core.text import table

KEY = jax.random.key(0)
SEEDS = (1, 16, 256, 4096)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, image):
        for channels in (8, 16):
            image = nn.relu(nn.Conv(channels, (3, 3), strides=2)(image))
        return nn.Dense(7)(nn.relu(nn.Dense(32)(image.reshape(-1))))


def task(*shape):
    """Seven classes, which a random linear map decides."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2000, *shape)).astype(np.float32)
    return nj.envs.Classification(
        features, (features.reshape(2000, -1) @ rng.normal(size=(features[0].size, 7))).argmax(1)
    )


def z_error():
    """Returns the largest relative error of LinUCB's widths after 20,000 rows of correlated features."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(20_000, 1, 50)) @ rng.normal(size=(50, 50))).astype(np.float32)
    agent = nj.LinUCB()
    state = agent.update_batch(agent.init(KEY, x[0]), x, np.zeros(len(x), int), np.zeros(len(x)))
    rows = np.float64(x[:, 0])
    exact = np.sqrt(np.sum(rows[:100] * np.linalg.solve(np.eye(50) + rows.T @ rows, rows[:100].T).T, axis=1))
    return {"error of Z": float(np.abs(agent.uncertainty(state, x[:100, 0]) / exact - 1).max())}


def rate(agent, env, num_rounds, num_seeds):
    """Returns the rounds a second over all seeds, and the seconds of a first call that plays one round."""
    times = []
    for rounds in (1, num_rounds):  # one program plays any number of rounds
        began = time.perf_counter()
        regret = float(nj.simulate(KEY, agent, env, rounds, num_seeds).regret.mean())
        times.append(time.perf_counter() - began)
    return {"rounds a second": num_rounds * num_seeds / times[1], "compile, s": times[0], "regret a round": regret}


def batch_rate(agent, env, size, count=8):
    """Returns the same for the README's loop over many environments."""
    rows, times = (env.features, np.eye(env.num_arms, dtype=np.float32)[env.labels]), []
    for _ in range(2):
        began = time.perf_counter()
        regret = float(contest.in_batches(agent, *rows, size, count)) / (size * count)
        times.append(time.perf_counter() - began)
    return {"rounds a second": size * count / times[1], "compile, s": times[0] - times[1], "regret a round": regret}


def measure():
    """Prints a line of JSON for each measurement, the most important first, so that a time limit loses the least."""
    plain, small = task(10), {"buffer_size": 1000}
    is_cpu = jax.default_backend() == "cpu"

    def seeds(count):
        rounds = 100 if is_cpu and count >= 256 else 1000  # an accelerator takes as long for fewer
        return f"NeuralUCB, seeds: {count}", lambda: rate(nj.NeuralUCB(7, **small), plain, rounds, count)

    works = [
        ("device", lambda: {"name": jax.devices()[0].device_kind}),
        ("exactness", z_error),
        *map(seeds, SEEDS[:2]),
        ("Auto, 4,096 rows", lambda: batch_rate(nj.Auto(7), plain, 4096)),
        ("full Z", lambda: rate(nj.NeuralUCB(7, covariance="full", **small), plain, 500, 1)),
        ("dual Z", lambda: rate(nj.NeuralUCB(7, covariance="dual", **small), plain, 1000, 1)),
        ("CNN", lambda: rate(nj.NeuralUCB(7, network=CNN(), **small), task(16, 16, 1), 500, 1)),
        *map(seeds, SEEDS[2:]),
    ]
    for name, work in works:
        print(json.dumps({name: work()}), flush=True)


def measured(seconds, **environment):
    """Measures in a process of its own, and returns what that finished in time."""
    process = start(sys.executable, "-c", "import benchmarks.accelerator as a; a.measure()", **environment)
    try:
        lines = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        lines = process.communicate()[0] + json.dumps({"unfinished": {"after, s": seconds}})
    else:
        if process.returncode:
            lines += json.dumps({"failed": {"status": process.returncode}})
    return {name: figures for line in lines.splitlines() for name, figures in json.loads(line).items()}


def main():
    flags = common.parser(__doc__)
    flags.add_argument("--seconds", type=int, default=440, help="the time limit, which the devices share")
    options, began = flags.parse_args(), time.monotonic()
    # A process that has looked at a GPU holds on to its memory, so another one does the looking.
    platform = start(sys.executable, "-c", "import jax; print(jax.default_backend())").communicate()[0].strip()
    results = {platform: measured(options.seconds // (1 if platform == "cpu" else 2))}
    if platform != "cpu":
        results["cpu"] = measured(int(options.seconds - (time.monotonic() - began)), JAX_PLATFORMS="cpu")
    results["any"] = dict(steps.measure(task(10)))
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "accelerator.json").write_text(json.dumps({"jax": jax.__version__, **results}, indent=2) + "\n")
    rows = [
        [
            device,
            name,
            ", ".join(f"{what} {x:,.5g}" if isinstance(x, float) else f"{what} {x}" for what, x in found.items()),
        ]
        for device, works in results.items()
        for name, found in works.items()
    ]
    print(table(["device", "work", "figures"], rows, labels=3))


if __name__ == "__main__":
    main()
