"""The flags that several commands share."""

from typing import Annotated, Any

import typer

from neuralucb_jax.cli import catalog
from neuralucb_jax.tables.words import LOG_COLUMNS, MISSING


def columns(meaning: str) -> Any:
    """Returns a flag that names columns."""
    return typer.Option(metavar="COLUMN", help=f"{meaning} May be repeated.")


def _column(role: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"The column of the {role}. By default: {', '.join(LOG_COLUMNS[role])}.")


DEFAULT_AGENTS = "neural-ucb,lin-ucb"

Agents = Annotated[str, typer.Option(help=f"Comma-separated, from: {', '.join(catalog.AGENTS)}.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Decides all that is random.")]
OtherSeed = Annotated[
    int | None,
    typer.Option(min=0, max=2**31 - 1, help="Decides all that is random. By default, choices are drawn afresh."),
]
Json = Annotated[bool, typer.Option("--json", metavar=" ", help="Print JSON in place of the table.")]

Logs = Annotated[str, typer.Argument(metavar="LOGS", help="A file with a row for each logged round.")]
Action = Annotated[str | None, _column("action")]
Reward = Annotated[str | None, _column("reward")]
Propensity = Annotated[str | None, _column("propensity")]
Drop = Annotated[list[str] | None, columns("A column to leave out.")]
Keep = Annotated[
    list[str] | None, columns("A column that is known before the choice, though it looks like an outcome.")
]
Categorical = Annotated[list[str] | None, columns("A column to read as text.")]
Missing = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TEXT",
        help=f"A cell that stands for a missing value, as an empty one does. May be repeated. By default: "
        f"{', '.join(filter(None, MISSING))}.",
    ),
]
