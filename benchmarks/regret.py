"""The untuned agents' regret, beside tuned simple ones and Vowpal Wabbit, on the same rounds."""

import functools
from pathlib import Path

import jax
import numpy as np

import neuralucb_jax as nj
from benchmarks import coat, common, noisy, suite
from neuralucb_jax._core.machine import require
from neuralucb_jax._core.text import table, with_error
from neuralucb_jax.cli.catalog import features_for, task_for

DATASETS = [*common.OPENML, "digits"]
SYNTHETIC = {
    **{name: functools.partial(nj.envs.Synthetic, name) for name in ("square", "quadratic", "cosine")},
    "wheel": nj.envs.Wheel,
    "wheel, per arm": functools.partial(nj.envs.Wheel, per_arm=True),
}
NEURAL = {
    "default": nj.NeuralUCB,
    "Auto": nj.Auto,
    "logistic": functools.partial(nj.NeuralUCB, loss="logistic"),
    "diagonal": functools.partial(nj.NeuralUCB, covariance="diagonal"),
    "exact": functools.partial(nj.NeuralUCB, covariance="dual"),
    "greedy": functools.partial(nj.NeuralUCB, exploration=0),
    "NeuralTS": nj.NeuralTS,
    "Ensemble": nj.Ensemble,
    "neural SquareCB": functools.partial(nj.NeuralUCB, rule=nj.rules.SquareCB()),
    "neural Softmax": functools.partial(nj.NeuralUCB, rule=nj.rules.Softmax()),
}
LINUCB_GRID = {"exploration": [0.1, 0.3, 1, 3], "regularization": [1, 30]}
WIDE_GRID = {"exploration": [0.03, 0.1, 0.3, 1, 3, 10, 30], "regularization": [1, 30]}  # for rewards in any units
OTHER_WAYS = ["Ensemble", "neural SquareCB", "neural Softmax"]
NOISY_COLUMNS = ["default", "Auto", "squared", *OTHER_WAYS, "no context", "LinUCB", "SquareCB"]


def as_text(context):
    """Writes the features of a user or an arm as Vowpal Wabbit reads them."""
    if isinstance(context, dict):
        return " ".join(map(as_text, context.values()))
    if isinstance(context, nj.Category):
        return f"id{context.index}"
    return " ".join(f"{i}:{context[i]:.5g}" for i in np.flatnonzero(context))


def square_cb(key, env, shared, num_rounds):
    """Plays Vowpal Wabbit's SquareCB on the rounds that `rollout` draws under `key`.

    It has its default settings, and crosses any shared features with the arms'.
    """

    def entry(tree, index):
        return jax.tree.map(lambda x: x[index], tree)

    _, instance_key, draws, _ = jax.random.split(key, 4)
    instance = env.init(instance_key)
    rounds = jax.device_get(
        jax.vmap(lambda t: env.draw(jax.random.fold_in(draws, t), instance, t))(np.arange(num_rounds))
    )
    has_candidates = isinstance(rounds.context, nj.Candidates)
    options = "--cb_explore_adf --squarecb --quiet" + " -q sa" * (shared or has_candidates)
    learner, rng, regret = require("vowpalwabbit", "benchmarks").Workspace(options), np.random.default_rng(0), 0.0
    for t in range(num_rounds):
        context, expected, rewards, _ = entry(rounds, t)
        user, items = (context.shared, context.arms) if has_candidates else (context, context)
        head = [f"shared |s {as_text(user)}"] if shared or has_candidates else []
        arms = [f"|a arm{arm}" if shared else f"|a {as_text(entry(items, arm))}" for arm in range(len(rewards))]
        policy = np.maximum(learner.predict(head + arms), 0)
        arm = rng.choice(len(arms), p=policy / policy.sum())
        arms[arm] = f"0:{-rewards[arm]}:{policy[arm]} {arms[arm]}"
        learner.learn(head + arms)
        regret += expected.max() - expected[arm]
    learner.finish()
    return regret


def final_regrets(task, column, key, num_seeds, grid):
    """Returns each seed's regret. The linear learners get standardised features, and LinUCB its best grid point."""
    env, num_rounds, loss = task
    context = env.draw(key, env.init(key), 0).context
    has_candidates = isinstance(context, nj.Candidates)
    shared = not has_candidates and context.ndim == 1
    num_arms = env.num_arms if shared else None

    def play(agent, env):
        return nj.compare(key, {column: agent}, {"": env}, num_rounds, num_seeds).traces[""][column].regret.sum(axis=-1)

    if column in ("default", "Auto", *OTHER_WAYS):
        return play(NEURAL[column](num_arms, loss=loss), env)
    if column in (*NEURAL, "squared"):
        return play(NEURAL.get(column, nj.NeuralUCB)(num_arms), env)
    if column == "uniform":
        return play(nj.LinUCB(num_arms, rule=nj.rules.UCB(epsilon=1)), env)
    if column == "no context":
        env = noisy.WithoutContext(env)
    elif has_candidates:
        pass  # Coat's features are 0 or 1, and each group of them adds up to an intercept
    elif isinstance(env, nj.envs.Table):
        env = env.replace(contexts=features_for(nj.LinUCB(), np.asarray(env.contexts)))
    elif column == "LinUCB" or isinstance(env, nj.envs.Classification):  # Vowpal Wabbit has an intercept of its own
        env = task_for(nj.LinUCB(), env)
    if column == "SquareCB":
        return [square_cb(seed, env, shared, num_rounds) for seed in jax.random.split(key, num_seeds)]
    swept = nj.simulate(key, nj.LinUCB(num_arms), env, num_rounds, num_seeds, sweep=grid)
    return min(swept.regret.sum(axis=-1).reshape(-1, num_seeds), key=np.mean)


