"""What an agent asks of Z = λI + Σ g gᵀ, however it is stored."""

from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax.covariances.features import Features


class Covariance(Protocol):
    """Z⁻¹ in one of its forms: a pytree of arrays, with pure methods."""

    @property
    def regularization(self) -> Array:
        """λ."""

    @property
    def log_det(self) -> Array:
        """log(det Z / det λI)."""

    def prepare(self, features: Features) -> Features:
        """Does the work on `features` that the next two methods share. They take only features prepared by this Z."""

    def variance(self, features: Features) -> Array:
        """Returns gᵀZ⁻¹g: [rows, arms]."""

    def add(self, features: Features, valid: Array) -> Self:
        """Returns Z + g gᵀ for one vector [1, 1] if it is `valid`, and otherwise Z."""

    def faded(self, kept: Array) -> Self:
        """Fades Σ g gᵀ to the share `kept`."""

    def with_arms(self, change: ArmChange, like: Self) -> Self:
        """Returns Z in the shapes of `like`. The widths of the arms that stay do not move, and a new one's is λI's."""


@jax.custom_jvp
def deviation(variance: Array) -> Array:
    """Returns the square root, whose derivative at 0 is taken to be 0."""
    return jnp.sqrt(variance)


deviation.defjvps(lambda change, root, variance: change * jnp.where(root > 0, 0.5 / root, 0))
