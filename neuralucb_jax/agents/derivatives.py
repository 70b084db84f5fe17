"""Makes functions of an agent's bounds differentiable in reverse mode, whichever form Z has."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree


def differentiable(function: Callable[[Any, Any], Array], fixed: Any, context: Any, keeps_rows: bool) -> Array:
    """Returns `function(fixed, context)`, where `fixed` is a pytree that holds a state.

    A Z that `keeps_rows` has loops that stop at its last row, and JAX cannot run such loops backward. There, the
    derivative with respect to the context is found in forward mode, at the cost of a pass for each of its numbers.
    """
    if not keeps_rows:
        return function(fixed, context)

    @jax.custom_jvp
    def nothing(value: Array, fixed: Any, context: Any) -> Array:
        return jnp.zeros_like(value)

    @nothing.defjvp
    def slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value, fixed, context = primals
        numbers, unravel = ravel_pytree(_floats(context))

        def at(numbers: Array) -> Array:
            return function(
                fixed, jax.tree.map(lambda old, new: old if new is None else new, context, unravel(numbers))
            )

        return jnp.zeros_like(value), jax.jacfwd(at)(numbers) @ ravel_pytree(_floats(tangents[2]))[0]

    value = function(fixed, lax.stop_gradient(context))
    return value + nothing(*lax.stop_gradient((value, fixed)), context)


def _floats(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)
