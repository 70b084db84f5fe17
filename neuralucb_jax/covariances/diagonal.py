"""An approximation of Z by its diagonal."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import add_up, compensated_add
from neuralucb_jax.covariances.base import Covariance
from neuralucb_jax.covariances.features import Features


@saved_as(sums="sums", residues="residues", regularization="regularization")
class Diagonal(Covariance):
    """The diagonal of Z alone, which costs as much as one gradient."""

    sums: Any = None  # Σ g², as [i, j] for each factor. λ stays apart, so a discount cannot fade it
    residues: Any = None  # of their compensated summation

    def init(self, example: Features) -> Self:
        shapes = [(left.shape[-1], right.shape[-1]) for left, right in example.expanded().factors]
        sums, residues = (tuple(jnp.zeros(shape, example.dtype) for shape in shapes) for _ in range(2))
        return self.replace(sums=sums, residues=residues)

    @property
    def log_det(self) -> Array:
        return jnp.asarray(sum(jnp.sum(jnp.log1p(total / self.regularization)) for total in self.sums))

    def prepare(self, features: Features) -> Features:
        return features.expanded()

    def variance(self, features: Features) -> Array:
        return add_up(
            jnp.sum((left**2 @ (1 / (self.regularization + total))) * right**2, axis=-1)
            for (left, right), total in zip(features.factors, self.sums, strict=True)
        )

    def add(self, features: Features) -> Self:
        return self._plus(features)

    def add_rows(self, features: Features, valid: Array) -> Self:
        return self._plus(features.where(valid))

    def _plus(self, features: Features) -> Self:
        squares = (left[:, 0].T ** 2 @ right[:, 0] ** 2 for left, right in features.factors)
        added = [compensated_add(*part) for part in zip(self.sums, self.residues, squares, strict=True)]
        most = jnp.finfo(features.dtype).max  # an infinite sum could never fade
        sums = tuple(jnp.minimum(total, most) for total, _ in added)
        residues = tuple(jnp.where(total < most, residue, 0) for total, residue in added)
        return self.replace(sums=sums, residues=residues)

    def faded(self, kept: Array) -> Self:
        sums, residues = jax.tree.map(lambda x: kept * x, (self.sums, self.residues))
        return self.replace(sums=sums, residues=residues)

    def with_arms(self, change: ArmChange, like: Self) -> Self:
        return change.resized(self, like, 0)
