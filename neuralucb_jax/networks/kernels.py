"""Kernels between two contexts."""

import jax.numpy as jnp
from jax import Array


def rbf(x: Array, y: Array, length_scale: Array | float) -> Array:
    """Returns exp(−|x − y|²/(2ℓ²))."""
    return jnp.exp(-jnp.sum(((x - y) / length_scale) ** 2) / 2)


def ntk(x: Array, y: Array, depth: int, mirrored: bool = False) -> Array:
    """Returns the infinite-width neural tangent kernel H of a ReLU network without biases, or H̃ᴸ if `mirrored`."""
    tiny = jnp.finfo(x.dtype).tiny
    norm_x, norm_y = jnp.linalg.norm(x), jnp.linalg.norm(y)
    # The recursion keeps |x||y| as its scale, so it can run on the angle alone. arccos would lose half the digits
    # near 0, so the angle comes from the chord, 2 sin(φ/2).
    chord = jnp.linalg.norm(x / jnp.maximum(norm_x, tiny) - y / jnp.maximum(norm_y, tiny))
    gap = jnp.minimum(chord**2 / 2, 2)  # 1 − Σ
    tangent = 1 - gap
    for _ in range(depth - 1):
        angle = 2 * jnp.arcsin(jnp.sqrt(gap / 2))
        gap = jnp.clip(gap + (angle * jnp.cos(angle) - jnp.sin(angle)) / jnp.pi, 0, 2)
        tangent = tangent * (1 - angle / jnp.pi) + 1 - gap
    return norm_x * norm_y * (tangent if mirrored else (tangent + 1 - gap) / 2)
