"""An order of the rows of a table that is random, and drawn anew for each pass."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import scan


def draw_order(key: Array) -> Array:
    """Returns the random bits that fix the order of every pass."""
    return jax.random.bits(key, (sizes.SHUFFLE_STEPS, 2), jnp.uint32)


def shuffled_row(secrets: Array, t: ArrayLike, num_rows: ArrayLike) -> Array:
    """Returns the row for round t by the swap-or-not shuffle, which needs no table of the rows and no sort."""
    size, t = jnp.uint32(num_rows), jnp.asarray(t).astype(jnp.uint32)
    salt = _scramble(t // size)

    def swap_or_not(row: Array, secret: Array) -> tuple[Array, None]:
        pivot = _scramble(secret[0] ^ salt) % size
        partner = jnp.where(pivot < row, pivot + size, pivot) - row
        return jnp.where(_scramble(jnp.maximum(row, partner) ^ secret[1] ^ salt) >> 31, partner, row), None

    return scan(swap_or_not, t % size, secrets)[0]


def _scramble(x: Array) -> Array:
    """MurmurHash3's finaliser. It fuses into the surrounding arithmetic, which a `jax.random` call does not."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
