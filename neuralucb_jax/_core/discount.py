"""How the past fades: a row of age a has the weight rateᵃ, where the newest has age 0."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_static
class _One(float):
    """The rate 1 as part of a pytree's structure, so that no code for fading is compiled."""


def fades(rate: Any) -> bool:
    """Says whether a rate may be below 1."""
    return not (isinstance(rate, float) and rate == 1)


def weight(rate: Any, ages: Any) -> Any:
    """Returns the weight of rows of these ages."""
    return rate ** jnp.asarray(ages, jnp.result_type(rate)) if fades(rate) else 1.0


def total(rate: Any, count: Array) -> Array:
    """Returns the sum of the newest `count` rows' weights."""
    return jnp.where(rate < 1, jnp.expm1(count * jnp.log(rate)) / (rate - 1), count) if fades(rate) else count


def quantile(rate: Any, share: Array, count: Array) -> Array:
    """Returns the age within which lies this share of the newest `count` rows' weight."""
    if not fades(rate):
        return share * count
    return jnp.where(rate < 1, jnp.log1p(share * jnp.expm1(count * jnp.log(rate))) / jnp.log(rate), share * count)


def may_discount(agent: Any) -> bool:
    """Says whether an agent, or a stack of them, may have a discount below 1 anywhere."""
    rates = [leaf for path, leaf in jax.tree.leaves_with_path(agent) if _is_rate(path)]
    return any(isinstance(rate, jax.core.Tracer) or np.any(np.asarray(rate) < 1) for rate in rates)


def without_discount(agent: Any) -> Any:
    """Returns the agent with each discount fixed at 1, which even `jit` then knows."""
    return jax.tree.map_with_path(lambda path, leaf: _One(1) if _is_rate(path) else leaf, agent)


def _is_rate(path: Any) -> bool:
    return jax.tree_util.keystr(path).endswith(".discount")