def seeds_for(task, column, asked):
    """The wheel's rare failures need many seeds. The slowest cells get a quarter of them."""
    if column in ("exact", "Ensemble") or (task == "mnist" and column in ("Auto", "LinUCB", "SquareCB")):
        return max(asked // 4, 2)
    return 4 * asked if task.startswith("wheel") and column != "SquareCB" else asked


def build(name, options):
    """Returns the task of this name."""
    if name in noisy.TASKS:
        return noisy.TASKS[name](options.data_dir)
    if name in coat.TASKS:
        return coat.build(options.data_dir, coat.TASKS[name])
    if name in SYNTHETIC:
        return noisy.Task(SYNTHETIC[name](), options.rounds)
    env = common.dataset(name, options.data_dir)
    return noisy.Task(env, min(options.rounds, len(env.labels)))


def main(arguments=None):
    plain = [*NEURAL, "LinUCB", "SquareCB"]
    tables = (
        ("Percent of uniform play's regret, on noisy rewards", noisy.TASKS, NOISY_COLUMNS),
        ("Percent of uniform play's regret, with candidates", coat.TASKS, ["default", "Auto", "LinUCB", "SquareCB"]),
        ("Regret", DATASETS, plain),
        ("Percent of uniform play's regret (wheel: median / worst)", SYNTHETIC, [c for c in plain if c != "logistic"]),
    )
    tasks, columns = [*noisy.TASKS, *coat.TASKS, *DATASETS, *SYNTHETIC], list(dict.fromkeys(NOISY_COLUMNS + plain))
    flags = common.parser(__doc__)
    flags.add_argument("--tasks", nargs="+", help="by default, all whose data can be had")
    flags.add_argument("--columns", nargs="+", choices=columns, default=columns)
    flags.add_argument("--rounds", type=int, default=10_000, help="or one pass. Each noisy task has its own length")
    flags.add_argument("--seeds", type=int, default=8)
    flags.add_argument("--seed", type=int, default=2026)
    own = Path(__file__).with_name("tasks.py")
    flags.add_argument("--suite", type=Path, nargs="?", const=own, help="scores benchmarks/tasks.py, or a file like it")
    flags.add_argument("--against", default=common.RELEASE, help="the commit whose regret on the suite counts as 1")
    flags.add_argument("--times", type=int, default=4, help="multiplies the seeds that the suite lists")
    flags.add_argument("--batch", type=int, default=1, help="plays the suite in batches of this size")
    flags.add_argument("--ablate", action="store_true", help="scores the suite without each mechanism in turn")
    options = flags.parse_args(arguments)
    options.suite = options.suite or (own if options.ablate else None)
    if options.suite:
        return suite.main(options)
    if unknown := set(options.tasks or ()).difference(tasks):
        flags.error(f"There is no task {min(unknown)!r}. The tasks are {', '.join(tasks)}.")
    files = {task: task for task in noisy.FROM_FILES_ONLY} | dict.fromkeys(coat.TASKS, "coat")
    at_hand = [task for task in tasks if task not in files or common.has_file(files[task], options.data_dir)]
    if missing := set(options.tasks or ()).difference(at_hand):
        flags.error(f"Pass a --data-dir that holds {files[min(missing)]}.npz.")
    results, key = common.Results(options.out / "regret.json"), jax.random.key(options.seed)

    def regrets(task, column):
        if task in coat.TASKS and column in ("LinUCB", "uniform"):
            task = "coat"  # crossed with each other, the ids would give LinUCB 100,000 columns
        num_seeds = seeds_for(task, column, options.seeds)

        def compute():
            jax.clear_caches()  # or a hundred programs would stay in memory
            grid = WIDE_GRID if task in (*noisy.TASKS, *coat.TASKS) else LINUCB_GRID
            return final_regrets(build(task, options), column, key, num_seeds, grid)

        return results.get(f"{task}, {column}, {options.rounds} rounds, {num_seeds} seeds from {options.seed}", compute)

    def cell(task, column):
        if column == "squared" and build(task, options).loss == "squared":
            return "-"
        own = regrets(task, column)
        if task in DATASETS:
            return with_error(own, ",.0f")
        shares = 100 * own / regrets(task, "uniform")[: len(own)]  # a seed keeps its place
        if task.startswith("wheel"):
            return f"{np.median(shares):.1f} / {shares.max():.1f}"
        return with_error(shares, ".1f")

    print(common.machine())
    for title, group, its_columns in tables:
        shown = [column for column in its_columns if column in options.columns]
        rows = [[task, *(cell(task, column) for column in shown)] for task in options.tasks or at_hand if task in group]
        if rows and shown:
            print(f"\n{title}\n\n{table(['task', *shown], rows)}")


if __name__ == "__main__":
    main()
