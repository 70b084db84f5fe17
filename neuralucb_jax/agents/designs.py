"""Reads an agent's settings: the parts that they describe, and whether a state was made under them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from neuralucb_jax._core.discount import AnyDiscount, Discount, NoDiscount
from neuralucb_jax._core.settings import describe, is_static
from neuralucb_jax._core.trees import cast_floats
from neuralucb_jax.agents import inputs
from neuralucb_jax.agents.blending import Mixture
from neuralucb_jax.agents.posterior import Posterior
from neuralucb_jax.agents.single import MeanAndWidth
from neuralucb_jax.agents.state import Signature, State
from neuralucb_jax.contexts.layouts import Layout, PerArm, Shared
from neuralucb_jax.contexts.structure import Structure


class Design(NamedTuple):
    """What sets one kind of agent apart."""

    name: str  # which its states carry. A preset or a user's subclass has its parent's, and so shares its states
    mean: Any = None
    optimization_error: Any = None
    members: Sequence[Any] = ()  # of a blend, which has no mean of its own


@functools.singledispatch
def design(agent: Any, discount: AnyDiscount) -> Design:
    """Builds the mean or the members that an agent's settings describe. Each kind of agent registers a function."""
    raise NotImplementedError("Agent is only a base. Use one of its subclasses, such as NeuralUCB.")


def posterior_of(agent: Any, discounts: bool, regularization: Any, rate: Any, radius: Any) -> Posterior:
    """Builds an agent's posterior. The settings that a blend passes on to its members are given apart."""
    discount = Discount(jnp.asarray(rate)) if discounts else NoDiscount()
    _, mean, error, members = design(agent, discount)
    if not members:
        return MeanAndWidth(mean, agent.exploration, regularization, radius, discount, error)
    own = ((m, discounts, regularization * m.regularization, rate * m.discount, radius or m.radius) for m in members)
    return Mixture(tuple(itertools.starmap(posterior_of, own)), layout_of(agent).num_heads, agent.exploration, discount)


def layout_of(agent: Any) -> Layout:
    """Returns how the agent's contexts are laid out."""
    return Shared(agent.num_arms) if agent.num_arms else PerArm()


def is_built_in(agent: Any) -> bool:
    """Says whether this is one of the library's agents, or a subclass of one."""
    return design.dispatch(type(agent)) is not design.dispatch(object)


def placeholder(structure: Any) -> Any:
    """Returns an agent of this pytree structure, with 1 for each of its numbers."""
    return jax.tree.unflatten(structure, [1.0] * structure.num_leaves)


def checked(agent: Any, state: State) -> Any:
    """Checks that the state is this agent's, and returns the agent in the state's dtype."""
    inputs.check_state(state, _static_settings(agent))
    return in_dtype(agent, state.gamma.dtype)


def in_dtype(agent: Any, dtype: Any) -> Any:
    """Checks that its numeric settings are single numbers, and casts them."""
    inputs.check_scalars(agent)
    for member in given_members(agent):
        in_dtype(member, dtype)
    return cast_floats(agent, dtype)


def signature_for(agent: Any, row: Structure) -> Signature:
    """Returns the static facts that its states carry."""
    settings = tuple(_static_settings(agent).items())
    return Signature(dataclasses.replace(row, dtype=None), settings, jax.tree.structure(agent))


def _static_settings(agent: Any) -> dict[str, str]:
    settings = {"agent": design(agent, NoDiscount()).name}
    for field in filter(is_static, dataclasses.fields(agent)):
        settings |= describe(field.name, getattr(agent, field.name))
    for index, member in enumerate(given_members(agent)):
        settings |= {"members": "sequence"} | {f"members.{index}.{k}": v for k, v in _static_settings(member).items()}
    return settings


def given_members(agent: Any) -> Sequence[Any]:
    """Returns the members that a user chose. Those that the library chooses are no settings, and may change."""
    members = design(agent, NoDiscount()).members
    return members if members is getattr(agent, "members", None) else ()
