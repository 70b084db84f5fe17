"""Gives a clear error where JAX cannot differentiate in reverse mode."""

from typing import Any, NoReturn

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "jax.grad cannot pass through an agent's learning, whose loops have no fixed length. Put jax.lax.stop_gradient "
        "around what you pass to update, or use forward mode, such as jax.jacfwd. The mean and the bonus of select, "
        "and uncertainty, have gradients. With a kernel or a dual Z, only uncertainty has, for the context."
    )


# The identity on tangents, which has no transpose.
_tangent = Primitive("forward_only")
_tangent.def_impl(lambda x: x)
_tangent.def_abstract_eval(lambda x: x)
ad.deflinear2(_tangent, _refuse)
batching.defvectorized(_tangent)
mlir.register_lowering(_tangent, lambda context, x: [x])


@jax.custom_jvp
def forward_only(arrays: list[Array]) -> list[Array]:
    """Returns the arrays as they are. A gradient that reaches them raises a `ValueError`."""
    return arrays


def _forward(primals: Any, tangents: Any) -> Any:
    return primals[0], [
        x if isinstance(x, jax.custom_derivatives.SymbolicZero) else _tangent.bind(x) for x in tangents[0]
    ]


forward_only.defjvp(_forward, symbolic_zeros=True)
