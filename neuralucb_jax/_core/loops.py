"""Control flow that stays cheap under `vmap`, and whose types hold inside a `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from neuralucb_jax._core.meshes import varying

T = TypeVar("T")


def fori_loop(count: Array | int, step: Callable[[Array, T], T], value: T) -> T:
    """Applies `step(i, value)` for i from 0 to `count` − 1."""
    start = 0 if isinstance(count, int) else jnp.zeros((), count.dtype)
    return lax.fori_loop(start, count, lambda i, value: varying(step(i, value)), varying(value))


def while_loop(condition: Callable[[T], Array], step: Callable[[T], T], value: T) -> T:
    """Does `lax.while_loop`."""
    return lax.while_loop(condition, lambda value: varying(step(value)), varying(value))


def scan(step: Callable[[T, Any], tuple[T, Any]], value: T, inputs: Any) -> tuple[T, Any]:
    """Does `lax.scan`."""
    return lax.scan(lambda value, x: varying(step(value, x)), varying(value), inputs)


def scan_pieces(step: Callable[[T, Any], tuple[T, Any]], value: T, rows: Any, most: int) -> tuple[T, Any]:
    """Scans over equal pieces of up to `most` rows, and joins their results. The last piece is padded with zeros."""
    count = len(jax.tree.leaves(rows)[0])
    if (pieces := -(-count // most)) == 1:
        return step(value, rows)

    def split(x: Array) -> Array:
        padding = jnp.zeros((-count % pieces, *x.shape[1:]), x.dtype)
        return jnp.concatenate([x, padding]).reshape(pieces, -(-count // pieces), *x.shape[1:])

    value, results = scan(step, value, jax.tree.map(split, rows))
    return value, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)


def map_rows(function: Callable[..., T], *rows: Any) -> T:
    """Applies a function that takes and returns arrays [1, ...] to any number of rows."""
    if len(jax.tree.leaves(rows)[0]) == 1:
        return function(*rows)
    return jax.tree.map(lambda x: x[:, 0], jax.vmap(function)(*jax.tree.map(lambda x: x[:, None], rows)))


@jax.custom_batching.custom_vmap
def batch_max(count: Array) -> Array:
    """Returns `count`, or under `vmap` its maximum over the batch.

    A loop on a batched condition selects its whole carry at every step. On this unbatched one it does not.
    """
    return count


@batch_max.def_vmap
def _batch_max_rule(axis_size: int, in_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(count, axis=0) if in_batched[0] else count), False


@jax.custom_batching.custom_vmap
def _is_due(turn: Array, times: Array) -> Array:
    """Returns `turn` < `times` within a loop that runs `batch_max(times)` times.

    Without `vmap` that is a constant, so the compiler drops the selection, which would read every changed array whole.
    """
    return jnp.bool(True)


@_is_due.def_vmap
def _is_due_rule(axis_size: int, in_batched: list[bool], turn: Array, times: Array) -> tuple[Array, bool]:
    if not any(in_batched):
        return _is_due(turn, times), False
    return turn < times, True


def repeat(times: Array | bool, step: Callable[[Array, T], T], value: T) -> T:
    """Applies `step(i, value)` for i < `times`, which may be a boolean.

    Under `vmap`, `lax.cond` would run its branch every time. This runs it only while some member needs it.
    Work that depends on nothing in `value` may still be moved out of the loop, so pass the step's inputs through it.
    """
    if times is False:
        return value
    times = jnp.asarray(times, jnp.int32)

    def body(i: Array, old: T) -> T:
        # Tied to i, no part of the step can be hoisted out of the loop, where it would run even for 0 times.
        _, tied = lax.optimization_barrier((i, old))
        is_due = _is_due(i, times)
        return jax.tree.map(lambda a, b, c: c if a is b else jnp.where(is_due, a, c), step(i, tied), tied, old)

    return fori_loop(batch_max(times), body, value)


def map_drawing(key: Array, function: Callable[[Any], T], inputs: Any) -> T:
    """Maps a `function` that draws from keys like `key` over the first axis of `inputs`, with each result as if alone.

    Under `vmap`, the "rbg" implementations draw for the whole batch from its first key, so they need a loop.
    """
    return lax.map(function, inputs) if "rbg" in str(jax.random.key_impl(key)) else jax.vmap(function)(inputs)
