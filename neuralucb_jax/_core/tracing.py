"""How the library's functions are compiled."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from neuralucb_jax._core import host
from neuralucb_jax._core.meshes import on_any_mesh

F = TypeVar("F", bound=Callable[..., Any])

# The arguments that may hold a user's data, by their names.
_FROM_HOST = {
    **dict.fromkeys(("context", "contexts", "reward", "rewards", "mask", "valid", "axes", "shared"), host.quantities),
    "weights": host.quantities,
    **dict.fromkeys(("action", "actions", "num_steps"), host.indices),
}


def numerics(function: F) -> F:
    """Runs `function` under the standard promotion of dtypes and ranks, on which optax and most networks rely."""

    @functools.wraps(function)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return cast(F, scoped)


def exact(target: F) -> F:
    """Gives the highest precision to the matrix products of a function, or of a class's plain methods.

    They default to TF32 on GPUs and bfloat16 on TPUs, which Z does not survive. Networks must be called outside.
    """
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            if inspect.isfunction(member) and not name.startswith("__"):
                setattr(target, name, exact(member))
        return cast(F, target)

    @functools.wraps(target)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return target(*args, **kwargs)

    return cast(F, scoped)


def compiled(function: F, **options: Any) -> F:
    """Jits `function`, tracing it under `numerics`. Its data may also be data frames and 64-bit integers."""
    jitted, names = jax.jit(on_any_mesh(numerics(function)), **options), inspect.signature(function).parameters
    places = [(place, name, _FROM_HOST[name]) for place, name in enumerate(names) if name in _FROM_HOST]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for place, name, convert in places:
            value = args[place] if place < len(args) else kwargs.get(name)
            if host.is_plainly_fit(value):
                continue  # this is on the path of every call, so the usual inputs skip even `convert`
            if place < len(args):
                args = (*args[:place], convert(value), *args[place + 1 :])
            else:
                kwargs[name] = convert(value)
        return jitted(*args, **kwargs)

    return cast(F, call)
