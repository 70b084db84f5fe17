"""How the library's functions are compiled."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from neuralucb_jax._core.settings import as_numbers, is_frame

F = TypeVar("F", bound=Callable[..., Any])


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
