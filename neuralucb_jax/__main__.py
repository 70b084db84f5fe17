"""`python -m neuralucb_jax` is the `neuralucb` command."""

from neuralucb_jax.cli import main

if __name__ == "__main__":
    main()
