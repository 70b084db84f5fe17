"""Finds the dense layers in which any network ends, from the flow of data through its program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_SAME_VALUES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose")


class LastLayer(NamedTuple):
    """The final dense layers. There are several where branches end side by side, as in deep(x) + Dense(1)(x)."""

    per_head: tuple[int, ...]  # the leaves of θ that have a column for each head
    shared: tuple[int, ...]  # those that give one number to all heads, as the value stream of a dueling network does
    is_complete: bool  # every other parameter acts on the outputs through these layers


class _Use(NamedTuple):
    """A step of the program that computes with a leaf of θ."""

    leaf: int
    primitive: str
    output_size: int
    earlier: frozenset[int]  # the uses on which its other operands depend


def find_last_layer(apply: Callable[[Any, Any], Any], params: Any, context: Any, num_heads: int) -> LastLayer:
    """Peels off the biases that nothing else follows, and then the weights. Shapes may stand for the arrays."""
    (uses, left), leaves = _uses(apply, params, context), jax.tree.leaves(params)

    def is_per_head(use: _Use) -> bool:
        return use.output_size == num_heads and (num_heads == 1 or leaves[use.leaf].shape[-1:] == (num_heads,))

    def final() -> frozenset[int]:
        return left.difference(*(uses[index].earlier for index in left))

    def dense(primitive: str) -> list[int]:
        fitting = (i for i in final() if is_per_head(uses[i]) or uses[i].output_size == 1)
        return sorted(i for i in fitting if uses[i].primitive == primitive)

    biases: list[int] = []
    while peeled := dense("add"):
        biases, left = biases + peeled, left.difference(peeled)
    weights = dense("dot_general")
    if not any(is_per_head(uses[index]) for index in weights):
        return LastLayer((), (), is_complete=False)
    found = {uses[index].leaf: is_per_head(uses[index]) for index in biases + weights}
    per_head, shared = (tuple(leaf for leaf in found if found[leaf] == wanted) for wanted in (True, False))
    return LastLayer(per_head, shared, is_complete=final() == set(weights))


def _uses(apply: Callable[[Any, Any], Any], params: Any, context: Any) -> tuple[list[_Use], frozenset[int]]:
    """Lists every use of θ in order, and says on which of them the outputs depend."""
    with jax.disable_jit():  # so that a jitted `apply` is not one opaque step
        program = jax.make_jaxpr(apply)(params, context).jaxpr
    leaf_of = {id(variable): index for index, variable in enumerate(program.invars[: len(jax.tree.leaves(params))])}
    uses: list[_Use] = []
    behind: dict[int, frozenset[int]] = {}
    for equation in program.eqns:
        operands, name = [id(variable) for variable in equation.invars], equation.primitive.name
        earlier, first = frozenset().union(*(behind.get(operand, ()) for operand in operands)), len(uses)
        for leaf in [leaf_of[operand] for operand in operands if operand in leaf_of]:
            if name in _SAME_VALUES:
                leaf_of[id(equation.outvars[0])] = leaf
            elif equation.outvars:
                uses.append(_Use(leaf, name, equation.outvars[0].aval.size, earlier))
        behind |= dict.fromkeys(map(id, equation.outvars), earlier.union(range(first, len(uses))))
    return uses, behind.get(id(program.outvars[0]), frozenset())
