"""A router of language models under a budget: on prompts that it has not seen, and live after a price has doubled.

It needs llm_routing.jsonl.gz in --data-dir. Each line has a "prompt", its "source", and under "arms" each model's
"reward" and "cost".
"""

import gzip
import json
import warnings

import numpy as np
from scipy.optimize import linprog

import neuralucb_jax as nj
from benchmarks import common
from neuralucb_jax._core.text import table

EPSILON, UNSEEN = 0.05, 1 / 3


def read(folder):
    """Returns the records, the models' names, and the rewards and the costs: [prompts, models]."""
    with gzip.open(folder / "llm_routing.jsonl.gz") as file:
        lines = list(map(json.loads, file))
    names = sorted(lines[0]["arms"])
    outcomes = (
        np.array([[line["arms"][name][kind] for name in names] for line in lines]) for kind in ("reward", "cost")
    )
    return [{"prompt": line["prompt"], "source": line["source"]} for line in lines], names, *outcomes


def fitted(seed, records, names, rewards, costs):
    """Returns a policy from a uniform log of some prompts, and the others' indices."""
    rng = np.random.default_rng(seed)
    unseen, logged = np.split(rng.permutation(len(records)), [int(UNSEEN * len(records))])
    log = [
        records[row]
        | {"action": names[arm], "reward": rewards[row, arm], "usd": costs[row, arm], "propensity": 1 / len(names)}
        for row, arm in zip(logged, rng.integers(len(names), size=len(logged)), strict=True)
    ]
    return nj.Policy.from_logs(log, cost="usd", seed=seed), unseen


def best_mix(rewards, costs, spent):
    """Returns the reward of the best random mix of models that costs no more, and explores as much."""
    count = len(rewards)
    return -linprog(-rewards, [costs], [spent], [np.ones(count)], [1], (EPSILON / count, 1)).fun


def unseen_prompts(options, records, names, rewards, costs):
    found = {budget: [] for budget in options.budgets}
    for seed in range(options.seeds):
        policy, rows = fitted(seed, records, names, rewards, costs)
        for policy.budget, results in found.items():
            chances = np.array([[arm["probability"] for arm in policy.explain(records[row]).values()] for row in rows])
            earned, spent = (np.mean(np.sum(chances * x[rows], axis=1)) for x in (rewards, costs))
            results.append(
                [spent / policy.budget, earned, earned - best_mix(rewards[rows].mean(0), costs[rows].mean(0), spent)]
            )
    lines = [
        [
            f"{budget:g}",
            f"{ratio.mean():.2f}",
            f"{ratio.max():.2f}",
            f"{earned.mean():.3f}",
            f"{gain.mean():+.3f}",
            f"{gain.min():+.3f}",
        ]
        for budget, (ratio, earned, gain) in zip(found, np.transpose(list(found.values()), (0, 2, 1)), strict=True)
    ]
    return table(["budget", "cost over it", "at most", "reward", "beyond the best mix", "at least"], lines)


def doubled_price(options, records, names, rewards, costs):
    lines = []
    for doubled, name in enumerate(names):
        policy, _ = fitted(doubled, records, names, rewards, costs)
        policy.budget, spent = options.budgets[1], []
        for row in np.random.default_rng(doubled).integers(len(records), size=4_000):
            arm = names.index((choice := policy.select(records[row])).arm)
            spent.append(costs[row, arm] * (1 + (arm == doubled)))
            policy.update(choice, rewards[row, arm], spent[-1])
        lines.append([name, *(f"{share:.2f}" for share in np.reshape(spent, (4, -1)).mean(axis=1) / policy.budget)])
    return table(["doubled price", "cost over the budget, in the first 1,000", "second", "third", "fourth"], lines)


def main(arguments=None):
    flags = common.parser(__doc__)
    flags.add_argument("--seeds", type=int, default=10)
    flags.add_argument("--budgets", type=float, nargs="+", default=[0.0005, 0.002, 0.008])
    options = flags.parse_args(arguments)
    with warnings.catch_warnings(action="ignore"):
        for part in (unseen_prompts, doubled_price):
            print(f"{part(options, *read(options.data_dir))}\n", flush=True)


if __name__ == "__main__":
    main()
