"""The diagonal of Z: an approximation whose cost is that of one gradient."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.features import Features
from neuralucb_jax._core.names import saved_as


@saved_as(sums="sums", regularization="regularization")
class DiagonalCovariance(struct.PyTreeNode):
    """Σ g², in the shape of each factor's outer product. λ stays apart, so a discount cannot fade it."""

    sums: tuple[Array, ...]  # [i, j] for each factor
    regularization: Array

    @classmethod
    def create(cls, example: Features, regularization: Array, capacity: int) -> Self:
        """Returns λI."""
        sums = (jnp.zeros((left.shape[-1], right.shape[-1]), example.dtype) for left, right in example.factors)
        return cls(tuple(sums), regularization)

    @property
    def log_det(self) -> Array:
        return jnp.asarray(sum(jnp.sum(jnp.log1p(total / self.regularization)) for total in self.sums))

    def prepare(self, features: Features) -> Features:
        return features

    def variance(self, features: Features) -> Array:
        terms = [
            jnp.sum((left**2 @ (1 / (self.regularization + total))) * right**2, axis=-1)
            for (left, right), total in zip(features.factors, self.sums, strict=True)
        ]
        return sum(terms[1:], terms[0])

    def add(self, features: Features, valid: Array, kept: Array | float) -> Self:
        most = jnp.finfo(features.dtype).max  # an infinite sum could never fade
        sums = tuple(
            jnp.minimum(kept * total + (left[:, 0] ** 2).T @ right[:, 0] ** 2, most)
            for (left, right), total in zip(features.where(valid).factors, self.sums, strict=True)
        )
        return self.replace(sums=sums)

    def scratch(self, features: Features, num_picks: int) -> "_Scratch":
        return _Scratch(self, features)

    def headroom(self) -> None:
        return None


class _Scratch(struct.PyTreeNode):
    covariance: DiagonalCovariance
    features: Features

    def variance(self, row: Array) -> Array:
        return self.covariance.variance(jax.tree.map(lambda side: side[row][None], self.features))[0]

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        return self.replace(covariance=self.covariance.add(self.features.pick(row, arm), valid[None], 1.0))
