"""The commands and their flags."""

import json
import shutil
import sys
import time
import zlib
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

import neuralucb_jax as nj
from neuralucb_jax.cli import catalog, report
from neuralucb_jax.offline.evaluation import METHODS
from neuralucb_jax.tables.datasets import read_logs
from neuralucb_jax.tables.words import LOG_COLUMNS

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)

_DEFAULT_AGENTS = "neural-ucb,lin-ucb"

Agents = Annotated[str, typer.Option(help=f"Comma-separated, from: {', '.join(catalog.AGENTS)}.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Decides all that is random.")]
Drop = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A column to leave out. May be repeated.")]
Categorical = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="A column to read as text. May be repeated.")
]
Json = Annotated[bool, typer.Option("--json", metavar=" ", help="Print JSON in place of the table.")]


def _column(role: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"The column of the {role}. By default: {', '.join(LOG_COLUMNS[role])}.")


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", metavar=" ", help="Print the version.")] = False,
) -> None:
    """Contextual bandits in JAX. Results go to stdout, and progress to stderr."""
    if version or context.invoked_subcommand is None:
        print(nj.__version__ if version else context.get_help())
        raise typer.Exit


@app.command()
def run(
    task: Annotated[
        str, typer.Argument(metavar="TASK_OR_FILE", help=f"A labelled file, or: {', '.join(catalog.TASKS)}.")
    ],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The classes. By default 'label', or the last column.")
    ] = None,
    agents: Agents = _DEFAULT_AGENTS,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds in each run.")] = 10_000,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each agent.")] = 8,
    seed: Seed = 0,
    drop: Drop = None,
    categorical: Categorical = None,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="A folder for curves, results, a plot and progress.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare the agents' regret on a task, or on a labelled file of your own."""
    names = catalog.agent_names(agents)
    env = _environment(task, label, drop or [], categorical or [])
    context = jax.eval_shape(lambda key: env.draw(key, env.init(key), 0).context, jax.random.key(0))
    built = {name: catalog.AGENTS[name](env.num_arms if context.ndim == 1 else None) for name in names}
    # A folder for this command alone, so that finishing it deletes no other's progress.
    command = zlib.crc32(repr((task, label, names, rounds, seeds, seed, drop, categorical)).encode())
    progress = out / f".progress-{command:08x}" if out else None
    if progress:
        progress.mkdir(parents=True, exist_ok=True)
        if any(progress.glob("*.npz")):
            print(f"Going on from the progress in {out}", file=sys.stderr)

    curves = {}
    for name, agent in built.items():
        began, seen = time.perf_counter(), catalog.task_for(agent, env)
        trace = nj.simulate(
            jax.random.key(seed), agent, seen, rounds, seeds, progress=sys.stderr.isatty(), checkpoint=progress
        )
        curves[name] = report.Curve.of(trace.cumulative_regret)
        print(f"{name}: {time.perf_counter() - began:.1f} s, with compilation", file=sys.stderr)

    sizes = {"arms": env.num_arms, "features": context.shape[-1], "rounds": rounds, "seeds": seeds, "seed": seed}
    results = {"task": Path(task).name, **sizes, "agents": {name: curve.final() for name, curve in curves.items()}}
    print(json.dumps(results, indent=2) if as_json else report.regret_table(results))
    if out and progress:
        options = {"label": label, "drop": drop or [], "categorical": categorical or [], "version": nj.__version__}
        report.write_run(out, {**results, **options}, built, curves)
        shutil.rmtree(progress, ignore_errors=True)
        print(f"Wrote curves.csv, results.json and regret.png to {out}", file=sys.stderr)


@app.command()
def evaluate(
    logs: Annotated[str, typer.Argument(metavar="LOGS", help="A file with a row for each logged round, oldest first.")],
    action: Annotated[str | None, _column("action")] = None,
    reward: Annotated[str | None, _column("reward")] = None,
    propensity: Annotated[str | None, _column("propensity")] = None,
    agents: Agents = _DEFAULT_AGENTS,
    seed: Seed = 0,
    drop: Drop = None,
    categorical: Categorical = None,
    as_json: Json = False,
) -> None:
    """Estimate the agents' mean reward from another policy's logs.

    For replay, an agent learns from nothing over all the rows. For the other methods, it is warm-started on the first half and held fixed on the second.
    """  # noqa: E501
    names = catalog.agent_names(agents)
    data = read_logs(
        logs, {"action": action, "reward": reward, "propensity": propensity}, drop or [], categorical or []
    )
    print(data.summary, file=sys.stderr)
    key, num_arms, half = jax.random.key(seed), int(data.actions.max()) + 1, len(data.actions) // 2
    estimates: dict[str, Any] = {}
    for name in names:
        agent = catalog.AGENTS[name](num_arms)
        if getattr(agent, "loss", None) == "logistic" and not ((data.rewards >= 0) & (data.rewards <= 1)).all():
            raise ValueError(
                f"{name} needs rewards from 0 to 1. For other rewards, use {name.removesuffix('-logistic')}."
            )
        columns = catalog.features_for(agent, data.contexts), data.actions, data.rewards, data.propensities
        cold = agent.init(key, columns[0][0])
        warm = nj.offline.warm_start(agent, cold, *(column[:half] for column in columns[:3]))
        estimates[name] = {}
        for method in METHODS:
            state, start = (cold, 0) if method == "replay" else (warm, half)
            with report.warnings_of(name):
                estimate = nj.offline.evaluate(
                    agent, state, *(column[start:] for column in columns), method=method, key=key
                )
            estimates[name][method] = report.numbers(estimate)

    paid = data.rewards[half:]  # the rows on which the fixed agents are judged
    (mean,), (stderr,) = report.Curve.of(paid[:, None])
    logged = nj.offline.Estimate(mean, stderr, len(paid))
    results = {
        "rows": len(data.actions),
        "arms": num_arms,
        "features": data.contexts.shape[1],
        "logged": report.numbers(logged),
        "agents": estimates,
    }
    print(json.dumps(results, indent=2) if as_json else report.estimate_table(results))


def _environment(task: str, label: str | None, drop: list[str], categorical: list[str]) -> Any:
    if task in catalog.TASKS:
        if label or drop or categorical:
            raise ValueError(
                f"{task!r} is a built-in task, which has no columns. For a file of that name, write ./{task}"
            )
        return catalog.TASKS[task]()
    if not Path(task).exists() and not Path(task).suffix:
        raise catalog.unknown("file or task", task, catalog.TASKS)
    return nj.envs.from_file(task, label, drop=drop, categorical=categorical)
