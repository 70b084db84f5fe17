"""Scores a suite of tasks as one number against another commit, and measures what each mechanism is worth."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks import common, draws
from neuralucb_jax import Tuning
from neuralucb_jax._core.text import table
from neuralucb_jax.simulation.sweep import replaced

# Each mechanism, with the agent on which it is removed and the settings that remove it.
ABLATIONS = {
    "the Kalman step": ("NeuralUCB", {"kalman": 0}),
    "the refit's Newton step": ("NeuralUCB", {"newton": 0}),
    "the pull toward the first weights": ("NeuralUCB", {"anchoring": 0}),
    "the Polyak average": ("NeuralUCB", {"averaged_share": 0}),
    "the penalty for noise": ("NeuralUCB", {"calibration.noise_penalty": 0}),
    "its adaptive factor": ("NeuralUCB", {"calibration.adaptation": 0}),
    "the narrower Z": ("NeuralUCB", {"calibration.narrowing": 1}),
    "more optimism for more arms": ("NeuralUCB", {"calibration.arm_power": 0}),
    "the search": ("NeuralUCB", {"calibration.search": 0}),
    "the allowance": ("NeuralUCB", {"calibration.allowance": 0}),
    "the sample of older rows": ("NeuralUCB", {"memory.kept": 0}),
    "the outliers' limit": ("NeuralUCB", {"scaling.gap": 1e12}),
    "the unit for flags": ("NeuralUCB", {"scaling.excursion": 0}),
    "shrinking wide contexts": ("NeuralUCB", {"scaling.wide": 1e12}),
    "the embeddings' steps": ("NeuralUCB", {"embedding.ridge": 1e12}),
    "the bonus of a new item": ("NeuralUCB", {"embedding.item_optimism": 0}),
    "a λ for each input": ("Auto", {"regression.pooling": 1e6}),
    "the counts of flags": ("NeuralUCB", {"flags": 0}),
}


def tuned(agent, changes):
    """Gives the agent its tuned numbers as leaves, so that all ablations share one compiled program."""
    tuning = functools.reduce(lambda node, pair: replaced(node, pair[0], float(pair[1])), changes.items(), Tuning())
    return agent.replace(tuning=tuning)


def ratios(ours, theirs):
    """Returns each task's ratio of the mean regrets, their geometric mean and its standard error, paired by seed."""
    each = {task: own.mean() / theirs[task].mean() for task, own in ours.items()}
    gaps = [own / own.mean() - theirs[task] / theirs[task].mean() for task, own in ours.items()]
    score = np.exp(np.mean(np.log(list(each.values()))))
    return each, score, score * np.sqrt(sum(gap.var(ddof=1) / len(gap) for gap in gaps)) / len(gaps)


def main(options):
    path, results = options.suite.resolve(), common.Results(options.out / f"{options.suite.stem}.json")
    tasks = {task: max(options.times * fewest, 2) for task, (*_, fewest) in draws.suite_in(path).items()}
    tasks = {task: range(count) for task, count in tasks.items() if task in (options.tasks or tasks)}
    release = functools.cache(lambda: common.installed(options.against, options.out))

    def theirs(task, kind):
        script = sys.executable, "-P", Path(draws.__file__), path, task, kind, *map(str, (options.batch, *tasks[task]))
        return common.result_of(subprocess.Popen(script, env=common.importing(release()), stdout=subprocess.PIPE))

    def ours(task, kind, changes=None):
        change = (lambda agent: agent) if changes is None else functools.partial(tuned, changes=changes)
        return draws.regrets(path, task, kind, options.batch, tasks[task], change)

    plans = {("ours", kind): functools.partial(ours, kind=kind) for kind in ("Auto", "NeuralUCB")}
    if options.ablate:
        plans = {("whole", kind): functools.partial(ours, kind=kind, changes={}) for _, kind in plans}
        plans |= {(name, kind): functools.partial(ours, kind=kind, changes=x) for name, (kind, x) in ABLATIONS.items()}
    else:
        plans |= {(options.against, kind): functools.partial(theirs, kind=kind) for _, kind in list(plans)}
    found = {plan: {} for plan in plans}
    for task, seeds in tasks.items():
        for (name, kind), play in plans.items():
            found[name, kind][task] = results.get(
                f"{task}, {name}, {kind}, {len(seeds)} seeds, batches of {options.batch}", functools.partial(play, task)
            )
        jax.clear_caches()
    print(common.machine(), _ablations(found) if options.ablate else _scores(found, options.against), sep="\n\n")


def _scores(found, against):
    scored = {kind: ratios(found["ours", kind], found[against, kind]) for kind in ("Auto", "NeuralUCB")}
    rows = [
        [
            task,
            *(
                cell
                for kind in scored
                for cell in (f"{found['ours', kind][task].mean():.1f}", f"{scored[kind][0][task]:.2f}")
            ),
        ]
        for task in found["ours", "Auto"]
    ]
    rows.append(
        [
            "geometric mean",
            *(cell for _, score, error in scored.values() for cell in ("", f"{score:.3f} ± {error:.3f}")),
        ]
    )
    return table(["task", *(cell for kind in scored for cell in (f"{kind}, % of uniform", f"over {against}"))], rows)


def _ablations(found):
    rows = []
    for name, (kind, _) in ABLATIONS.items():
        each, score, error = ratios(found[name, kind], found["whole", kind])
        worst = max(each, key=each.get)
        rows.append([name, kind, f"{score:.3f} ± {error:.3f}", f"{worst}, {each[worst]:.2f}"])
    return table(["without", "agent", "regret over the whole's", "worst task"], rows, labels=2)
