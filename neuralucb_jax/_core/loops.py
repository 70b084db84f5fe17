"""Control flow that stays cheap under `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def batch_max(count: Array) -> Array:
    """Returns `count`, or under `vmap` its maximum over the batch.

    A loop on a batched condition selects its whole carry at every step. On this unbatched one it does not.
    """
    return count


@batch_max.def_vmap
def _batch_max_rule(axis_size: int, in_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(count, axis=0) if in_batched[0] else count), False


def repeat(times: Array | bool, step: Callable[[Array, T], T], value: T) -> T:
    """Applies `step(i, value)` for i < `times`, which may be a boolean.

    Under `vmap`, `lax.cond` would run its branch every time. This runs it only while some member needs it.
    """
    if times is False:
        return value
    times = jnp.asarray(times, jnp.int32)

    def body(i: Array, old: T) -> T:
        # Tied to i, no part of the step can be hoisted out of the loop, where it would run even for 0 times.
        _, tied = jax.lax.optimization_barrier((i, old))
        return jax.tree.map(lambda a, b, c: c if a is b else jnp.where(i < times, a, c), step(i, tied), tied, old)

    return jax.lax.fori_loop(jnp.int32(0), batch_max(times), body, value)
