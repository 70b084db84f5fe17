"""Small agents of every kind, and ways to drive and compare them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neuralucb_jax as nj

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
ARMS, FEATURES = 3, 4
SMALL = {"network": nj.networks.MLP((8,)), "train_every": 4, "train_steps": 2, "batch_size": 8, "buffer_size": 16}


def _category(x, size):
    """Bins numbers. One that is not finite, or is huge, gives an index out of range."""
    return nj.Category(jnp.where(abs(x) < 1e20, (jnp.clip(x, -2, 1.99) + 2) * size / 4, -1).astype("int32"), size)


def as_record(x):
    return {"a": x[..., 0], "b": (x[..., 1:3], _category(x[..., 3], 3)), "tags": _category(x[..., 2:], 70)}


def as_offer(x):
    """The shared part ignores the first arm's numbers, so that those can spoil that arm alone."""
    shared = {"a": x[..., 1, :2], "id": _category(x[..., 2, 0], 70)}
    return nj.Candidates(shared, {"b": x[..., :3], "item": _category(x[..., 3], 5)})


def taking(form, kind):
    """Returns a subclass of an agent, for which `shaped` turns the tests' arrays into a pytree."""
    return type(kind.__name__, (kind,), {"form": staticmethod(form)})


def shaped(agent, contexts):
    return agent.form(contexts) if hasattr(agent, "form") else contexts


AGENTS = {
    "lin": nj.LinUCB(ARMS),
    "lin-per-arm-radius": nj.LinUCB(radius=nj.ConfidenceRadius()),
    "lin-ts-discount": nj.LinTS(ARMS, discount=0.9),
    "kernel-rbf": nj.KernelUCB(ARMS, buffer_size=16),
    "kernel-ntk": nj.KernelUCB(kernel="ntk", buffer_size=16),
    "ucb0": nj.NeuralUCB0(network=nj.networks.NTKMLP(8)),
    "neural": nj.NeuralUCB(ARMS, **SMALL),
    "neural-dual": nj.NeuralUCB(ARMS, covariance="dual", **SMALL),
    "ntk-full": nj.NTKUCB(covariance="full", **SMALL),
    "neural-ts-discount": nj.NeuralTS(discount=0.9, **SMALL),
    "epsilon-diagonal-logistic": nj.NeuralEpsilonGreedy(ARMS, covariance="diagonal", loss="logistic", **SMALL),
    "blend": nj.Blend((nj.LinUCB(ARMS, discount=0.9), nj.NeuralUCB(ARMS, loss="logistic", **SMALL))),
    "auto": nj.Auto(),
    "ensemble-square-cb": nj.Ensemble(ARMS, size=3, rule=nj.rules.SquareCB(), **SMALL),
    "lin-softmax": nj.LinUCB(rule=nj.rules.Softmax()),
    "paper": nj.NeuralUCB.paper(4, 2, train_steps=3, buffer_size=16),
    "authors": nj.NeuralUCB.authors(0.1, 0.1, num_arms=ARMS, train_steps=12, buffer_size=16),
    "lin-candidates": taking(as_offer, nj.LinUCB)(),
    "kernel-records": taking(as_record, nj.KernelUCB)(buffer_size=16),
    "neural-records": taking(as_record, nj.NeuralUCB)(ARMS, **SMALL),
    "auto-candidates": taking(as_offer, nj.Auto)(loss="logistic"),
}


def feedback(agent, rounds, seed=0, dtype=np.float32):
    """Returns contexts, actions and rewards that every agent takes."""
    rng = np.random.default_rng(seed)
    shape = (rounds, FEATURES) if agent.num_arms else (rounds, ARMS, FEATURES)
    actions = rng.integers(ARMS, size=rounds, dtype=np.int32)
    return rng.normal(size=shape).astype(dtype), actions, rng.random(rounds).astype(dtype)


def trained(agent, rounds=10, seed=0):
    contexts, actions, rewards = feedback(agent, rounds, seed)
    state = agent.init(jax.random.key(seed), shaped(agent, np.zeros(contexts.shape[1:], "f")))
    for context, *rest in zip(contexts, actions, rewards, strict=True):
        state = agent.update(state, shaped(agent, context), *rest)
    return state


def taught(agent, state, context, rounds=120):
    """Pays only the arm that the state rates lowest, checks that it then leads the others, and returns the state."""
    before = agent.select(KEY, state, context).mean
    worst = np.argmin(before)
    for arm in np.arange(rounds, dtype=np.int32) % ARMS:
        state = agent.update(state, context, arm, np.float32(arm == worst))
    after = agent.select(KEY, state, context).mean
    assert after[worst] > np.mean(after) and after[worst] - np.mean(after) > before[worst] - np.mean(before) + 0.05
    return state


def blobs(rows=600, seed=0):
    """Returns a classification task with three overlapping classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(ARMS, size=rows)
    return nj.envs.Classification(
        (rng.normal(size=(rows, FEATURES)) + 2.5 * np.eye(FEATURES)[labels]).astype("f"), labels
    )


def import_nnx():
    """Skips the test if Flax cannot import NNX, which uses private parts of jax and can lag behind it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def assert_close(actual, expected, tolerance=2e-3):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _as_from_a_shell():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it as ignored
    if hasattr(os, "sched_setaffinity"):  # a worker of the tests has only one core
        os.sched_setaffinity(0, range(os.cpu_count()))


def python(*arguments, **environment):
    """Starts Python in a process of its own."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, preexec_fn=_as_from_a_shell, **pipes)


def output_of(process):
    out, error = process.communicate(timeout=400)
    assert process.returncode == 0, error
    return out


def equations(program):
    """Yields every step of a jaxpr, and of those within it."""
    for equation in program.eqns:
        yield equation
        for value in jax.tree.leaves(equation.params, is_leaf=lambda node: hasattr(node, "eqns")):
            yield from equations(value) if hasattr(value, "eqns") else ()
