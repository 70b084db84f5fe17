"""The tasks with noisy rewards that `benchmarks.regret` plays."""

import functools
from typing import Any, NamedTuple

import numpy as np

import neuralucb_jax as nj
from benchmarks import common
from neuralucb_jax.cli.catalog import TASKS as BUILT_IN


class Task(NamedTuple):
    """An environment, how long it is played, and the loss that suits its rewards."""

    env: Any
    rounds: int
    loss: str = "squared"


def built_in(name, rounds, loss, folder):
    return Task(BUILT_IN[name](), rounds, loss)


def jittered_shuttle(folder):
    """Classification with a trace of noise, so that no two rewards are equal."""
    data = common.dataset("shuttle", folder)
    right = np.asarray(data.labels)[:, None] == np.arange(data.num_arms)
    return Task(nj.envs.Table(data.features, right, np.random.default_rng(0).normal(right, 0.001)), 10_000)


def risky_mushroom(folder):
    """Passing pays 0 and eating 5, but every other poisonous mushroom costs 35 (Blundell et al. 2015)."""
    data = common.dataset("mushroom", folder)
    is_poisonous, eating = np.asarray(data.labels) == 1, np.array([0, 1])
    harms = is_poisonous * np.random.default_rng(0).integers(2, size=len(is_poisonous))
    return Task(
        nj.envs.Table(data.features, np.outer(5 - 20 * is_poisonous, eating), np.outer(5 - 40 * harms, eating)), 10_000
    )


def financial(folder):
    """A day's stock returns are the context, and 8 random portfolios of growing noise are the arms."""
    returns, rng = np.load(folder / "financial.npz")["contexts"], np.random.default_rng(0)
    portfolios = rng.uniform(-1, 1, (8, returns.shape[1]))
    gains = returns @ portfolios.T / np.linalg.norm(portfolios, axis=1)
    return Task(nj.envs.Table(returns, gains, rng.normal(gains, np.linspace(0.01, 0.08, 8))), len(returns))


def recorded(name, loss, folder):
    """One pass over a file that holds every arm's reward."""
    arrays = np.load(folder / f"{name}.npz")
    return Task(nj.envs.Table(arrays["contexts"], arrays["rewards"]), len(arrays["rewards"]), loss)


TASKS = {
    "clicks": functools.partial(built_in, "clicks", 30_000, "logistic"),
    "useless context": functools.partial(built_in, "useless-context", 30_000, "logistic"),
    "curved clicks": functools.partial(built_in, "curved-clicks", 60_000, "logistic"),
    "long clicks": functools.partial(built_in, "curved-clicks", 200_000, "logistic"),  # 20 times the replay buffer
    "segments": functools.partial(built_in, "segments", 20_000, "logistic"),
    "linear": functools.partial(built_in, "shared-linear", 10_000, "squared"),
    "revenue": functools.partial(built_in, "revenue", 20_000, "squared"),
    "exact wheel": functools.partial(built_in, "exact-wheel", 10_000, "squared"),
    "jittered shuttle": jittered_shuttle,
    "risky mushroom": risky_mushroom,
    "jester": functools.partial(recorded, "jester", "squared"),
    "financial": financial,
    "yeast": functools.partial(recorded, "yeast", "logistic"),
    "warfarin": functools.partial(recorded, "warfarin", "logistic"),
}
FROM_FILES_ONLY = ("jester", "financial", "yeast", "warfarin")  # OpenML does not have these


class WithoutContext(nj.envs.Environment):
    """Shows every round as the context 1, which turns LinUCB into a plain UCB."""

    inner: Any

    def init(self, key):
        return self.inner.init(key)

    def draw(self, key, instance, t):
        return self.inner.draw(key, instance, t)._replace(context=np.ones(1, np.float32))
