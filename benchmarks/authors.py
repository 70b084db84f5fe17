"""The mistakes of `NeuralUCB.authors` on Shuttle, beside those of a NumPy transcription on the same rows."""

import functools

import jax
import numpy as np

import neuralucb_jax as nj
from benchmarks import common, scripts
from neuralucb_jax._core.text import table

SETTINGS = (1e-5, 1e-5), (1e-3, 1.0)  # λ and ν


def ours(seed, features, labels, regularization, nu):
    right = np.eye(labels.max() + 1)[labels]
    agent = nj.NeuralUCB.authors(regularization, nu, num_arms=right.shape[1])
    env = nj.envs.Table(features, right, right, shuffle=False)
    return float(nj.rollout(jax.random.key(seed), agent, env, len(labels))[1].regret.sum())


def main(arguments=None):
    plays = {"ours": ours, "NumPy": scripts.mistakes}
    flags = common.parser(__doc__)
    flags.add_argument("--seeds", type=int, default=16)
    flags.add_argument("--rounds", type=int, default=2_000)
    flags.add_argument("--columns", nargs="+", choices=list(plays), default=list(plays))
    options = flags.parse_args(arguments)
    env, results = common.dataset("shuttle", options.data_dir), common.Results(options.out / "authors.json")
    features, labels = np.asarray(env.features, float), np.asarray(env.labels)

    def mistakes(column, setting, seed):
        rows = np.random.default_rng(seed).permutation(len(labels))[: options.rounds]
        play = functools.partial(plays[column], seed, features[rows], labels[rows], *setting)
        return results.get(f"{column}, {setting}, {options.rounds} rounds, seed {seed}", play)

    def median(column, setting):
        return f"{np.median([mistakes(column, setting, seed) for seed in range(options.seeds)]):g}"

    rows = [[*map(str, setting), *(median(column, setting) for column in options.columns)] for setting in SETTINGS]
    print(common.machine(), table(["λ", "ν", *options.columns], rows, labels=2), sep="\n\n")


if __name__ == "__main__":
    main()
