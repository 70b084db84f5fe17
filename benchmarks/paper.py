"""The experiments of Zhou, Li and Gu, at their horizons and network sizes. It goes on where it stopped."""

import jax

import neuralucb_jax as nj
from benchmarks import common
from benchmarks.baselines import GLMUCB
from neuralucb_jax.cli.catalog import task_for

FUNCTIONS, DATASETS = ["square", "quadratic", "cosine"], ["magic", "shuttle", "covertype", "mnist"]
GAMMAS, EPSILONS = {"exploration": [0.01, 0.1, 1.0, 10.0]}, {"rule.epsilon": [0.001, 0.01, 0.1, 0.2]}


def network_agent(task):
    """Returns the paper's network, Z and training for a task, with a constant γ."""
    shared = {"radius": None, "mean_loss": True, "regularization": 0.01, "exploration": 0.1, "learning_rate": 0.01}
    if task in FUNCTIONS:
        return nj.NeuralUCB.paper(20, 2, unit_norm=False, train_every=50, train_steps=None, batch_size=50, **shared)
    schedule = {"train_every": 100, "train_steps": 1000, "batch_size": 500, "buffer_size": 15_000}
    return nj.NeuralUCB.paper(100, 2, covariance="diagonal", **schedule, **shared)


def contenders(network, num_arms):
    """Returns each method with its grid. Those with `num_arms` play the same rounds with a shared context."""
    greedy = network.replace(covariance="last_layer", exploration=0, rule=nj.rules.EpsilonGreedy(0))  # Z goes unread
    width, unit_norm = network.network.width, network.network.unit_norm
    frozen = nj.NeuralUCB0(network=nj.networks.NTKMLP(width, unit_norm=unit_norm), covariance="full")
    ensemble = nj.Ensemble(num_arms, network=nj.networks.MLP((width,)), rule=nj.rules.Thompson())
    return {
        "NeuralUCB": (network, GAMMAS),
        "neural ε-greedy": (greedy, EPSILONS),
        "bootstrap": (ensemble, {"exploration": [0.1, 0.3, 1.0, 3.0]}),
        "NeuralUCB₀": (frozen, GAMMAS),
        "ε-greedy₀": (frozen.replace(rule=nj.rules.EpsilonGreedy()), EPSILONS),
        "KernelUCB": (nj.KernelUCB(num_arms), GAMMAS),
        "GLM-UCB": (GLMUCB(num_arms=num_arms), GAMMAS),
        "LinUCB": (nj.LinUCB(num_arms), GAMMAS),
        "our default": (nj.NeuralUCB(num_arms), {}),
    }


def tuned(agent, grid, env, num_rounds, folder):
    """Returns the agent at the best point of a grid, on one run under a seed that the reported runs do not use."""
    for name, values in grid.items():
        trace = nj.simulate(jax.random.key(1), agent, env, num_rounds, sweep={name: values}, checkpoint=folder)
        best = values[trace.regret.sum(axis=-1).argmin()]
        print(f"{type(agent).__name__}: {name} = {best}", flush=True)
        agent = (
            agent.replace(rule=agent.rule.replace(epsilon=best)) if "rule" in name else agent.replace(**{name: best})
        )
    return agent


def traces_of(task, options):
    """Returns each method's trace."""
    jax.clear_caches()  # or the programs of every task would stay in memory
    if task in FUNCTIONS:
        shared = per_arm = nj.envs.Synthetic(task)
        num_arms, num_rounds, rates = None, options.rounds or 10_000, [0.001, 0.01, 0.1]
    else:
        shared = task_for(nj.LinUCB(), common.dataset(task, options.data_dir))
        per_arm, num_arms = shared.replace(per_arm=True), shared.num_arms
        num_rounds, rates = options.rounds or 15_000, [0.005, 0.02, 0.05, 0.2]
    folder, players = options.out / "paper", {}
    network = tuned(network_agent(task), {"learning_rate": rates}, per_arm, num_rounds // 2, folder)
    for name, (agent, grid) in contenders(network, num_arms).items():
        if name in options.methods:
            env = shared if agent.num_arms else per_arm
            pair = tuned(agent, grid, env, num_rounds // 2, folder), env
            players[name] = lambda _, pair=pair: pair
    found = nj.compare(jax.random.key(0), players, {task: shared}, num_rounds, options.seeds, checkpoint=folder)
    print(found, end="\n\n", flush=True)
    return found.traces[task]


def main(arguments=None):
    names, flags = list(contenders(network_agent("square"), None)), common.parser(__doc__)
    flags.add_argument("--tasks", nargs="+", choices=FUNCTIONS + DATASETS, default=FUNCTIONS)
    flags.add_argument("--methods", nargs="+", choices=names, default=names)
    flags.add_argument("--rounds", type=int, help="by default 10,000 on the functions, and 15,000 on the data sets")
    flags.add_argument("--seeds", type=int, default=5)
    options = flags.parse_args(arguments)
    found = nj.Comparison({task: traces_of(task, options) for task in options.tasks})
    print(f"{common.machine()}\n\n{found.table('markdown', wide=True)}")
    found.plot(options.out / "paper.png")


if __name__ == "__main__":
    main()
