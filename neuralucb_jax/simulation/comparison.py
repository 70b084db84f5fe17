"""The result of `compare`, and its tables."""

import base64
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from neuralucb_jax._core import text
from neuralucb_jax._core.machine import require
from neuralucb_jax._core.settings import check_choice
from neuralucb_jax.simulation import plots
from neuralucb_jax.simulation.rollout import Predictions, Trace

_STYLES = {"text": "simple", "markdown": "github", "latex": "latex_raw", "html": "html", "frame": ""}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` found. In a notebook, it shows as its table and its plot.

    Attributes:
        traces: by task and then by agent, a `Trace` of NumPy arrays [seeds, rounds].
        states: likewise the final states, stacked over the seeds, if they were kept.
        predictions: likewise `Predictions` [seeds, rounds, arms], if they were kept.
        settings: likewise the point that was chosen from the `sweep` of each agent that had one.
    """

    traces: dict[str, dict[str, Trace]]
    states: dict[str, dict[str, Any]] | None = None
    predictions: dict[str, dict[str, Predictions]] | None = None
    settings: dict[str, dict[str, dict[str, Any]]] | None = None

    def table(self, format: str = "text", *, baseline: str | None = None, wide: bool = False) -> Any:
        """Shows each agent's final regret on each task, and its difference from a baseline's, with standard errors.

        The differences are taken seed by seed, so what the seeds have in common does not enter their errors. After a
        `sweep`, it also names the chosen settings.

        Args:
            format: "text", "markdown", "latex" (for booktabs) or "html" for a string, or "frame" for a pandas frame.
            baseline: an agent's name. By default the first.
            wide: gives a row for each agent and a column for each task, without the differences.
        """
        check_choice("format", format, _STYLES)
        names = list(next(iter(self.traces.values())))
        by_text = {str(name): name for name in names}  # a name may be a number, such as a setting's value
        baseline = str(names[0] if baseline is None else baseline)
        check_choice("baseline", baseline, by_text)
        finals = list(self._finals(by_text[baseline]))
        if format == "frame":
            rows = [[*labels, *text.mean_and_error(own), *text.mean_and_error(gap)] for *labels, own, gap in finals]
            columns = ["task", "agent", "regret", "stderr", "difference", "difference_stderr"]
            frame = require("pandas", "frames").DataFrame(rows, columns=columns)
            if self.settings:
                frame["settings"] = [self._point(task, name) for task, name, *_ in finals]
            if self.settings and wide:
                return frame.pivot_table(["regret", "stderr", "settings"], "agent", "task", "first", sort=False)
            return frame.pivot_table(["regret", "stderr"], "agent", "task", sort=False) if wide else frame
        if wide:
            header = ["agent", *self.traces]
            cells = {(t, n): f"{text.with_error(own)} {self._point(t, n, '({})')}".strip() for t, n, own, _ in finals}
            rows = [[name, *(cells[task, name] for task in self.traces)] for name in names]
        else:
            header = ["task", "agent", "regret", f"minus {baseline}"]
            rows = [[t, n, text.with_error(own), text.with_error(gap) * (n != baseline)] for t, n, own, gap in finals]
            if self.settings:
                header, rows = [*header, "settings"], [[*row, self._point(*row[:2])] for row in rows]
        header, *rows = (list(map(str, row)) for row in (header, *rows))
        if format != "latex":
            return text.table(header, rows, _STYLES[format], labels=1 if wide else 2)
        named = {*by_text, f"minus {baseline}"}
        header, *rows = ([_typeset(cell, cell in named) for cell in row] for row in (header, *rows))
        start, head, body, end = text.table(header, rows, _STYLES[format], labels=1 if wide else 2).split("\\hline\n")
        return f"{start}\\toprule\n{head}\\midrule\n{body}\\bottomrule\n{end}"

    def plot(self, path: str | os.PathLike[str] | None = None, *, kind: str = "regret") -> Any:
        """Draws a panel for each task, with bands of two standard errors, and returns the Matplotlib figure.

        Args:
            path: a file to write, in the format of its suffix.
            kind: "regret", or "bounds" for the share of the arms whose expected reward was at most mean + bonus. That
                needs `keep_predictions`.
        """
        check_choice("kind", kind, ("regret", "bounds"))
        if kind == "regret":
            return plots.panels(self.traces, plots.regret_curve, "cumulative regret", path)
        if self.predictions is None:
            raise ValueError("The bounds were not kept. Call compare with keep_predictions=True.")
        return plots.panels(self.predictions, plots.bound_curve, "share of bounds that held", path, top=1.01)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        with contextlib.suppress(ImportError):
            picture = base64.b64encode(plots.as_bytes(self.plot(), "png")).decode()
            return f'{self.table("html")}<img alt="The regret curves" src="data:image/png;base64,{picture}">'
        return self.table("html")

    def _point(self, task: str, name: str, form: str = "{}") -> str:
        point = self.settings[task].get(name) if self.settings else None
        return form.format(", ".join(f"{path}={value:g}" for path, value in point.items())) if point else ""

    def _finals(self, baseline: str) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
        """Yields each task and agent, with each seed's regret and its difference from the baseline's."""
        for task, traces in self.traces.items():
            finals = {name: trace.regret.sum(axis=-1, dtype=float) for name, trace in traces.items()}
            yield from ((task, name, own, own - finals[baseline]) for name, own in finals.items())


def _typeset(cell: str, has_formulas: bool) -> str:
    """Escapes a cell for LaTeX, and sets its signs as mathematics."""
    from tabulate import LATEX_ESCAPE_RULES  # type: ignore[attr-defined]

    escapes = str.maketrans(LATEX_ESCAPE_RULES | {"$": r"\$", "[": "{[}", "±": r"$\pm$"})
    parts = text.split_at_formulas(cell) if has_formulas else [cell]
    escaped = "".join(part if index % 2 else part.translate(escapes) for index, part in enumerate(parts))
    return re.sub(r"^-(?=\d)", "$-$", escaped)
