"""What an agent asks of Z = λI + Σ g gᵀ, however it is stored."""

from typing import Protocol, Self

import jax.numpy as jnp
from jax import Array

from neuralucb_jax.widths.features import Features


class Scratch(Protocol):
    """Z as seen by a fixed list of candidates, into which picks can be counted without touching the real one."""

    def variance(self, row: Array) -> Array:
        """Returns gᵀZ⁻¹g for the arms of one row: [arms]."""

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        """Adds one candidate to Z if `valid`. The slots 0, 1, … are each used once, in order."""


class Covariance(Protocol):
    """Z⁻¹ in one of its forms."""

    @property
    def regularization(self) -> Array:
        """λ."""

    @property
    def log_det(self) -> Array:
        """log(det Z / det λI)."""

    def prepare(self, features: Features) -> Features:
        """Does the work on `features` that the methods below share. They take only features prepared by this Z."""

    def variance(self, features: Features) -> Array:
        """Returns gᵀZ⁻¹g: [rows, arms]."""

    def add(self, features: Features, valid: Array, discount: Array | None) -> Self:
        """Adds the `valid` [rows] among `features` [rows, 1], in order. A `discount` of None is a static 1."""

    def scratch(self, features: Features, num_picks: int) -> Scratch:
        """Prepares to count up to `num_picks` of the candidates `features`."""

    def headroom(self) -> Array | None:
        """Returns how many rows can be added before some are forgotten, or None if none ever is."""


class Ridge(Covariance, Protocol):
    """A covariance that can also keep the ridge regression of rewards on its features."""

    def init_weights(self) -> Array:
        """Returns the regression's weights before any data."""

    def predict(self, weights: Array, features: Features) -> Array:
        """Returns μ̂ᵀg: [rows, arms]."""

    def regress(
        self, weights: Array, features: Features, rewards: Array, valid: Array, discount: Array | None
    ) -> tuple[Self, Array]:
        """Does `add`, and moves the weights to μ̂ = Z⁻¹ Σ r g."""


def faded(features: Features, valid: Array, discount: Array) -> tuple[Array, Features, Array]:
    """Applies a batch's discounts.

    Returns the share of the past that is left, the batch's own vectors faded by the rows after them, and the factor
    [rows] that did so, which their rewards need too.
    """
    total = jnp.sum(valid)
    factors = jnp.sqrt(discount ** (total - jnp.cumsum(valid)).astype(discount.dtype))
    return discount ** total.astype(discount.dtype), features.scaled(factors), factors
