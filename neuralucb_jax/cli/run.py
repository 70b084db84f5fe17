"""`neuralucb run`, which compares agents on a task."""

import json
import shutil
import sys
import time
import zlib
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import neuralucb_jax as nj
from neuralucb_jax.cli import catalog, flags, report


def run(
    task: Annotated[
        str, typer.Argument(metavar="TASK_OR_FILE", help=f"A labelled file, or: {', '.join(catalog.TASKS)}.")
    ],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The classes. By default 'label', or the last column.")
    ] = None,
    agents: Annotated[str, typer.Option(help=flags.AGENTS, show_default=False)] = flags.DEFAULT_AGENTS,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds in each run.")] = 10_000,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each agent.")] = 8,
    batch: Annotated[int, typer.Option(min=1, help="Rounds that are decided before their rewards come.")] = 1,
    seed: flags.Seed = 0,
    drop: flags.Drop = None,
    categorical: flags.Categorical = None,
    numeric: flags.Numeric = None,
    missing: flags.Missing = None,
    encoding: flags.Encoding = None,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="A folder for curves, results, a plot and progress.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Compare the agents' regret on a task, or on a labelled file of your own."""
    names = catalog.agent_names(agents)
    reading = {"label": label, "drop": drop or [], "categorical": categorical or [], "numeric": numeric or []}
    reading |= {"missing": missing or None, "encoding": encoding}
    env = _environment(task, reading)
    contexts, _, rewards, _ = _some_rounds(env)
    built = {name: catalog.AGENTS[name](env.num_arms if contexts.ndim == 2 else None) for name in names}
    for name, agent in built.items():
        catalog.check_rewards(name, agent, np.asarray(rewards))
    # The progress folder is named after the arguments, so that deleting it spares that of other runs with this --out.
    command = zlib.crc32(repr((task, names, rounds, seeds, batch, seed, reading)).encode())
    progress = out / f".progress-{command:08x}" if out else None
    if progress:
        progress.mkdir(parents=True, exist_ok=True)
        if any(progress.glob("*.npz")):
            print(f"Going on from the progress in {out}", file=sys.stderr)

    began, players = time.perf_counter(), {name: catalog.player(agent) for name, agent in built.items()}
    options: dict[str, Any] = {"batch": batch, "progress": sys.stderr.isatty(), "checkpoint": progress}
    found = nj.compare(jax.random.key(seed), players, {task: env}, rounds, seeds, **options)
    print(f"Played in {time.perf_counter() - began:.1f} s, with compilation", file=sys.stderr)

    sizes = {"arms": env.num_arms, "features": contexts.shape[-1], "rounds": rounds, "seeds": seeds, "seed": seed}
    finals = {name: report.final_regret(trace) for name, trace in found.traces[task].items()}
    results = {"task": Path(task).name, **sizes, "batch": batch, "agents": finals}
    print(json.dumps(results, indent=2) if as_json else report.regret_table(results))
    if out and progress:
        report.write_run(out, {**results, **reading, "version": nj.__version__}, built, found.traces[task])
        shutil.rmtree(progress, ignore_errors=True)
        print(f"Wrote curves.csv, results.json and regret.png to {out}", file=sys.stderr)


@jax.jit
def _some_rounds(env: Any) -> nj.envs.Round:
    """Draws enough rounds to show the contexts' shape and the rewards' range."""
    keys = jax.random.split(jax.random.key(0), 100)
    return jax.vmap(env.draw, (0, None, 0))(keys, env.init(keys[0]), np.arange(len(keys)))


def _environment(task: str, reading: dict[str, Any]) -> Any:
    if task in catalog.TASKS:
        if any(reading.values()):
            raise ValueError(
                f"{task!r} is a built-in task, which has no columns. For a file of that name, write ./{task}"
            )
        return catalog.TASKS[task]()
    if not Path(task).exists() and not Path(task).suffix and "*" not in task:
        raise catalog.unknown("file or task", task, catalog.TASKS)
    return nj.envs.from_file(task, **reading)
