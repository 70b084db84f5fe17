"""Sums, and running totals that stay right however long a program runs."""

import functools
import operator
from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax


def add_up(terms: Iterable[Array]) -> Array:
    """Adds one or more arrays. Python's `sum` would start from 0, which the compiler may not remove."""
    return functools.reduce(operator.add, terms)


def compensated_add(total: Array, residue: Array, step: Array) -> tuple[Array, Array]:
    """Kahan's summation: the true sum is total − residue, so steps below the total's rounding still add up.

    A plain float32 sum of equal steps stops growing after 17 million of them.
    """
    owed = step - residue
    new = total + owed
    return jnp.where(step == 0, total, new), jnp.where(step == 0, residue, (new - total) - owed)


def saturating_add(count: Array, more: Array) -> Array:
    """Adds the sum of `more` to a count that stops at the largest value of its dtype."""
    return count + jnp.minimum(jnp.sum(more, dtype=count.dtype), jnp.iinfo(count.dtype).max - count)


def sums_before(terms: Array, reverse: bool = False) -> Array:
    """Returns, for each row, the sum of the terms before it, or in `reverse` of those after it."""
    if len(terms) == 1:
        return jnp.zeros_like(terms)
    return jnp.pad(lax.cumsum(terms[1:], reverse=True), (0, 1)) if reverse else jnp.pad(lax.cumsum(terms[:-1]), (1, 0))


def fading(rates: Array) -> tuple[Array, Array]:
    """If each row multiplies a sum by its rate and then adds a term, returns what is left of the sum and of each."""
    if len(rates) == 1:
        return rates[0], jnp.ones_like(rates)
    left = lax.cumprod(rates, reverse=True)
    return left[0], jnp.pad(left[1:], (0, 1), constant_values=1)
