"""Fits a network to a problem's context and arms, and says what is wrong if it does not fit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.networks.adapters import Functions, as_functions
from neuralucb_jax.networks.committee import Committee
from neuralucb_jax.networks.inputs import TABLES, as_vectors, empty_tables, looked_up, with_embeddings, with_indices
from neuralucb_jax.networks.mlp import MLP, NTKMLP, BlockMLP, sized_for
from neuralucb_jax.networks.model import Model
from neuralucb_jax.networks.variables import learned_leaves


class Network(NamedTuple):
    """A network as an agent's settings describe it, before it has met a context."""

    module: Any
    num_arms: int | None
    trainable: tuple[str, ...] | None
    copies: int = 1  # more than one form a `Committee`, which takes categories as one-hot columns

    @property
    def num_heads(self) -> int:
        """The number of its outputs."""
        return self.num_arms or 1

    def fitted(self, variables: Any, context: Structure) -> Model:
        """Returns the model for rows like `context`, with any widths that are left open taken from `variables`."""
        model = fit_model(sized_for(self.module, variables), self.num_heads, context, self.trainable, self.copies == 1)
        return model if self.copies == 1 else Committee.of(model, self.copies)


def check_has_own_heads(network: Any) -> None:
    """Refuses a network whose number of outputs the library cannot change."""
    if not isinstance(network, MLP | NTKMLP):
        raise ValueError(
            "Your network has a fixed number of outputs, so its arms cannot change. "
            "Give it one output and pass Candidates, whose arms may differ in every round."
        )


@functools.lru_cache(maxsize=64)
def fit_model(
    network: Any, num_outputs: int, context: Structure, trainable: tuple[str, ...] | None = None, embeds: bool = False
) -> Model:
    """Gives a built-in network its heads. Checks that any other has them, with or without a batch axis.

    A built-in network takes categories as one-hot columns, unless it is an `MLP` that `embeds` them.
    """

    def model_of(functions: Functions, shapes: Any) -> Model:
        return Model(network, functions, num_outputs, shapes, learned_leaves(functions, shapes, trainable), context)

    if not isinstance(network, MLP | NTKMLP | BlockMLP):
        return _users(as_functions(network), context, model_of)
    network = network.clone(num_outputs=num_outputs)
    functions = _built_in(network, context, embeds and isinstance(network, MLP) and bool(context.categories))
    return model_of(functions, _shapes(functions, context))


def _shapes(functions: Functions, row: Structure) -> Any:
    return jax.eval_shape(lambda: functions.init(jax.random.key(0), row.zeros()))


def _built_in(network: Any, row: Structure, has_tables: bool) -> Functions:
    plain = as_functions(network)

    def inputs(context: Any) -> Any:
        return context if row.is_array else as_vectors(context, row.dtype)

    def init(key: Array, context: Any) -> Any:
        if not has_tables:
            return plain.init(key, inputs(context))
        tables, rows = empty_tables(row), row.zeros(1)
        embedded = with_embeddings(rows, looked_up(tables, rows, row.dtype))
        return {**plain.init(key, inputs(jax.tree.map(lambda x: x[0], embedded))), TABLES: tables}

    def apply(params: Any, context: Any) -> Array:
        return plain.apply({name: params[name] for name in params if name != TABLES}, inputs(context))

    return plain._replace(init=init, apply=apply)


def _users(plain: Functions, row: Structure, model_of: Callable[[Functions, Any], Model]) -> Model:
    def taking(inputs: Callable[[Any], Any]) -> Functions:
        return plain._replace(
            init=lambda key, context: plain.init(key, inputs(with_indices(context))),
            apply=lambda params, context: plain.apply(params, inputs(with_indices(context))),
        )

    problems: list[Exception] = []

    def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
            problems.append(error)

    def output(model: Model) -> Any:
        return jax.eval_shape(lambda: model.functions.apply(model.init(jax.random.key(0)), row.zeros()))

    for functions in (taking(lambda x: x), taking(functools.partial(jax.tree.map, lambda x: x[None]))):
        if (shapes := attempt(_shapes, functions, row)) is None:
            continue
        model = model_of(functions, shapes)
        if (found := attempt(output, model)) is None:
            continue
        if getattr(found, "size", None) == (size := model.num_outputs):
            return model
        wanted = "one number, as num_arms is None" if size == 1 else f"one number for each of {size} arms"
        problems.insert(0, ValueError(f"It gives {jax.tree.map(jnp.shape, found)}, but it must give {wanted}."))
    problem = problems[0] if problems else ValueError("It returns None.")
    raise ValueError(
        f"The network does not work on a context {'of shape' if row.is_array else 'with the fields'} {row}, in which "
        f"all but a Category holds floats. {problem}"
    ) from problem
