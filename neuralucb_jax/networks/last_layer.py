"""Finds the dense layers in which any network ends, from the flow of data through its program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_SAME_VALUES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose")


class LastLayer(NamedTuple):
    """The final dense layers. There are several where branches end side by side, as in deep(x) + Dense(1)(x)."""

    per_head: tuple[int, ...]  # the leaves of θ that have a column for each head
    shared: tuple[int, ...]  # those that give one number to all heads, as the value stream of a dueling network does
    is_complete: bool  # every other parameter acts on these layers' inputs


class _Use(NamedTuple):
    """A step of the program that computes with a leaf of θ."""

    leaf: int
    primitive: str
    output_size: int
    sources: "_Sources"  # of its other operands


class _Sources(NamedTuple):
    """The uses on which a value depends."""

    every: frozenset[int] = frozenset()
    direct: frozenset[int] = frozenset()  # those that reach it with no other use between


def find_last_layer(apply: Callable[[Any, Any], Any], params: Any, context: Any, num_heads: int) -> LastLayer:
    """Peels off the biases that reach the outputs directly, and then the weights. Shapes may stand for the arrays."""
    (uses, outputs), leaves = _uses(apply, params, context), jax.tree.leaves(params)

    def is_per_head(use: _Use) -> bool:
        return use.output_size == num_heads and (num_heads == 1 or leaves[use.leaf].shape[-1:] == (num_heads,))

    def dense(primitive: str, among: frozenset[int]) -> list[int]:
        fitting = (i for i in among if is_per_head(uses[i]) or uses[i].output_size == 1)
        return sorted(i for i in fitting if uses[i].primitive == primitive)

    biases: list[int] = []
    final = outputs.direct
    while peeled := dense("add", final):
        biases, final = biases + peeled, final.difference(peeled).union(*(uses[i].sources.direct for i in peeled))
    weights = dense("dot_general", final)
    if not any(is_per_head(uses[index]) for index in weights):
        return LastLayer((), (), is_complete=False)
    found = {uses[index].leaf: is_per_head(uses[index]) for index in biases + weights}
    per_head, shared = (tuple(leaf for leaf in found if found[leaf] == wanted) for wanted in (True, False))
    bypassing = outputs.every.difference(biases, weights, *(uses[index].sources.every for index in weights))
    return LastLayer(per_head, shared, is_complete=not bypassing)


def _uses(apply: Callable[[Any, Any], Any], params: Any, context: Any) -> tuple[list[_Use], _Sources]:
    """Lists every use of θ in order, and says on which of them the outputs depend."""
    with jax.disable_jit():  # so that a jitted `apply` is not one opaque step
        program = jax.make_jaxpr(apply)(params, context).jaxpr
    leaf_of = {id(variable): index for index, variable in enumerate(program.invars[: len(jax.tree.leaves(params))])}
    uses: list[_Use] = []
    sources: dict[int, _Sources] = {}
    for equation in program.eqns:
        operands, name, first = [id(variable) for variable in equation.invars], equation.primitive.name, len(uses)
        known = [_Sources(), *(sources[operand] for operand in operands if operand in sources)]
        inputs = _Sources(*(frozenset().union(*sets) for sets in zip(*known, strict=True)))
        for leaf in [leaf_of[operand] for operand in operands if operand in leaf_of]:
            if name in _SAME_VALUES:
                leaf_of[id(equation.outvars[0])] = leaf
            elif equation.outvars:
                uses.append(_Use(leaf, name, equation.outvars[0].aval.size, inputs))
        new = frozenset(range(first, len(uses)))
        sources |= dict.fromkeys(map(id, equation.outvars), _Sources(inputs.every | new, new or inputs.direct))
    return uses, sources.get(id(program.outvars[0]), _Sources())
