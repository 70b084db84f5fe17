"""What `run` prints and writes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from neuralucb_jax._core.atomic import replacing
from neuralucb_jax._core.settings import describe
from neuralucb_jax._core.text import mean_and_error, table
from neuralucb_jax.reports.evaluation import number
from neuralucb_jax.reports.summaries import shown
from neuralucb_jax.simulation.comparison import Comparison
from neuralucb_jax.simulation.rollout import Trace
from neuralucb_jax.tables.words import counted


def final_regret(trace: Trace) -> dict[str, float | None]:
    """Returns the mean and the standard error over seeds of the final cumulative regret."""
    mean, stderr = mean_and_error(trace.cumulative_regret[:, -1])
    return {"regret_mean": number(mean), "regret_stderr": number(stderr)}


def regret_table(results: dict[str, Any]) -> str:
    """Shows the results of `run`."""
    rows = [[name, *(shown(value, ",.1f") for value in final.values())] for name, final in results["agents"].items()]
    return f"{_caption(results)}\n\n{table(['agent', 'regret', 'standard error'], rows)}"


def write_run(folder: Path, results: dict[str, Any], agents: dict[str, Any], traces: dict[str, Trace]) -> None:
    """Writes the curves, the settings with the results, and the plot."""
    header = ["round", *(f"{name}_{part}" for name in traces for part in ("mean", "stderr"))]
    curves = (part for trace in traces.values() for part in mean_and_error(trace.cumulative_regret))
    columns = [np.arange(1, results["rounds"] + 1), *curves]
    with replacing(folder / "curves.csv") as file:
        formats = ["%d"] + ["%.8g"] * (len(header) - 1)
        np.savetxt(file, np.transpose(columns), formats, ",", header=",".join(header), comments="")
    settings = {name: describe("agent", agent) for name, agent in agents.items()}
    with replacing(folder / "results.json") as file:
        file.write(json.dumps({**results, "settings": settings}, indent=2).encode() + b"\n")
    Comparison({_caption(results): traces}).plot(folder / "regret.png")


def _caption(results: dict[str, Any]) -> str:
    sizes = (counted(results[f"{noun}s"], noun) for noun in ("arm", "feature", "round", "seed"))
    return f"{results['task']}: {', '.join(sizes)}"
