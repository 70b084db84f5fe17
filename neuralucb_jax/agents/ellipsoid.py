"""The optimistic choice over the unit ball, as a trust-region problem."""

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import fori_loop


def most_optimistic(mean: Array, spread: Array) -> Array:
    """Returns the unit vector u [n] that maximises mean·u + |spread @ u|.

    That maximum is the length of the longest y = mean + spreadᵀw with |w| ≤ 1, and u is its direction. Along the
    singular vectors, w_i = s_i b_i / (shift + s_1² − s_i²), for the shift ≥ 0 that gives w the length 1.
    """
    size = len(mean)
    padded = jnp.pad(spread, ((0, max(size - len(spread), 0)), (0, 0)))
    _, s, basis = jnp.linalg.svd(padded, full_matrices=False)
    unit = jnp.maximum(jnp.maximum(s[0], jnp.max(jnp.abs(mean))), jnp.finfo(mean.dtype).tiny)
    s, b = s / unit, basis @ mean / unit

    def w_at(log_shift: Array) -> Array:
        return s * b / (jnp.exp(log_shift) + (s[0] - s) * (s[0] + s))

    def bisect(_: Array, ends: Array) -> Array:
        middle = jnp.mean(ends)
        return jnp.where(jnp.sum(w_at(middle) ** 2) > 1, ends.at[0].set(middle), ends.at[1].set(middle))

    ends = jnp.array([sizes.LEAST_LOG_MULTIPLIER, jnp.log(size) + 1], mean.dtype)
    w = w_at(fori_loop(sizes.BISECTIONS, bisect, ends)[1])
    # Where b has nothing along the widest direction, no shift makes w long enough, and that direction takes the rest.
    w = w.at[0].set(jnp.copysign(jnp.sqrt(jnp.maximum(1 - jnp.sum(w[1:] ** 2), 0)), b[0]))
    y = b + s * w
    return jnp.where(jnp.any(y != 0), y / jnp.linalg.norm(y), jnp.eye(size, dtype=y.dtype)[0]) @ basis
