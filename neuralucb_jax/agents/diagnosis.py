"""Judges an agent on its newest rows, as if it had not yet learned from them."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax.agents.posterior import Member
from neuralucb_jax.agents.rounds import Parts
from neuralucb_jax.agents.state import State, mean_state, monitor_of


def diagnose(parts: Parts, state: State) -> dict[str, Array]:
    """Does `Agent.diagnose`."""
    monitor, ages = monitor_of(state), jnp.arange(sizes.ROWS_MONITORED)[::-1]
    stored, rows = monitor.replay.stored, monitor.replay.take(ages)
    (contexts, forecasts), is_stored = rows.contexts, ages < stored
    members = parts.posterior.models(
        state, parts.posterior.predict(state, contexts, rows.heads(parts.layout.num_heads))
    )
    forecasts, errors, spreads = iter(forecasts), jnp.zeros_like(rows.rewards), jnp.zeros_like(rows.rewards)
    for member in members:
        error, variance = _held_out(member, forecasts, rows.rewards, ages)
        errors, spreads = errors + member.weight * error, spreads + member.weight * jnp.sqrt(1 + variance)
    squares = jnp.where(is_stored, errors / spreads, 0) ** 2
    # Each of the newer half is judged by the noise of the rows before it.
    noise_before = jnp.sqrt(jnp.pad(jnp.cumsum(squares)[:-1], (1, 0)) / jnp.maximum(stored - 1 - ages, 1))
    is_within = jnp.abs(errors) <= tuning.INTERVAL_STDERRS * noise_before * spreads
    penalties = jnp.array([_penalty(member) for member in members], errors.dtype)
    found = {
        "error": jnp.sqrt(jnp.mean(errors**2, where=is_stored)),
        "noise": jnp.sqrt(jnp.mean(squares, where=is_stored)),
        "coverage": jnp.mean(is_within, where=2 * ages < stored, dtype=errors.dtype),
        "penalty": penalties if len(members) > 1 else penalties[0],
    }
    found |= {"weights": jnp.array([member.weight for member in members])} if len(members) > 1 else {}
    return found if monitor.plays is None else found | {"plays": monitor.plays}


def _held_out(member: Member, forecasts: Iterator[Array], rewards: Array, ages: Array) -> tuple[Array, Array]:
    """Returns one model's error and gᵀZ⁻¹g on each row. A closed-form model leaves the row out exactly."""
    z = member.state.covariance
    variance = z.variance(member.prediction.features)[:, 0]
    if member.model.is_trained:
        return rewards - next(forecasts), variance
    leverage = z.holds(ages) * member.model.discount.weight(ages) * variance
    rest = jnp.maximum(1 - leverage, jnp.finfo(variance.dtype).eps)
    return (rewards - member.prediction.mean[:, 0]) / rest, variance / rest


def _penalty(member: Member) -> Array:
    regularization = member.state.covariance.regularization
    if member.model.is_trained:
        return member.model.mean.penalty(mean_state(member.state), regularization)
    return regularization
