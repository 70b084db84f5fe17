"""Brings each kind of network to one form: `init(key, context) -> variables` and `apply(variables, context)`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
from jax import Array


class Functions(NamedTuple):
    """A network as two pure functions."""

    init: Callable[[Array, Any], Any]
    apply: Callable[[Any, Any], Array]
    is_constant: Callable[[str], bool] = lambda path: False  # marks the variables that are no parameters
    as_dict: Callable[[Any], Any] = lambda variables: variables  # from the framework's own container


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """Returns the leaves in order, under paths such as "params/head/kernel"."""
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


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


def _from_linen(module: nn.Module) -> Functions:
    def apply(variables: Any, context: Any) -> Array:
        try:
            return module.apply(variables, context)  # type: ignore[return-value]
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            does = "draws random numbers" if isinstance(error, flax.errors.InvalidRngError) else "changes its variables"
            raise ValueError(
                f"The network {does}, but a prediction must depend on them and the context alone. Put it in inference "
                "mode: BatchNorm(use_running_average=True) and Dropout(deterministic=True)."
            ) from error

    return Functions(module.init, apply, lambda path: not path.startswith("params/"))


def _from_nnx(factory: Callable[..., Any]) -> Functions:
    """Its variables leave out the random streams, from which a module in inference mode draws nothing that matters."""
    try:
        from flax import nnx  # slow to import, and most programs do not need it
    except (ImportError, AttributeError, TypeError) as error:
        raise ImportError(
            f"Flax {flax.__version__} cannot import NNX beside jax {jax.__version__}. Install a newer Flax, or a pair "
            'that works: pip install "jax==0.12.1" "flax>=0.12".'
        ) from error

    def build(key: Array) -> Any:
        by_keyword = "rngs" in inspect.signature(factory).parameters
        return factory(rngs=nnx.Rngs(key)) if by_keyword else factory(nnx.Rngs(key))

    def state_without(kind: Any, key: Array) -> Any:
        return nnx.to_pure_dict(nnx.state(build(key), nnx.Not(kind)))

    def apply(variables: Any, context: Any) -> Array:
        # Only its structure is used, so the compiler drops its initialisation. The factory may share its layers.
        module = nnx.clone(build(jax.random.key(0)))
        nnx.update(module, variables)
        module.eval()
        return module(context)

    constants = leaves_by_path(jax.eval_shape(lambda: state_without(nnx.Param, jax.random.key(0))))
    return Functions(
        init=lambda key, context: state_without(nnx.RngState, key),
        apply=apply,
        is_constant=constants.__contains__,
        as_dict=lambda variables: nnx.to_pure_dict(variables) if isinstance(variables, nnx.State) else variables,
    )
