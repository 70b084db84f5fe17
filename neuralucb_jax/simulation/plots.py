"""Draws a comparison's curves."""

import functools
import io
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neuralucb_jax._core.atomic import replacing
from neuralucb_jax._core.machine import require
from neuralucb_jax._core.text import mean_and_error, split_at_formulas
from neuralucb_jax.simulation.rollout import Predictions, Trace

_POINTS, _WINDOWS = 500, 50  # that are drawn of a cumulative curve, and of a share
_MOST_COLUMNS, _COLORS = 4, 10

Curve = tuple[np.ndarray, np.ndarray]  # some rounds [points], and each seed's value there [seeds, points]


def regret_curve(trace: Trace) -> Curve:
    """Returns the cumulative regret."""
    rounds = np.unique(np.linspace(0, trace.regret.shape[-1] - 1, _POINTS).astype(int))
    return rounds + 1, trace.cumulative_regret[:, rounds]


def bound_curve(predictions: Predictions) -> Curve:
    """Returns the share of the bounds that held, in windows of rounds. An arm without a prediction does not count."""
    bounds = predictions.means + predictions.bonuses
    starts = np.unique(np.linspace(0, bounds.shape[1], _WINDOWS, endpoint=False).astype(int))
    held, known = (
        np.add.reduceat(marks.sum(axis=-1), starts, axis=1)
        for marks in (predictions.expected_rewards <= bounds, ~np.isnan(bounds))
    )
    return np.append(starts[1:], bounds.shape[1]), held / np.maximum(known, 1)


def panels(
    results: Mapping[str, Mapping[str, Any]],
    curve_of: Callable[[Any], Curve],
    label: str,
    path: str | os.PathLike[str] | None,
    top: float | None = None,
) -> Any:
    """Draws a panel for each task, with a curve for each agent, and writes the figure if given a path."""
    num_rows = math.ceil(len(results) / _MOST_COLUMNS)
    num_columns = math.ceil(len(results) / num_rows)
    size = 2 + max(3.6 * num_columns, 5.5), 0.6 + 3.2 * num_rows
    figure = require("matplotlib.figure", "cli").Figure(figsize=size, layout="constrained")
    for place, (task, agents) in enumerate(results.items(), 1):
        axes = figure.add_subplot(num_rows, num_columns, place)
        for index, result in enumerate(agents.values()):
            rounds, values = curve_of(result)
            (mean, error), color = mean_and_error(values), f"C{index % _COLORS}"
            axes.plot(rounds, mean, color=color, linestyle="-" if index < _COLORS else "--")
            axes.fill_between(rounds, mean - 2 * error, mean + 2 * error, color=color, alpha=0.2, linewidth=0)
        axes.set_title(str(task), parse_math=False, fontsize=11)
        axes.set(xlabel="round", xlim=(0, None), ylim=(0, top))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel(f"{label} (± 2 standard errors)", fontsize=10)
    figure.legend(axes.lines, [_legible(str(name)) for name in agents], loc="outside right center", frameon=False)
    figure._repr_png_ = functools.partial(as_bytes, figure, "png")
    if path is not None:
        picture = as_bytes(figure, Path(path).suffix[1:] or "png")
        with replacing(path) as file:
            file.write(picture)
    return figure


def _legible(name: str) -> str:
    """Escapes each dollar sign that is not around a formula which Matplotlib can set."""
    parts = split_at_formulas(name)
    escaped = "".join(part if index % 2 else part.replace("$", r"\$") for index, part in enumerate(parts))
    try:
        require("matplotlib.mathtext", "cli").MathTextParser("path").parse(escaped)
    except ValueError:
        return name.replace("$", r"\$")
    return escaped


def as_bytes(figure: Any, kind: str) -> bytes:
    """Renders a figure in a format such as "png"."""
    fonts = require("matplotlib", "cli").rc_context({"pdf.fonttype": 42, "ps.fonttype": 42})  # journals refuse Type 3
    with io.BytesIO() as buffer, fonts, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name may be in a script that the font lacks
        figure.savefig(buffer, format=kind, dpi=110)
        return buffer.getvalue()
