"""The untuned default's regret, beside its variants, a tuned LinUCB and Vowpal Wabbit, on the same rounds."""

import functools

import jax
import numpy as np

import neuralucb_jax as nj
from benchmarks import common
from neuralucb_jax._core.machine import require
from neuralucb_jax.cli.catalog import task_for
from neuralucb_jax.cli.report import table

DATASETS = [*common.OPENML, "digits"]
SYNTHETIC = {
    **{name: functools.partial(nj.envs.Synthetic, name) for name in ("square", "quadratic", "cosine")},
    "wheel": nj.envs.Wheel,
    "wheel, per arm": functools.partial(nj.envs.Wheel, per_arm=True),
}
NEURAL = {
    "default": nj.NeuralUCB,
    "logistic": functools.partial(nj.NeuralUCB, loss="logistic"),
    "diagonal": functools.partial(nj.NeuralUCB, covariance="diagonal"),
    "exact": functools.partial(nj.NeuralUCB, covariance="dual"),
    "greedy": functools.partial(nj.NeuralUCB, exploration=0),
    "NeuralTS": nj.NeuralTS,
}
LINUCB_GRID = {"exploration": [0.1, 0.3, 1, 3], "regularization": [1, 30]}


def square_cb(key, env, shared, num_rounds):
    """Plays Vowpal Wabbit's SquareCB, at its defaults, on the rounds that `rollout` draws under `key`."""
    _, instance_key, draws, _ = jax.random.split(key, 4)
    instance = env.init(instance_key)
    rounds = jax.device_get(
        jax.vmap(lambda t: env.draw(jax.random.fold_in(draws, t), instance, t))(np.arange(num_rounds))
    )
    options = "--cb_explore_adf --squarecb --quiet" + " -q sa" * shared
    learner, rng, regret = require("vowpalwabbit", "benchmarks").Workspace(options), np.random.default_rng(0), 0.0

    def text(x):
        return " ".join(f"{i}:{x[i]:.5g}" for i in np.flatnonzero(x))

    for context, expected, rewards, _ in zip(*rounds, strict=True):
        head = [f"shared |s {text(context)}"] if shared else []
        arms = [f"|a arm{arm}" if shared else f"|a {text(context[arm])}" for arm in range(len(rewards))]
        policy = np.maximum(learner.predict(head + arms), 0)
        arm = rng.choice(len(arms), p=policy / policy.sum())
        arms[arm] = f"0:{-rewards[arm]}:{policy[arm]} {arms[arm]}"
        learner.learn(head + arms)
        regret += expected.max() - expected[arm]
    learner.finish()
    return regret


def final_regrets(task, column, env, key, num_rounds, num_seeds):
    """Returns each seed's regret. The linear learners get standardised features, and LinUCB its best grid point."""
    shared = env.draw(key, env.init(key), 0).context.ndim == 1
    num_arms = env.num_arms if shared else None
    if column in NEURAL:
        return nj.simulate(key, NEURAL[column](num_arms), env, num_rounds, num_seeds).regret.sum(axis=-1)
    if column == "uniform":
        uniform = nj.LinUCB(num_arms, rule=nj.rules.UCB(epsilon=1))
        return nj.simulate(key, uniform, env, num_rounds, num_seeds).regret.sum(axis=-1)
    if column == "LinUCB" or isinstance(env, nj.envs.Classification):  # Vowpal Wabbit has an intercept of its own
        env = task_for(nj.LinUCB(), env)
    if column == "SquareCB":
        return [square_cb(seed, env, shared, num_rounds) for seed in jax.random.split(key, num_seeds)]
    grid = nj.simulate(key, nj.LinUCB(num_arms), env, num_rounds, num_seeds, sweep=LINUCB_GRID).regret.sum(axis=-1)
    return min(grid.reshape(-1, num_seeds), key=np.mean)


def seeds_for(task, column, asked):
    """The wheel's rare failures need many seeds. The slowest cells get a quarter of them."""
    if column == "exact" or (task == "mnist" and column in ("LinUCB", "SquareCB")):
        return max(asked // 4, 2)
    return 4 * asked if task.startswith("wheel") and column != "SquareCB" else asked


def main(arguments=None):
    tasks, columns = [*DATASETS, *SYNTHETIC], [*NEURAL, "LinUCB", "SquareCB"]
    flags = common.parser(__doc__)
    flags.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    flags.add_argument("--columns", nargs="+", choices=columns, default=columns)
    flags.add_argument("--rounds", type=int, default=10_000, help="or one pass, if a data set is shorter")
    flags.add_argument("--seeds", type=int, default=8)
    flags.add_argument("--seed", type=int, default=2026)
    options = flags.parse_args(arguments)
    common.use_every_core()
    results, key = common.Results(options.out / "regret.json"), jax.random.key(options.seed)

    def regrets(task, column, num_seeds):
        def compute():
            jax.clear_caches()  # or a hundred programs would stay in memory
            env = SYNTHETIC[task]() if task in SYNTHETIC else common.dataset(task, options.data_dir)
            num_rounds = options.rounds if task in SYNTHETIC else min(options.rounds, len(env.labels))
            return final_regrets(task, column, env, key, num_rounds, num_seeds)

        return results.get(f"{task}, {column}, {options.rounds} rounds, {num_seeds} seeds from {options.seed}", compute)

    def cell(task, column):
        if task in SYNTHETIC and column == "logistic":
            return "-"
        own = regrets(task, column, seeds_for(task, column, options.seeds))
        if task in DATASETS:
            return common.with_error(own)
        uniform = regrets(task, "uniform", seeds_for(task, "uniform", options.seeds))
        shares = 100 * own / uniform[: len(own)]  # a seed keeps its place
        if task.startswith("wheel"):
            return f"{np.median(shares):.1f} / {shares.max():.1f}"
        return common.with_error(shares, ".1f")

    print(common.machine())
    for title, group in (("Regret", DATASETS), ("Percent of uniform play's regret (wheel: median / worst)", SYNTHETIC)):
        if rows := [
            [task, *(cell(task, column) for column in options.columns)] for task in options.tasks if task in group
        ]:
            print(f"\n{title}\n\n{table(['task', *options.columns], rows)}")


if __name__ == "__main__":
    main()
