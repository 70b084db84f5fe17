"""Counts the kernels that a CPU starts for ten rounds of the default NeuralUCB. It runs on the first release too."""

import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import neuralucb_jax as nj


def kernels_started(function):
    """Counts the operations in the profiler's record of one call. A loop is no kernel, but each step within it is."""
    jax.block_until_ready(function())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(function())
        record = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = (event for plane in record.planes for line in plane.lines for event in line.events)
    return sum("hlo_op" in dict(event.stats) and not event.name.startswith("while") for event in events)


if __name__ == "__main__":
    with np.load(sys.argv[1]) as rounds:
        env = nj.envs.Classification(rounds["contexts"], rounds["labels"], 7)
    print(json.dumps(kernels_started(lambda: nj.rollout(jax.random.key(0), nj.NeuralUCB(7), env, 1000)) / 100))
