"""Writes a summary as one HTML page, which needs no other file."""

import base64
import html
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from neuralucb_jax._core.atomic import replacing
from neuralucb_jax._core.text import table
from neuralucb_jax.reports.summaries import Summary, Table

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
table { border-collapse: collapse; margin: 2rem 0 0.5rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.8rem; border-bottom: 1px solid #ddd }
th:first-child { text-align: left }
img { max-width: 100% }
"""


def write(path: Path, title: str, summary: Summary) -> None:
    """Writes each sentence, and each table with its plot."""
    parts = [f"<p>{html.escape(part)}</p>" if isinstance(part, str) else _figure(part) for part in summary]
    head = f'<meta charset="utf-8"><title>{html.escape(title)}</title><style>{_STYLE}</style>'
    lines = ["<!doctype html>", '<html lang="en">', head, f"<h1>{html.escape(title)}</h1>", *parts, "</html>\n"]
    with replacing(path) as file:
        file.write("\n".join(lines).encode(errors="replace"))


def _figure(shown: Table) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    # The browser sets the text, so that it has a font for any script.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}),
        warnings.catch_warnings(action="ignore"),
    ):
        figure = Figure((7, 3.2 if shown.kind == "curve" else 0.8 + 0.3 * len(shown.rows)), layout="constrained")
        axes, drawing = figure.subplots(), io.BytesIO()
        axes.spines[["top", "right"]].set_visible(False)
        {"intervals": _intervals, "differences": _differences, "bars": _bars, "curve": _curve}[shown.kind](axes, shown)
        figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
    return f'{table(shown.header, shown.rows, "html")}\n<img alt="A plot of the table above" src="{source}">'


def _intervals(axes: Any, shown: Table) -> None:
    values, errors = _with_errors(shown.points)
    axes.errorbar(values, range(len(values)), xerr=errors, fmt="o", capsize=3)
    is_repeated = len({row[0] for row in shown.rows}) < len(shown.rows)
    _label(axes, [", ".join(row[: 1 + is_repeated]) for row in shown.rows], f"{shown.header[2]}, with its 95% interval")


def _differences(axes: Any, shown: Table) -> None:
    values, errors = _with_errors(shown.points)
    axes.errorbar(values, range(len(values)), xerr=errors, fmt="o", capsize=3)
    axes.axvline(0, color="grey", linewidth=1)
    _label(axes, [row[0].rpartition(",")[0] for row in shown.rows], "the difference, with its 95% interval")


def _bars(axes: Any, shown: Table) -> None:
    axes.barh(range(len(shown.points)), 100 * np.array(shown.points))
    _label(axes, [row[0] for row in shown.rows], f"{shown.header[1]}, %")


def _curve(axes: Any, shown: Table) -> None:
    budgets, (values, errors) = [p["budget"] for p in shown.points], _with_errors([p["reward"] for p in shown.points])
    axes.errorbar(budgets, values, errors, fmt="o-", capsize=3)
    axes.set(xlabel="budget", ylabel=shown.header[2], xscale="log" if budgets[-1] > 10 * budgets[0] > 0 else "linear")
    axes.set_xticks(budgets, [row[0] for row in shown.rows])
    axes.minorticks_off()


def _with_errors(estimates: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    values, highs = np.array([[estimate["value"], estimate["interval"][1]] for estimate in estimates], float).T
    return values, highs - values


def _label(axes: Any, names: list[str], meaning: str) -> None:
    axes.set_yticks(range(len(names)), [name if len(name) <= 40 else f"{name[:39]}…" for name in names])
    axes.set(xlabel=meaning, ylim=(len(names) - 0.5, -0.5))
