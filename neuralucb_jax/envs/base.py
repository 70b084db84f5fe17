"""What an environment is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.settings import Settings


class Round(NamedTuple):
    """One round, which does not depend on any action.

    Attributes:
        context: [features] if the arms share it, or else [arms, features]. It may be anything that an agent takes.
        expected_rewards: [arms], against which regret is taken.
        rewards: [arms], of which the agent sees the one it plays.
        mask: [arms], True where an arm may be played. None allows them all.
    """

    context: Any
    expected_rewards: Array
    rewards: Array
    mask: Array | None = None


class Environment(Settings):
    """The base of an environment: a frozen dataclass and a pytree, so its data is never compiled in."""

    def init(self, key: Array) -> Any:
        """Draws a problem instance, which is any pytree."""
        return None

    def draw(self, key: Array, instance: Any, t: ArrayLike) -> Round:
        """Draws round `t`, counted from 0."""
        raise NotImplementedError(f"{type(self).__name__} must define draw.")


def as_array(values: Any) -> Any:
    """Brings a user's data to NumPy, where it can be checked, unless it is being traced."""
    return values if isinstance(values, jax.core.Tracer) else np.asarray(values)


def check_finite(name: str, rows: Any) -> None:
    """Refuses a NumPy array with a NaN or an infinity, and names the row."""
    if isinstance(rows, np.ndarray) and rows.ndim and not np.isfinite(rows).all():
        row = np.argwhere(~np.isfinite(rows))[0, 0]
        raise ValueError(f"{name}[{row}] holds a NaN or an infinity. Fill it in, or drop the row.")


def in_blocks(context: Array, num_arms: int) -> Array:
    """Gives each arm a context of its own, with the shared one in that arm's block: [arms, arms * features]."""
    return jnp.kron(jnp.eye(num_arms, dtype=context.dtype), context.reshape(1, -1))


def with_normal_noise(key: Array, context: Array, expected: Array, noise: float) -> Round:
    """Returns a round whose rewards have this standard deviation."""
    rewards = expected + noise * jax.random.normal(key, expected.shape, expected.dtype)
    return Round(context, expected, rewards, jnp.ones(len(expected), bool))
