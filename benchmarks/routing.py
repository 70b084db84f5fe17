"""A router of language models under a budget: on prompts that it has not seen, and after a price has doubled.

It needs llm_routing.jsonl.gz in --data-dir. Each line has a "prompt", its "source", and under "arms" each model's
"reward" and "cost".
"""

import gzip
import itertools
import json
import warnings

import numpy as np
from scipy.optimize import linprog

import neuralucb_jax as nj
from benchmarks import common
from neuralucb_jax._core.text import table
from neuralucb_jax.policy.batches import batches_in
from neuralucb_jax.policy.scoring import scores_of

UNSEEN = 1 / 3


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


def chances_of(policy, records):
    """Returns the probabilities that `explain` gives, for all the records at once."""
    with batches_in(records, snapshot := policy._snapshot) as (_, batches):  # noqa: SLF001
        return np.concatenate([scores_of(snapshot, batch.requests).probability for batch in batches])


def rivals(rewards, costs, budget):
    """Returns the rewards of the best single model and the best fixed mix within the budget. Neither ever explores."""
    return rewards[costs <= budget].max(), -linprog(-rewards, [costs], [budget], [np.ones(len(costs))], [1]).fun


def unseen_prompts(options, records, names, rewards, costs):
    found = {budget: [] for budget in options.budgets}
    for seed in range(options.seeds):
        policy, rows = fitted(seed, records, names, rewards, costs)
        for policy.budget, results in found.items():
            chances = chances_of(policy, [records[row] for row in rows])
            earned, spent = (np.mean(np.sum(chances * x[rows], axis=1)) for x in (rewards, costs))
            results.append(
                [spent / policy.budget, earned, *rivals(rewards[rows].mean(0), costs[rows].mean(0), policy.budget)]
            )
    lines = [
        [f"{budget:g}", f"{ratio.mean():.2f}", f"{ratio.max():.2f}", *(f"{x.mean():.3f}" for x in earned)]
        for budget, (ratio, *earned) in zip(found, np.transpose(list(found.values()), (0, 2, 1)), strict=True)
    ]
    return table(["budget", "cost over it", "at most", "reward", "best single model", "best fixed mix"], lines)


def daily(options, records, names, rewards, costs):
    """The policy learns once a day, and a price has doubled on the first. A cell is the most of any seed and budget."""
    lines = []
    for doubled, name in enumerate(names):
        prices, spent = costs * (1 + (np.arange(len(names)) == doubled)), []
        for seed, budget in itertools.product(range(options.seeds // 3), options.budgets[1:]):
            (policy, _), rng = fitted(seed, records, names, rewards, costs), np.random.default_rng(seed)
            policy.budget = budget
            for day in range(4):
                spent.append(np.mean(np.sum(chances_of(policy, records) * prices, axis=1)) / budget)
                rows = rng.integers(len(records), size=options.requests)
                choices = policy.select_batch([records[row] for row in rows])
                played = rows, [names.index(choice.arm) for choice in choices]
                columns = {"action": [x.arm for x in choices], "propensity": [x.propensity for x in choices]}
                columns |= {name: [x.record[name] for x in choices] for name in choices[0].record}
                columns |= {"reward": rewards[played], "usd": prices[played]}
                policy.learn(columns | {"date": [f"2026-03-0{day + 1}"] * len(rows)})
        lines.append([name, *(f"{share:.2f}" for share in np.reshape(spent, (-1, 4)).max(axis=0))])
    return table(["doubled price", "cost over the budget, on that day", "the next", "third", "fourth"], lines)


def doubled_price(options, records, names, rewards, costs):
    lines = []
    for doubled, name in enumerate(names):
        policy, _ = fitted(doubled, records, names, rewards, costs)
        policy.budget, spent = options.budgets[-2], []
        for row in np.random.default_rng(doubled).integers(len(records), size=4_000):
            arm = names.index((choice := policy.select(records[row])).arm)
            spent.append(costs[row, arm] * (1 + (arm == doubled)))
            policy.update(choice, rewards[row, arm], spent[-1])
        lines.append([name, *(f"{share:.2f}" for share in np.reshape(spent, (4, -1)).mean(axis=1) / policy.budget)])
    return table(["doubled price", "cost over the budget, in the first 1,000", "second", "third", "fourth"], lines)


def main(arguments=None):
    flags = common.parser(__doc__)
    flags.add_argument("--seeds", type=int, default=10)
    flags.add_argument("--budgets", type=float, nargs="+", default=[0.0005, 0.0006, 0.002, 0.008])
    flags.add_argument("--requests", type=int, default=500, help="in a day")
    options = flags.parse_args(arguments)
    with warnings.catch_warnings(action="ignore"):
        for part in (unseen_prompts, daily, doubled_price):
            print(f"{part(options, *read(options.data_dir))}\n", flush=True)


if __name__ == "__main__":
    main()
