"""Brings each kind of network to one form: `init(key, context) -> params` and `apply(params, context)`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
from jax import Array


class Functions(NamedTuple):
    """A network as two pure functions."""

    init: Callable[[Array, Array], Any]
    apply: Callable[[Any, Array], Array]


def check_network(network: Any) -> None:
    """Refuses what is none of the three kinds."""
    is_pair = isinstance(network, tuple) and len(network) == 2 and all(map(callable, network))
    is_class = isinstance(network, type) and issubclass(network, nn.Module)
    is_nnx_instance = not isinstance(network, type) and any("flax.nnx" in c.__module__ for c in type(network).__mro__)
    if is_class or is_nnx_instance or not (is_pair or callable(network)):
        raise ValueError(
            "network must be a Linen module such as MLP(), a function from nnx.Rngs to an NNX module, or an "
            f"(init, apply) pair, but it is {network if is_class else type(network)}."
        )
    try:
        hash(network)
    except TypeError as error:
        raise ValueError("network must be hashable. Give its fields as tuples, not lists or arrays.") from error


def as_functions(network: Any) -> Functions:
    """Wraps a Linen module, an NNX factory or an `(init, apply)` pair."""
    if isinstance(network, nn.Module):
        return _from_linen(network)
    return Functions(*network) if isinstance(network, tuple) else _from_nnx(network)


def _stateful(what: str) -> ValueError:
    return ValueError(
        f"The network uses {what}, but a prediction must depend on the parameters and the context alone. "
        "Use LayerNorm in place of BatchNorm, and make Dropout deterministic or leave it out."
    )


def _from_linen(module: nn.Module) -> Functions:
    def init(key: Array, context: Array) -> Any:
        variables = module.init(key, context)
        if others := sorted(variables.keys() - {"params"}):
            raise _stateful(f"the variables {others}")
        return variables

    def apply(params: Any, context: Array) -> Array:
        try:
            return module.apply(params, context)  # type: ignore[return-value]
        except flax.errors.InvalidRngError as error:
            raise _stateful("random numbers") from error

    return Functions(init, apply)


def _from_nnx(factory: Callable[..., Any]) -> Functions:
    from flax import nnx  # slow to import, and most programs do not need it

    def build(key: Array) -> Any:
        by_keyword = "rngs" in inspect.signature(factory).parameters
        return factory(rngs=nnx.Rngs(key)) if by_keyword else factory(nnx.Rngs(key))

    def init(key: Array, context: Array) -> Any:
        _, params, *rest = nnx.split(build(key), nnx.Param, ...)
        if jax.tree.leaves(rest):
            raise _stateful("variables that are not nnx.Param, such as batch statistics or random streams")
        return nnx.to_pure_dict(params)

    def apply(params: Any, context: Array) -> Array:
        module = build(jax.random.key(0))  # only its structure is used, so the compiler drops its initialisation
        nnx.update(module, params)
        return module(context)

    return Functions(init, apply)
