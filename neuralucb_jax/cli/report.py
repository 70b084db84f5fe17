"""What the command prints and writes."""

import contextlib
import io
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from neuralucb_jax._core.atomic import replacing
from neuralucb_jax._core.settings import describe
from neuralucb_jax.offline import Estimate
from neuralucb_jax.offline.evaluation import ESTIMATED
from neuralucb_jax.policy.appraisal import Appraisal
from neuralucb_jax.tables.words import counted

_STDERRS = 1.96  # to each side of a 95% interval
_DIRECT = "The direct method assumes the same, and its error leaves out the bias of its model of the rewards."


class Curve(NamedTuple):
    """The mean of some runs' cumulative regret, and its standard error, which is NaN for a single run."""

    mean: np.ndarray
    stderr: np.ndarray

    @classmethod
    def of(cls, runs: np.ndarray) -> Self:
        """Summarises [seeds, rounds]."""
        spread = runs.std(axis=0, ddof=1) if len(runs) > 1 else np.full(runs.shape[1], np.nan)
        return cls(runs.mean(axis=0), spread / np.sqrt(len(runs)))

    def final(self) -> dict[str, float | None]:
        """Returns the last round's figures."""
        return {"regret_mean": number(self.mean[-1]), "regret_stderr": number(self.stderr[-1])}


def number(value: float) -> float | None:
    """Returns None for what JSON has no number for."""
    return float(value) if np.isfinite(value) else None


def numbers(estimate: Estimate) -> dict[str, float | None]:
    """Returns an estimate as JSON's object."""
    return {field: number(value) for field, value in estimate._asdict().items()}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lays out a Markdown table, the same on any terminal."""
    grid, text = Table(box=box.MARKDOWN), io.StringIO()
    for index, name in enumerate(header):
        grid.add_column(name, justify="right" if index else "left")
    for row in rows:
        grid.add_row(*row)
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None).print(grid)
    return text.getvalue().strip()


def regret_table(results: dict[str, Any]) -> str:
    """Shows the results of `run`."""
    rows = [[name, *(_shown(value, ",.1f") for value in final.values())] for name, final in results["agents"].items()]
    return f"{_caption(results)}\n\n{table(['agent', 'regret', 'standard error'], rows)}"


def estimate_table(results: dict[str, Any]) -> str:
    """Shows the results of `evaluate`."""
    estimates = {"logging policy": {"second half": results["logged"]}, **results["agents"]}
    rows = [
        [name, method, *map(_shown, estimate.values(), (".4g", ".2g", ",.0f"))]
        for name, methods in estimates.items()
        for method, estimate in methods.items()
    ]
    header = ["agent", "method", "mean reward", "standard error", "effective samples"]
    return "\n\n".join([table(header, rows), *_caveat(results)])


def source_of_propensities(are_logged: bool) -> dict[str, str]:
    """Returns the JSON that marks estimated propensities."""
    return {} if are_logged else {"propensities": "estimated"}


def held_out(appraisal: Appraisal) -> dict[str, Any]:
    """Returns what `fit` found, as JSON."""
    estimates = {name: getattr(appraisal, name) for name in ("policy", "direct", "best_arm", "logging")}
    return {
        "rows": int(appraisal.logging.effective_sample_size),
        "best_arm_name": appraisal.best_arm_name,
        "warnings": appraisal.warnings,
        **{name: {**numbers(e), "interval": _interval(e)} for name, e in estimates.items() if e is not None},
    }


def fit_summary(results: dict[str, Any]) -> str:
    """Shows the results of `fit`."""
    learned = (
        f"The policy chooses among {counted(len(results['arms']), 'arm')}, and has learned from "
        f"{counted(results['rows'] - results['late'], 'row')} of these logs with the {results['loss']} loss."
    )
    late = [f"It left out {counted(results['late'], 'row')} of dropped arms."] * bool(results["late"])
    ending = "\n".join([learned, *late, results["exploration"]])
    if (found := results["held_out"]) is None:
        return f"The logs have too few rows to say what the policy is worth.\n\n{ending}"
    method = "shrunk doubly robust" + ", estimated propensities" * bool(_caveat(results))
    labels = {
        "policy": ("this policy", method),
        "direct": ("this policy", "direct method"),
        "best_arm": (f"best single arm, {found['best_arm_name']!r}", method),
        "logging": ("logging policy", "observed"),
    }
    rows = [
        [*label, _shown(found[name]["value"], ".4g"), " to ".join(_shown(x, ".4g") for x in found[name]["interval"])]
        for name, label in labels.items()
        if name in found
    ]
    shown = table([f"on {found['rows']:,} held-out rows", "method", "mean reward", "95% interval"], rows)
    return "\n\n".join([shown, *found["warnings"], *_caveat(results), ending])


@contextlib.contextmanager
def warnings_of(name: str) -> Iterator[None]:
    """Prints each warning with the name of the agent that it concerns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"Warning for {name}: {message}", file=sys.stderr)


def write_run(folder: Path, results: dict[str, Any], agents: dict[str, Any], curves: dict[str, Curve]) -> None:
    """Writes the curves, the settings with the results, and the plot."""
    from matplotlib.figure import Figure

    header = ["round", *(f"{name}_{part}" for name in curves for part in Curve._fields)]
    columns = [np.arange(1, results["rounds"] + 1), *(part for curve in curves.values() for part in curve)]
    with replacing(folder / "curves.csv") as file:
        formats = ["%d"] + ["%.8g"] * (len(header) - 1)
        np.savetxt(file, np.transpose(columns), formats, ",", header=",".join(header), comments="")
    settings = {name: describe("agent", agent) for name, agent in agents.items()}
    with replacing(folder / "results.json") as file:
        file.write(json.dumps({**results, "settings": settings}, indent=2).encode() + b"\n")
    figure = Figure(figsize=(7, 4), layout="constrained")
    draw_curves(figure.subplots(), _caption(results), curves, results["rounds"]).legend(frameon=False)
    with replacing(folder / "regret.png") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a file's name may be in a script that the font lacks
        figure.savefig(file, dpi=130)


def draw_curves(axes: Any, title: str, curves: dict[str, Curve], num_rounds: int) -> Any:
    """Draws each curve, whose points span the rounds evenly, with a band of two standard errors."""
    for index, (name, (mean, stderr)) in enumerate(curves.items()):
        shown = np.unique(np.linspace(0, len(mean) - 1, 500).astype(int))
        rounds = np.linspace(1, num_rounds, len(mean))[shown]
        style = {"color": f"C{index % 10}", "linestyle": "-" if index < 10 else "--"}
        axes.plot(rounds, mean[shown], label=name, **style)
        band = (mean - 2 * stderr)[shown], (mean + 2 * stderr)[shown]
        axes.fill_between(rounds, *band, color=style["color"], alpha=0.2, linewidth=0)
    axes.set_title(title, parse_math=False, fontsize=11)
    axes.set(xlabel="round", ylabel="cumulative regret (± 2 standard errors)", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _caveat(results: dict[str, Any]) -> list[str]:
    return [f"{ESTIMATED} {_DIRECT}"] if "propensities" in results else []


def _interval(estimate: Estimate) -> list[float | None]:
    return [number(estimate.value + sign * _STDERRS * estimate.stderr) for sign in (-1, 1)]


def _caption(results: dict[str, Any]) -> str:
    sizes = (counted(results[f"{noun}s"], noun) for noun in ("arm", "feature", "round", "seed"))
    return f"{results['task']}: {', '.join(sizes)}"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
