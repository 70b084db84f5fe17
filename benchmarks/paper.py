"""The experiments of Zhou, Li and Gu, shrunk to a small machine. It goes on where it stopped."""

import jax
import numpy as np
from matplotlib.figure import Figure

import neuralucb_jax as nj
from benchmarks import common
from benchmarks.baselines import GLMUCB, Bootstrap
from neuralucb_jax.cli.catalog import task_for
from neuralucb_jax.cli.report import Curve, draw_curves, table

FUNCTIONS, DATASETS = ["square", "quadratic", "cosine"], ["covertype", "magic", "shuttle", "mnist"]
GAMMAS, EPSILONS = {"exploration": [0.01, 0.1, 1.0, 10.0]}, {"rule.epsilon": [0.001, 0.01, 0.1, 0.2]}
POINTS = 100  # kept of each curve


def network_agent(task, num_arms):
    """Returns the paper's network, Z and training for a task, with a constant γ."""
    shared = {"radius": None, "mean_loss": True, "regularization": 0.01, "num_arms": num_arms, "exploration": 0.1}
    if task in FUNCTIONS:
        return nj.NeuralUCB.paper(20, 2, unit_norm=False, train_every=50, train_steps=1000, batch_size=50, **shared)
    return nj.NeuralUCB.paper(100, 2, covariance="diagonal", train_every=100, train_steps=300, batch_size=50, **shared)


def contenders(network, num_arms, num_rounds):
    """Returns each method with its grid."""
    greedy = network.replace(covariance="last_layer", exploration=0, rule=nj.rules.EpsilonGreedy(0))  # Z goes unread
    plain = nj.networks.NTKMLP(network.network.width, unit_norm=network.network.unit_norm)
    frozen = nj.NeuralUCB0(num_arms, network=plain, covariance="dual" if num_arms else "full", buffer_size=num_rounds)
    return {
        "NeuralUCB": (network, GAMMAS),
        "neural ε-greedy": (greedy, EPSILONS),
        "neural greedy": (greedy, {}),
        "bootstrap": (Bootstrap(greedy.replace(covariance="diagonal"), train_every=network.train_every), {}),
        "NeuralUCB₀": (frozen, GAMMAS),
        "ε-greedy₀": (frozen.replace(rule=nj.rules.EpsilonGreedy()), EPSILONS),
        "KernelUCB": (nj.KernelUCB(num_arms, buffer_size=num_rounds), GAMMAS),
        "GLM-UCB": (GLMUCB(num_arms=num_arms), GAMMAS),
        "LinUCB": (nj.LinUCB(num_arms), GAMMAS),
        "our default": (nj.NeuralUCB(num_arms), {}),
    }


def at_best_point(agent, grid, env, num_rounds):
    """Tunes on one short run, under a seed that the reported runs do not use."""
    if not grid:
        return {}
    ((name, values),) = grid.items()
    return {
        name: values[nj.simulate(jax.random.key(1), agent, env, num_rounds, sweep=grid).regret.sum(axis=-1).argmin()]
    }


def curves_of(task, options, results):
    """Returns each method's cumulative regret: [seeds, POINTS]."""
    jax.clear_caches()  # or the programs of every task would stay in memory
    if task in FUNCTIONS:
        env, num_arms = nj.envs.Synthetic(task), None
    else:
        env = common.dataset(task, options.data_dir)
        env, num_arms = task_for(nj.LinUCB(), env), env.num_arms
    num_rounds, num_seeds = options.rounds // (2 if task == "mnist" else 1), options.seeds
    label, network = f"{task}, {num_rounds} rounds", network_agent(task, num_arms)

    def best_rate():
        rates = {"learning_rate": [0.001, 0.01, 0.03, 0.1] if task in FUNCTIONS else [0.002, 0.005, 0.02, 0.05]}
        return at_best_point(network.replace(learning_rate=0.01), rates, env, num_rounds // 2)["learning_rate"]

    def curves(agent, grid):
        best = {name: [value] for name, value in at_best_point(agent, grid, env, num_rounds // 2).items()}
        trace = nj.simulate(jax.random.key(0), agent, env, num_rounds, num_seeds, sweep=best)
        return trace.cumulative_regret.reshape(num_seeds, -1)[:, np.linspace(0, num_rounds - 1, POINTS).astype(int)]

    network = network.replace(learning_rate=results.get(f"{label}, learning rate", best_rate))
    methods = {
        name: method for name, method in contenders(network, num_arms, num_rounds).items() if name in options.methods
    }
    return num_rounds, {
        name: results.get(f"{label}, {name}, {num_seeds} seeds", lambda m=method: curves(*m))
        for name, method in methods.items()
    }


def main(arguments=None):
    names, flags = list(contenders(network_agent("square", None), None, 1)), common.parser(__doc__)
    flags.add_argument("--tasks", nargs="+", choices=FUNCTIONS + DATASETS, default=FUNCTIONS + DATASETS)
    flags.add_argument("--methods", nargs="+", choices=names, default=names)
    flags.add_argument("--rounds", type=int, default=4000, help="half as many on mnist")
    flags.add_argument("--seeds", type=int, default=4)
    options = flags.parse_args(arguments)
    common.use_every_core()
    results = common.Results(options.out / "paper.json")
    runs = {task: curves_of(task, options, results) for task in options.tasks}

    rows = [
        [name, *(common.with_error(curves[name][:, -1]) for _, curves in runs.values())] for name in options.methods
    ]
    print(f"{common.machine()}\n\n{table(['method', *runs], rows)}")
    figure = Figure(figsize=(15, 7), layout="constrained")
    panels = figure.subplots(2, 4).ravel()
    for axes, (task, (num_rounds, curves)) in zip(panels, runs.items(), strict=False):
        draw_curves(axes, task, {name: Curve.of(curve) for name, curve in curves.items()}, num_rounds)
    for axes in panels[len(runs) :]:
        axes.axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False, fontsize=12)
    figure.savefig(options.out / "paper.png", dpi=90)


if __name__ == "__main__":
    main()
