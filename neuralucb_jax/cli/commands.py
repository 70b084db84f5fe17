"""Gathers the commands."""

from typing import Annotated

import typer

import neuralucb_jax as nj
from neuralucb_jax.cli.choose import choose
from neuralucb_jax.cli.evaluate import evaluate
from neuralucb_jax.cli.fit import fit
from neuralucb_jax.cli.run import run

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for command in (run, evaluate, fit, choose):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", metavar=" ", help="Print the version.")] = False,
) -> None:
    """Contextual bandits in JAX. Results go to stdout, and progress to stderr."""
    if version or context.invoked_subcommand is None:
        print(nj.__version__ if version else context.get_help())
        raise typer.Exit
