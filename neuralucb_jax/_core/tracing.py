"""How the library's functions are compiled, and control flow that stays cheap under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.settings import as_numbers, is_frame

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def numerics(function: F) -> F:
    """Runs `function` under the library's arithmetic, whatever the caller has configured.

    Products default to TF32 on GPUs and bfloat16 on TPUs, which Z does not survive. Promotion is the standard
    one because optax and most networks rely on it.
    """

    @functools.wraps(function)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return function(*args, **kwargs)

    return cast(F, scoped)


def compiled(function: F, **options: Any) -> F:
    """Jits `function`, tracing it under `numerics`. It also takes the rows and frames of pandas and its kin."""
    jitted = jax.jit(numerics(function), **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return jitted(*args, **kwargs)
        except TypeError:  # looking first would slow down every call
            if not any(map(is_frame, (*args, *kwargs.values()))):
                raise
        return jitted(*map(_from_frame, args), **{name: _from_frame(value) for name, value in kwargs.items()})

    return cast(F, call)


def _from_frame(value: Any) -> Any:
    return as_numbers(f"A {type(value).__name__}", value) if is_frame(value) else value


@jax.custom_batching.custom_vmap
def batch_max(count: Array) -> Array:
    """Returns `count`, or under `vmap` its maximum over the batch.

    A loop on a batched condition selects its whole carry at every step. On this unbatched one it does not.
    """
    return count


@batch_max.def_vmap
def _batch_max_rule(axis_size: int, in_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(count, axis=0) if in_batched[0] else count), False


def tree_where(condition: Array, new: T, old: T) -> T:
    """Picks one of two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def repeat(times: Array, step: Callable[[Array, T], T], value: T) -> T:
    """Applies `step(i, value)` for i < `times`, which may be a boolean.

    Under `vmap`, `lax.cond` would run its branch every time. This runs it only while some member needs it.
    """
    times = jnp.asarray(times, jnp.int32)

    def body(i: Array, old: T) -> T:
        # Tied to i, no part of the step can be hoisted out of the loop, where it would run even for 0 times.
        _, tied = jax.lax.optimization_barrier((i, old))
        return jax.tree.map(lambda a, b, c: c if a is b else jnp.where(i < times, a, c), step(i, tied), tied, old)

    return jax.lax.fori_loop(jnp.int32(0), batch_max(times), body, value)


def all_finite(tree: Any) -> Array:
    """Says whether no leaf holds a NaN or an infinity."""
    return functools.reduce(jnp.logical_and, [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], jnp.bool(1))


def cast_floats(tree: T, dtype: Any) -> T:
    """Gives every floating leaf one dtype, and takes the weak type off it."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else x, tree)


def num_bytes(tree: Any) -> int:
    """Adds up the sizes of a pytree of arrays or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
