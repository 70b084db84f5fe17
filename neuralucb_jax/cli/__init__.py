"""The `neuralucb` command."""

import _thread
import io
import sys
import threading
import warnings
from typing import Any

from neuralucb_jax._core.machine import require
from neuralucb_jax.cli.compilation import configure_jax


def main() -> None:
    """Runs the command. A user's mistake gets a short message and the exit status 2."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    sys.unraisablehook = _keep_interrupts
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of an arm's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for module in ("typer", "rich", "matplotlib"):
            require(module, "cli")
        from neuralucb_jax.cli.commands import app

        configure_jax()
        status = app(prog_name="neuralucb", standalone_mode=False)
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        is_usage = hasattr(error, "format_message")  # typer does not export the class of its parsing errors
        if not (is_usage or isinstance(error, ValueError | ImportError | OSError | MemoryError)):
            raise
        message = f"{error.format_message()} (see --help)" if is_usage else error  # type: ignore[attr-defined]
        print(f"Error: {message}", file=sys.stderr)
        status = 2
    if status == 130:
        advice = " With --out, the same command goes on where it stopped." * ("run" in sys.argv[1:2])
        print(f"Interrupted.{advice}", file=sys.stderr)
    sys.exit(status)


def _keep_interrupts(unraisable: Any) -> None:
    """Repeats a Ctrl-C that landed in JAX's garbage-collection callback, where Python would print and ignore it."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(unraisable)
