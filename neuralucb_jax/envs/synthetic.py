"""Environments with a known reward function."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.envs.base import Environment, Round, in_blocks, with_normal_noise

_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "square": lambda x, a: 10 * (x @ a) ** 2,
    "quadratic": lambda x, matrix: jnp.sum((x @ matrix.T) ** 2, axis=-1),
    "cosine": lambda x, a: jnp.cos(3 * x @ a),
}


class _InUnitBall(Environment, kw_only=True):
    """Each arm has a context drawn uniformly from the unit ball, and the noise is normal."""

    num_arms: int = static(default=4)
    num_features: int = static(default=20)
    noise: float = 1.0

    def __post_init__(self) -> None:
        self._count("num_arms")
        self._count("num_features")
        self._number("noise", "[0, inf)")

    def init(self, key: Array) -> Array:
        return _in_ball(key, (), self.num_features)

    @numerics
    def draw(self, key: Array, instance: Array, t: ArrayLike) -> Round:
        context_key, noise_key = jax.random.split(key)
        context = _in_ball(context_key, (self.num_arms,), self.num_features)
        return with_normal_noise(noise_key, context, self._expected(context, instance), self.noise)

    def _expected(self, context: Array, instance: Array) -> Array:
        raise NotImplementedError


class Linear(_InUnitBall, kw_only=True):
    """An arm with the context x pays xᵀμ* plus noise. The instance is μ*. It and each x are uniform in the unit ball.

    Args:
        num_arms: the number of arms.
        num_features: the length of each arm's context.
        noise: the standard deviation of the rewards' normal noise.
    """

    noise: float = 0.1

    def _expected(self, context: Array, instance: Array) -> Array:
        return context @ instance


class Synthetic(_InUnitBall):
    """The paper's three reward functions. Each arm's context x, and the hidden a, are uniform in the unit ball.

    Args:
        function: "square" for 10(xᵀa)², "quadratic" for xᵀAᵀAx with A_ij ~ N(0, 1), or "cosine" for cos(3xᵀa).
        num_arms: the number of arms.
        num_features: the length of each arm's context.
        noise: the standard deviation of the rewards' normal noise.
    """

    function: str = static()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("function", self.function, _FUNCTIONS)

    def init(self, key: Array) -> Array:
        if self.function == "quadratic":
            return jax.random.normal(key, (self.num_features, self.num_features))
        return super().init(key)

    def _expected(self, context: Array, instance: Array) -> Array:
        return _FUNCTIONS[self.function](context, instance)


class Wheel(Environment):
    """The wheel of Riquelme, Tucker and Snoek, on which greedy play fails.

    The context is uniform in the unit disc. Arm 0 pays 1.2 and the other four pay 1, except that outside the radius
    `delta` the arm that owns the context's quadrant pays 50.

    Args:
        delta: the radius. Nearer to 1, the large reward is harder to find.
        noise: the standard deviation of the rewards' normal noise.
        per_arm: gives each arm its own context, with (x, y, 1) in that arm's block.
    """

    delta: float = 0.9
    noise: float = 0.01
    _: dataclasses.KW_ONLY
    per_arm: bool = static(default=False)

    def __post_init__(self) -> None:
        self._number("delta", "[0, 1]")
        self._flag("per_arm")
        self._number("noise", "[0, inf)")

    @property
    def num_arms(self) -> int:
        """Always 5."""
        return 5

    @numerics
    def draw(self, key: Array, instance: None, t: ArrayLike) -> Round:
        context_key, noise_key = jax.random.split(key)
        x, arms = _in_ball(context_key, (), 2), jnp.arange(self.num_arms)
        wins = (jnp.linalg.norm(x) > self.delta) & (arms == 1 + 2 * (x[0] < 0) + (x[1] < 0))
        expected = jnp.where(wins, 50, jnp.where(arms == 0, 1.2, 1.0)).astype(x.dtype)
        context = in_blocks(jnp.append(x, 1), self.num_arms) if self.per_arm else x
        return with_normal_noise(noise_key, context, expected, self.noise)


@numerics
def _in_ball(key: Array, shape: tuple[int, ...], dimension: int) -> Array:
    """Drops two coordinates of a point on a sphere, which leaves a uniform point of the ball."""
    normal = jax.random.normal(key, (*shape, dimension + 2))
    return (normal / jnp.linalg.norm(normal, axis=-1, keepdims=True))[..., :dimension]
