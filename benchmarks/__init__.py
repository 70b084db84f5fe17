"""Run each from the project's root: `python -m benchmarks.speed`, `.regret` or `.paper`."""
