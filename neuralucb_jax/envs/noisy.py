"""Environments like those that bandits meet in practice: the arms share a context, and most of a reward is noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit
from jax.typing import ArrayLike

from neuralucb_jax._core import sizes
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.tracing import numerics
from neuralucb_jax.envs.base import Environment, Round, with_normal_noise


class _NormalContexts(Environment, kw_only=True):
    """The context is standard normal."""

    num_arms: int = static(default=8)
    num_features: int = static(default=10)

    def __post_init__(self) -> None:
        self._count("num_arms")
        self._count("num_features")

    @numerics
    def draw(self, key: Array, instance: Any, t: ArrayLike) -> Round:
        context_key, reward_key = jax.random.split(key)
        return self._round(reward_key, instance, jax.random.normal(context_key, (self.num_features,)))

    def _round(self, key: Array, instance: Any, context: Array) -> Round:
        raise NotImplementedError


class Clicks(_NormalContexts, kw_only=True):
    """Rare clicks. An arm's logit is logit(rate) + 0.4 ε + effect · z, where ε is standard normal for each arm.

    z has variance 1. It is a random linear combination of 8 units tanh(1.5 wᵀx) of the first half of the features, and
    so is nearly linear.

    Args:
        num_arms: the number of arms.
        num_features: the length of the context, which is standard normal.
        rate: the typical probability of a click.
        effect: how much the context matters. At 0 it says nothing, as in an A/B test.
    """

    num_arms: int = static(default=10)
    rate: float = 0.03
    effect: float = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("rate", "(0, 1)")
        self._number("effect", "[0, inf)")

    @numerics
    def init(self, key: Array) -> tuple[Array, Array, Array]:
        inner_key, outer_key, arm_key, sample_key = jax.random.split(key, 4)
        (used, units), arm_spread = self._sizes()
        inner = jax.random.normal(inner_key, (used, units)) / used**0.5
        outer = jax.random.normal(outer_key, (units, self.num_arms))
        sample = self._units(jax.random.normal(sample_key, (sizes.SAMPLE_CONTEXTS, used)) @ inner) @ outer
        scale = self.effect / sample.std(axis=0)
        offset = logit(self.rate) + arm_spread * jax.random.normal(arm_key, (self.num_arms,))
        return inner, outer * scale, offset - scale * sample.mean(axis=0)

    def _sizes(self) -> tuple[tuple[int, int], float]:
        """Returns the number of features used and of hidden units, and the standard deviation of the arms' offsets."""
        return (-(-self.num_features // 2), 8), 0.4

    def _units(self, inputs: Array) -> Array:
        return jnp.tanh(1.5 * inputs)

    def _round(self, key: Array, instance: tuple[Array, ...], context: Array) -> Round:
        inner, outer, offset = instance
        return _clicks(key, context, jax.nn.sigmoid(self._units(context[: len(inner)] @ inner) @ outer + offset))


class CurvedClicks(Clicks, kw_only=True):
    """Rare clicks that no linear model predicts: as `Clicks`, with 0.2 ε, and with z a sum of 3 units |wᵀx|."""

    num_arms: int = static(default=5)
    num_features: int = static(default=8)
    rate: float = 0.05
    effect: float = 0.8

    def _sizes(self) -> tuple[tuple[int, int], float]:
        return (self.num_features, 3), 0.2

    def _units(self, inputs: Array) -> Array:
        return jnp.abs(inputs)


class SharedLinear(_NormalContexts, kw_only=True):
    """Each arm's reward is its own linear function of the context, with a standard deviation near 0.5, plus noise.

    Args:
        num_arms: the number of arms.
        num_features: the length of the context, which is standard normal.
        noise: the standard deviation of the rewards' normal noise.
    """

    noise: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("noise", "[0, inf)")

    def init(self, key: Array) -> Array:
        return jax.random.normal(key, (self.num_features, self.num_arms)) / (2 * self.num_features**0.5)

    def _round(self, key: Array, instance: Array, context: Array) -> Round:
        return with_normal_noise(key, context, context @ instance, self.noise)


class Revenue(_NormalContexts, kw_only=True):
    """The arms are prices from 5 to 50. A visitor willing to pay w buys with probability sigmoid((w − price)/5)/2.

    w is 20 exp(uᵀx/2) for a random unit vector u. A buyer pays the price times a log-normal basket whose mean is 1.

    Args:
        num_arms: the number of prices.
        num_features: the length of the context x, which is standard normal.
    """

    num_features: int = static(default=6)

    def init(self, key: Array) -> Array:
        direction = jax.random.normal(key, (self.num_features,))
        return direction / jnp.linalg.norm(direction)

    def _round(self, key: Array, instance: Array, context: Array) -> Round:
        purchase_key, basket_key = jax.random.split(key)
        prices, willing = jnp.linspace(5, 50, self.num_arms), 20 * jnp.exp(context @ instance / 2)
        sales = _clicks(purchase_key, context, jax.nn.sigmoid((willing - prices) / 5) / 2)
        baskets = jnp.exp(jax.random.normal(basket_key, prices.shape) - 0.5)
        return sales._replace(
            expected_rewards=sales.expected_rewards * prices, rewards=sales.rewards * prices * baskets
        )


class Segments(Environment, kw_only=True):
    """The context is a visitor's segment, one-hot. Each segment and arm has a click rate, uniform from 1% to 9%.

    Args:
        num_arms: the number of arms.
        num_segments: the number of segments.
    """

    num_arms: int = static(default=3)
    num_segments: int = static(default=6)

    def __post_init__(self) -> None:
        self._count("num_arms")
        self._count("num_segments")

    def init(self, key: Array) -> Array:
        return jax.random.uniform(key, (self.num_segments, self.num_arms), minval=0.01, maxval=0.09)

    @numerics
    def draw(self, key: Array, instance: Array, t: ArrayLike) -> Round:
        segment_key, click_key = jax.random.split(key)
        segment = jax.random.randint(segment_key, (), 0, self.num_segments)
        return _clicks(click_key, jax.nn.one_hot(segment, self.num_segments), instance[segment])


def _clicks(key: Array, context: Array, rates: Array) -> Round:
    return Round(context, rates, jax.random.bernoulli(key, rates).astype(rates.dtype), jnp.ones(len(rates), bool))
