"""Times the fastest ways to do the same work without JAX, for each name on stdin, as `contest` times ours."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.contest import ROUNDS, serve
from neuralucb_jax._core.machine import require


def scalar_linucb(contexts, labels, num_arms):
    """LinUCB in plain loops, for Numba to compile. Returns the regret."""
    size, regret = contexts.shape[1], 0
    inverses, targets = np.zeros((num_arms, size, size), np.float32), np.zeros((num_arms, size), np.float32)
    inverses += np.eye(size, dtype=np.float32)
    u, scores, variances = np.zeros_like(targets), np.zeros(num_arms, np.float32), np.zeros(num_arms, np.float32)
    for t, x in enumerate(contexts):
        for arm in range(num_arms):
            mean = variance = np.float32(0)
            for i in range(size):
                total = np.float32(0)
                for j in range(size):
                    total += inverses[arm, i, j] * x[j]
                u[arm, i], mean, variance = total, mean + total * targets[arm, i], variance + total * x[i]
            scores[arm], variances[arm] = mean + np.sqrt(variance), variance
        arm = scores.argmax()
        for i in range(size):
            targets[arm, i] += (arm == labels[t]) * x[i]
            for j in range(size):
                inverses[arm, i, j] -= u[arm, i] * u[arm, j] / (1 + variances[arm])
        regret += arm != labels[t]
    return regret


def works(contexts, labels, folder):
    """Returns each function, which gives a run's regret or None, with the rounds that it plays."""
    workspace, size = require("vowpalwabbit", "benchmarks").Workspace, contexts.shape[1]
    compiled = require("numba", "benchmarks").njit(scalar_linucb, fastmath=True)
    lines = ["| " + " ".join(f"{i}:{x:.5g}" for i, x in enumerate(context)) for context in contexts]
    chooser, choose = workspace("--cb_explore 7 --quiet"), peers.numpy_neuralucb(7, size)[0]

    def wabbit(options, rounds):
        """Its own driver reads the rounds from its binary cache, so no round passes through Python."""
        path = Path(folder) / f"{rounds}.vw"
        path.write_text("".join(f"{labels[t] + 1} {lines[t]}\n" for t in range(rounds)))

        def play():
            learner = workspace(arg_list=["--cbify", "7", *options, "--quiet", "--cache", "--data", str(path)])
            regret = learner.get_sum_loss()
            learner.finish()
            return regret

        return play, rounds

    def numpy(loop, rounds):
        return lambda: peers.play(*loop(7, size), contexts[:rounds], labels[:rounds])["regret"], rounds

    def calls(function, inputs):
        for each in inputs[:ROUNDS]:
            function(each)

    return {
        "numpy neural": numpy(peers.numpy_neuralucb, ROUNDS),
        "numpy linear": numpy(peers.numpy_linucb, len(labels)),
        "numpy select": (lambda: calls(choose, contexts), ROUNDS),
        "wabbit neural": wabbit(["--nn", "63"], ROUNDS),
        "wabbit linear": wabbit([], len(labels)),
        "wabbit select": (lambda: calls(chooser.predict, lines), ROUNDS),
        "numba linear": (lambda: compiled(contexts, labels, 7), len(labels)),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        serve(lambda contexts, labels: works(contexts, labels, scratch))
