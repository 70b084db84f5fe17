"""Lets the library's functions run inside a caller's `shard_map`, and on arrays whose mesh has explicit axes."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_VARYING: contextvars.ContextVar[frozenset[Any]] = contextvars.ContextVar("varying", default=frozenset())


def varying(tree: T) -> T:
    """Marks arrays as differing between the devices of a `shard_map`, wherever an argument of the call does.

    `shard_map` wants a loop's carry to have that type from the start. It also sums over the devices any gradient with
    respect to an array that lacks it, which would mix their agents.
    """
    if not (axes := _VARYING.get()):
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying"), tree)


def on_any_mesh(function: F) -> F:
    """Wraps a function that is written for one device. Arguments that are not being traced are left as they are."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

        def run(traced: dict[int, Any]) -> Any:
            traced = varying(traced)
            args, kwargs = jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
            return function(*args, **kwargs)

        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in traced.values())]
        token = _VARYING.set(frozenset().union(*map(_varying_axes, traced.values())))
        try:
            if not (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)):
                return run(traced)
            # The compiler decides how the work is split, and every device gets the whole result.
            with jax.sharding.use_abstract_mesh(mesh):
                whole = NamedSharding(mesh, PartitionSpec())
                return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=whole)(traced)
        finally:
            _VARYING.reset(token)

    return cast(F, call)


def _varying_axes(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying
