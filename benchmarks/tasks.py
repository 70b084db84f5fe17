"""The suite of `benchmarks.regret --suite`, which needs no data: noisy rewards, functions, ids and outliers."""

import functools

import jax
import numpy as np

import neuralucb_jax as nj
from neuralucb_jax.cli.catalog import TASKS as BUILT_IN


def drawn(env, seed, rounds=5_000):
    key = jax.random.key(seed)
    each = jax.vmap(env.draw, (0, None, 0))(jax.random.split(key, rounds), env.init(key), np.arange(rounds))
    return jax.device_get(each[:3])


def users(seed, rounds=8_000, active=200, noise=0.3):
    """Each of some scattered ids has a best arm of its own."""
    rng = np.random.default_rng(seed)
    who, ids = rng.integers(active, size=rounds), rng.choice(50_000, active, replace=False)
    expected = np.eye(4)[rng.integers(4, size=active)[who]]
    contexts = {"id": nj.Category(ids[who], 50_000), "other": rng.normal(size=(rounds, 3))}
    return contexts, expected, rng.normal(expected, noise)


def idle_ids(seed, rounds=8_000):
    """The id says nothing, and rarely recurs."""
    contexts, expected, rewards = drawn(nj.envs.SharedLinear(num_arms=4), seed, rounds)
    ids = np.random.default_rng(seed).integers(3_000, size=rounds)
    return {"id": nj.Category(ids, 50_000), "other": contexts}, expected, rewards


def items(seed, rounds=8_000, offered=10):
    """The catalogue grows from 20 items to 200, and an item's features tell only half of its quality."""
    rng = np.random.default_rng(seed)
    features, hidden = rng.normal(size=(2, 200))
    shown = (rng.random((rounds, offered)) * np.linspace(20, 200, rounds)[:, None]).astype(int)
    expected = (features + hidden)[shown]
    return nj.Candidates(None, {"id": nj.Category(shown, 2_000), "x": features[shown]}), expected, rng.normal(expected)


def outliers(seed, rounds=8_000):
    """1% of the rewards, and of each feature's values, are a million."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rounds, 4))
    expected = np.eye(3)[np.argmax([np.abs(x[:, 0]), x[:, 1], -x[:, 1]], axis=0)]
    return (
        np.where(rng.random(x.shape) < 0.01, 1e6, x),
        expected,
        np.where(rng.random((rounds, 1)) < 0.01, 1e6, expected),
    )


NOISY = {"clicks": True, "useless-context": True, "curved-clicks": True, "segments": True, "revenue": False}
SUITE = {
    **{name: (functools.partial(drawn, BUILT_IN[name](), rounds=20_000), x, 2) for name, x in NOISY.items()},
    **{name: (functools.partial(drawn, nj.envs.Synthetic(name)), False, 2) for name in ("square", "cosine")},
    "wheel, per arm": (functools.partial(drawn, nj.envs.Wheel(per_arm=True)), False, 4),
    **{task.__name__.replace("_", " "): (task, False, 2) for task in (users, idle_ids, items, outliers)},
}
