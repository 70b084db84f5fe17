"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from neuralucb_jax.cli import catalog
from neuralucb_jax.tables.words import LOG_COLUMNS, MISSING


def columns(meaning: str) -> Any:
    """Returns a flag that names columns."""
    return typer.Option(metavar="COLUMN", help=f"{meaning} May be repeated.")


def column(meaning: str) -> Any:
    """Returns a flag that names one column."""
    return typer.Option(metavar="COLUMN", help=meaning)


def _column(role: str) -> Any:
    return column(f"The column of the {role}. By default: {', '.join(LOG_COLUMNS[role])}.")


DEFAULT_AGENTS = "neural-ucb,lin-ucb"
AGENTS = f"Comma-separated, from: {', '.join(catalog.AGENTS)}. By default {DEFAULT_AGENTS}."

Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Decides all that is random.")]
OtherSeed = Annotated[
    int | None,
    typer.Option(min=0, max=2**31 - 1, help="Decides all that is random. By default, choices are drawn afresh."),
]
Json = Annotated[bool, typer.Option("--json", metavar=" ", help="Print JSON in place of the table.")]

Logs = Annotated[
    str, typer.Argument(metavar="LOGS", help="A file, a folder or a quoted glob, with a row for each round.")
]
Action = Annotated[str | None, _column("action")]
Reward = Annotated[str | None, _column("reward")]
Propensity = Annotated[str | None, _column("propensity")]
Minimize = Annotated[
    bool | None, typer.Option("--minimize/--maximize", metavar=" ", help="Whether less of the reward is better.")
]
DefaultReward = Annotated[float | None, typer.Option(help="What an empty reward stands for.")]
Rewards = Annotated[str | None, typer.Option(metavar="FILE", help="Rewards that were logged apart. It needs --key.")]
Key = Annotated[str | None, column("What names a request, in the logs and in --rewards.")]
Combine = Annotated[str | None, typer.Option(help="sum, last or max: what counts of a request's several rewards.")]
Wait = Annotated[
    str | None, typer.Option(help="How long a reward may take, such as 7d. Newer rows are left for later.")
]
Unit = Annotated[str | None, column("What the arm was drawn once for, such as a user.")]
Weight = Annotated[str | None, column("How many rounds a row stands for.")]
Available = Annotated[str | None, column("The arms on offer, as a list such as a|b|c.")]
Time = Annotated[str | None, column("When each round was played. By default a column of dates.")]
Cost = Annotated[str | None, column("What each round cost, as a second outcome.")]
Budget = Annotated[float | None, typer.Option(min=0, help="The most that a request may cost on average.")]
Html = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the report, with plots, to this page.")]
Encoding = Annotated[str | None, typer.Option(help="Of a text file, such as cp1250. By default it is detected.")]
ArmFeatures = Annotated[list[str] | None, columns("A column that describes the played arm.")]
Numeric = Annotated[list[str] | None, columns("A quantity, though it looks like an id or a date.")]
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
