"""Figures and tables as text."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

_MARKDOWN = re.compile(r"[|<>\[\]*`~\\]|&(?=#?\w+;)|(?<![^\W_])_")  # what would be read as markup
# As in Pandoc, a formula has no space inside its dollar signs and no digit after them, so "$5 to $10" is text.
_FORMULA = re.compile(r"(\$(?!\s)(?:[^$%&#{}]|\{(?:[^$%&#{}]|\{[^$%&#{}]*\})*\})+(?<![\s_^\\])\$(?!\d))")


def mean_and_error(values: Any) -> tuple[Any, Any]:
    """Returns the mean along the first axis, and its standard error, which is NaN for a single value."""
    values = np.asarray(values, float)
    spread = values.std(axis=0, ddof=1) if len(values) > 1 else np.full(values.shape[1:], np.nan)
    return values.mean(axis=0), spread / np.sqrt(len(values))


def with_error(values: Any, form: str = "") -> str:
    """Shows a mean and its standard error. Unless given a `form`, small figures get more decimals."""
    mean, error = mean_and_error(values)
    size = np.nanmax([abs(mean), error, 0])
    form = form or f",.{int(np.clip(2 - np.floor(np.log10(size)), 0, 6)) if size else 0}f"
    return f"{mean:{form}}" + f" ± {error:{form}}" * bool(np.isfinite(error))


def split_at_formulas(name: str) -> list[str]:
    """Returns a name's text and its formulas between dollar signs, in turns."""
    return _FORMULA.split(name)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], style: str = "github", labels: int = 1) -> str:
    """Lays out a table in one of tabulate's styles, by default Markdown. The first columns are `labels`."""
    from tabulate import tabulate

    if style == "github":
        header, *rows = (
            [_MARKDOWN.sub(r"\\\g<0>", " ".join(cell.splitlines())) for cell in row] for row in (header, *rows)
        )
    sides = ["left"] * labels + ["right"] * (len(header) - labels)
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides)


@contextlib.contextmanager
def warnings_of(name: str, report: Callable[[str], object]) -> Iterator[None]:
    """Catches the warnings of a block, and reports each once, with the name of what it concerns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        report(f"Warning for {name}: {message}")
