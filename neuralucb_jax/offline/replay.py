"""Evaluates a learning agent on the logged rounds where it plays what the logging policy did."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuralucb_jax._core import tuning
from neuralucb_jax._core.loops import fori_loop, scan
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.offline.chunks import chunks


def thinning_floor(propensities: np.ndarray, num_arms: np.ndarray, rewards: np.ndarray) -> float:
    """Returns the c for which a round is kept with the chance c / propensity, and warns of any bias that it risks.

    With c at the smallest propensity, the kept actions are uniform and replay is unbiased, but one rare action leaves
    hardly any rounds. A higher c keeps about c · rows, and undersamples the actions whose propensity is below it. The
    chosen c minimises the estimated squared error: the square of that bias, plus the variance of the kept rounds' mean.
    """
    floors = np.unique(np.quantile(propensities, np.linspace(0, 1, tuning.REPLAY_FLOORS), method="lower"))
    # Two estimates of the missed share: the rare rounds' weight that is cut off, and the weight that is not there.
    cut = np.array([np.mean(np.maximum(1 / propensities - 1 / c, 0) / num_arms) for c in floors])
    covered = np.array([np.mean(1 / np.maximum(propensities, c) / num_arms) for c in floors])
    bias = np.minimum(cut, np.maximum(1 - covered, 0)) * np.abs(rewards - rewards.mean()).mean()
    best = np.argmin(bias**2 + rewards.var() / (floors * covered * len(rewards)))
    if best:
        share = min(cut[best], max(1 - covered[best], cut[best] / 2), 1)
        warnings.warn(
            f"To keep enough rounds, replay thins the logs only down to the propensity {floors[best]:.3g}, and "
            f"{np.sum(propensities < floors[best]):,} of them lie below that. It may miss about {share:.1%} of the "
            f"agent's choices, which risks a bias of up to {share * np.ptp(rewards):.2g}.",
            stacklevel=4,
        )
    return float(floors[best])


def replay(key: Array, agent: Any, state: Any, *columns: Any) -> np.ndarray:
    """Marks the rounds that are kept. The columns are contexts, masks, actions, rewards and the chances to be kept."""
    state, kept = jax.tree.map(jnp.copy, state), []
    for index, piece in enumerate(chunks(*columns)):
        state, matches = _replay_chunk(jax.random.fold_in(key, index), agent, state, piece)
        kept.append(np.asarray(matches))
    return np.concatenate(kept)[: len(columns[-1])]


@functools.partial(compiled, donate_argnames="state")
def _replay_chunk(key: Array, agent: Any, state: Any, piece: tuple[Array, ...]) -> tuple[Any, Array]:
    def step(state: Any, row: tuple[Array, ...]) -> tuple[Any, Array]:
        key, draw, context, mask, action, reward, chance, valid = row
        kept = valid & (draw < chance) & (agent.select(key, state, context, mask).action == action)
        return fori_loop(kept.astype(int), lambda _, s: agent.update(s, context, action, reward), state), kept

    select_key, thin_key = jax.random.split(key)
    size = len(piece[-1])
    return scan(step, state, (jax.random.split(select_key, size), jax.random.uniform(thin_key, (size,)), *piece))
