"""The `neuralucb` script. It lies outside the package, so that it runs before JAX's slow import."""

import signal


def main() -> None:
    """Lets Ctrl-C end the imports at once and without a traceback, and then runs the command."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from neuralucb_jax import cli

    signal.signal(signal.SIGINT, handler)
    cli.main()
