"""Stands in for a large exact Z over the rounds between two trainings, so that those read and write it only once.

θ stands still in them, so one product gives gᵀZ⁻¹g′ for every pair of their vectors. The rounds are played among those
numbers, and their picks then enter Z as one block.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.trees import put
from neuralucb_jax.covariances.base import Covariance, covariances_in
from neuralucb_jax.covariances.dual import Dual
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.covariances.full import Full


def is_worth_deferring(z: Covariance) -> bool:
    """Says whether Z is one of the library's exact forms, and so large that a pass over it costs more than a round."""
    return type(z) is Dual or (type(z) is Full and len(z.root) == 1 and z.root.size > sizes.LARGEST_UNDEFERRED)


def are_current(covariances: Any) -> Any:
    """Says whether each `Deferred` in a pytree can still answer for its Z."""
    return jnp.all(jnp.array([~z.is_stale for z in covariances_in(covariances) if isinstance(z, Deferred)], bool))


class Deferred(Covariance):
    """Z among c vectors, which are the arms of some rounds. A g's `whitened` gives it as a multiple of one of them."""

    z: Any = None
    vectors: Any = None  # [rounds, arms], prepared by `z`
    inner: Any = None  # [c, c], gᵀZ⁻¹g′ before any pick
    factor: Any = None  # [rounds, c]. The picks have taken factorᵀ factor from `inner`
    variances: Any = None  # [c], the diagonal of what is left
    picks: Any = None  # [rounds, c]
    count: Any = None
    growth: Any = None  # of log det
    kept: Any = None  # the share to which a discount has asked Z to fade, or None
    is_stale: Any = None  # Z must forget or fade, or `variances` has lost its digits, so no more rounds may be played

    @classmethod
    def of(cls, z: Full | Dual, features: Features) -> tuple[Self, Features]:
        """Returns the stand-in for Z, and the `features` [rounds, arms] as it takes them."""
        (rounds, arms), vectors, dtype = features.shape, z.prepare(features), features.dtype
        inner, zeros = z.inner_products(vectors), jnp.zeros((rounds, rounds * arms), dtype)
        variances, inner = z.variance(vectors).ravel(), jnp.where(jnp.isfinite(inner), inner, 0)
        start = jnp.int32(0), jnp.zeros((), dtype), jnp.ones((), dtype), jnp.bool(False)
        deferred = cls(z, vectors, inner, zeros, variances, zeros, *start, regularization=z.regularization)
        return deferred, features.replace(whitened=np.eye(rounds * arms, dtype=dtype).reshape(rounds, arms, -1))

    @property
    def log_det(self) -> Array:
        return self.z.log_det + self.growth

    def variance(self, features: Features) -> Array:
        return jnp.sum(jnp.where(features.whitened != 0, jnp.maximum(self.variances, 0), 0), axis=-1)

    def add_if(self, features: Features, valid: Array) -> Self:
        pick, first = jnp.where(valid, features.whitened[0, 0], 0), jnp.diagonal(self.inner)
        column = pick @ self.inner - (self.factor @ pick) @ self.factor
        variance = jnp.maximum(column @ pick, 0)
        row = column * lax.rsqrt(1 + variance)
        variances, arms = self.variances - row**2, self.vectors.shape[1]
        is_to_come = jnp.arange(len(pick)) // arms > jnp.argmax(pick) // arms
        is_stale = jnp.any(is_to_come & (variances < sizes.LEAST_UNCANCELLED * first))
        is_stale |= isinstance(self.z, Dual) and self.z.count + self.count >= self.z.capacity
        # The rows that `faded` is to fade must not include this one.
        factor, picks = put((self.factor, self.picks), self.count, (row, pick * lax.rsqrt(self.kept)))
        return self.replace(
            factor=factor,
            variances=variances,
            picks=picks,
            count=self.count + valid,
            growth=self.growth + jnp.log1p(variance),
            is_stale=self.is_stale | (valid & is_stale),
        )

    def faded(self, kept: Array) -> Self:
        return self.replace(kept=self.kept * kept, is_stale=self.is_stale | (kept < 1))

    def settled(self, may_fade: bool) -> Covariance:
        """Returns Z with the picks in it."""
        rounds, arms = jnp.divmod(jnp.argmax(self.picks, axis=1), self.vectors.shape[1])
        picked = jax.tree.map(lambda x: x[rounds, arms % x.shape[1]][:, None], self.vectors)
        z = self.z.add_rows(picked.scaled(jnp.max(self.picks, axis=1)), jnp.arange(len(rounds)) < self.count)
        return z.faded(self.kept) if may_fade else z
