"""How the past fades: a row of age a has the weight rateᵃ, where the newest has age 0."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Discount(NamedTuple):
    """A rate that is known only when the program runs, and may be 1."""

    rate: Array

    def weight(self, ages: Array | int) -> Array:
        """Returns the weight of rows of these ages."""
        return self.rate ** jnp.asarray(ages, self.rate.dtype)

    def total(self, count: Array) -> Array:
        """Returns the sum of the newest `count` rows' weights."""
        return jnp.where(self.rate < 1, jnp.expm1(count * jnp.log(self.rate)) / (self.rate - 1), count)

    def quantile(self, share: Array, count: Array) -> Array:
        """Returns the age within which lies this share of the newest `count` rows' weight."""
        log_rate = jnp.log(self.rate)
        return jnp.where(self.rate < 1, jnp.log1p(share * jnp.expm1(count * log_rate)) / log_rate, share * count)


class NoDiscount:
    """A rate that is known to be 1. Its weights are Python numbers, so no code for fading is compiled."""

    def weight(self, ages: Array | int) -> float:
        return 1.0

    def total(self, count: Array) -> Array:
        return count

    def quantile(self, share: Array, count: Array) -> Array:
        return share * count


AnyDiscount = Discount | NoDiscount
