"""The diagonal of Z: an approximation whose cost is that of one gradient."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import add_up, compensated_add
from neuralucb_jax._core.tracing import exact
from neuralucb_jax.covariances.features import Features


@exact
@saved_as(sums="sums", residues="residues", regularization="regularization")
class DiagonalCovariance(struct.PyTreeNode):
    """Σ g², in the shape of each factor's outer product. λ stays apart, so a discount cannot fade it."""

    sums: tuple[Array, ...]  # [i, j] for each factor
    residues: tuple[Array, ...]  # of their compensated summation
    regularization: Array

    @classmethod
    def create(cls, example: Features, regularization: Array) -> Self:
        """Returns λI."""
        shapes = [(left.shape[-1], right.shape[-1]) for left, right in example.factors]
        sums, residues = (tuple(jnp.zeros(shape, example.dtype) for shape in shapes) for _ in range(2))
        return cls(sums, residues, regularization)

    @property
    def log_det(self) -> Array:
        return jnp.asarray(sum(jnp.sum(jnp.log1p(total / self.regularization)) for total in self.sums))

    def prepare(self, features: Features) -> Features:
        return features

    def variance(self, features: Features) -> Array:
        return add_up(
            jnp.sum((left**2 @ (1 / (self.regularization + total))) * right**2, axis=-1)
            for (left, right), total in zip(features.factors, self.sums, strict=True)
        )

    def add(self, features: Features, valid: Array) -> Self:
        squares = (jnp.outer(left[0, 0] ** 2, right[0, 0] ** 2) for left, right in features.where(valid).factors)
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
