"""Control flow that stays cheap under `vmap` and on accelerators, and whose types hold inside a `shard_map`.

A CPU tests a loop's condition at no cost, but an accelerator has to wait for the host each time. So within
`fixed_lengths`, an accelerator runs a loop's `most` iterations every time, and the extra ones must change nothing.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from neuralucb_jax._core.forward import forward_only
from neuralucb_jax._core.meshes import varying

T = TypeVar("T")

_ARE_FIXED = contextvars.ContextVar("are_fixed", default=False)


@contextlib.contextmanager
def fixed_lengths(are_fixed: bool) -> Iterator[None]:
    """Says whether the loops that are traced within it have fixed lengths on an accelerator."""
    token = _ARE_FIXED.set(are_fixed)
    try:
        yield
    finally:
        _ARE_FIXED.reset(token)


def fori_loop(count: Array | int, step: Callable[[Array, T], T], value: T, most: int | None = None) -> T:
    """Applies `step(i, value)` for i from 0 to `count` − 1. Given `most`, later steps must change nothing."""
    if isinstance(count, int):
        return lax.fori_loop(0, count, lambda i, value: varying(step(i, value)), varying(value))
    start = jnp.zeros((), count.dtype), value
    result = while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(*c)), start, most)[1]
    leaves, structure = jax.tree.flatten(result)
    changed = [i for i, old in enumerate(jax.tree.leaves(value)) if leaves[i] is not old]
    guarded = dict(zip(changed, forward_only([leaves[i] for i in changed]), strict=True))
    return jax.tree.unflatten(structure, [guarded.get(i, leaf) for i, leaf in enumerate(leaves)])


def while_loop(condition: Callable[[T], Array], step: Callable[[T], T], value: T, most: int | None = None) -> T:
    """Does `lax.while_loop`. Given `most`, a step must change nothing once the condition is false."""
    if most is None or not _ARE_FIXED.get():
        return lax.while_loop(condition, lambda value: varying(step(value)), varying(value))

    def goes_on(carry: tuple[Array, T]) -> Array:
        return _by_platform(condition(carry[1]), carry[0] < most)

    return while_loop(goes_on, lambda carry: (carry[0] + 1, step(carry[1])), (jnp.int32(0), value))[1]


def _by_platform(on_cpu: Array, elsewhere: Array) -> Array:
    """Picks one of two booleans by the platform. Unlike `lax.platform_dependent`, it leaves no branch behind."""
    return _choice.bind(*varying((on_cpu, elsewhere)))


_choice = Primitive("by_platform")
_choice.def_impl(lambda on_cpu, elsewhere: on_cpu)  # without jit, the host tests every condition anyway
_choice.def_abstract_eval(lambda on_cpu, elsewhere: elsewhere)
batching.defbroadcasting(_choice)
mlir.register_lowering(_choice, lambda context, on_cpu, elsewhere: [on_cpu], platform="cpu")
mlir.register_lowering(_choice, lambda context, on_cpu, elsewhere: [elsewhere])


def scan(step: Callable[[T, Any], tuple[T, Any]], value: T, inputs: Any) -> tuple[T, Any]:
    """Does `lax.scan`."""
    return lax.scan(lambda value, x: varying(step(value, x)), varying(value), inputs)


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


def repeat(times: Array | bool, step: Callable[[Array, T], T], value: T, most: int | None = None) -> T:
    """Applies `step(i, value)` for i < `times`, which may be a boolean, and is at most `most` if that is given.

    Under `vmap`, `lax.cond` would run its branch every time. This runs it only while some member needs it.
    Work that depends on nothing in `value` may still be moved out of the loop, so pass the step's inputs through it.
    """
    if times is False:
        return value
    times = jnp.asarray(times, jnp.int32)

    def body(i: Array, old: T) -> T:
        # Tied to i, no part of the step can be hoisted out of the loop, where it would run even for 0 times.
        _, tied = lax.optimization_barrier((i, old))
        is_due = _by_platform(_is_due(i, times), i < times) if most and _ARE_FIXED.get() else _is_due(i, times)
        return jax.tree.map(lambda a, b, c: c if a is b else jnp.where(is_due, a, c), step(i, tied), tied, old)

    return fori_loop(batch_max(times), body, value, most)


def map_drawing(key: Array, function: Callable[[Any], T], inputs: Any) -> T:
    """Maps a `function` that draws from keys like `key` over the first axis of `inputs`, with each result as if alone.

    Under `vmap`, the "rbg" implementations draw for the whole batch from its first key, so they need a loop.
    """
    return lax.map(function, inputs) if "rbg" in str(jax.random.key_impl(key)) else jax.vmap(function)(inputs)
