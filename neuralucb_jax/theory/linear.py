"""LinUCB's guarantees, for contexts |x| ≤ B, true weights |μ*| ≤ W, rewards |μ*ᵀx| ≤ 1 and σ-sub-Gaussian noise.

d is `num_features`, λ is `regularization`, B is `context_norm`, and t or T is `num_rounds`, which may be an array, so
that a bound can be drawn over a curve. σ, W and the failure probability δ come as a `ConfidenceRadius`.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.settings import check_number
from neuralucb_jax._core.tracing import exact, numerics
from neuralucb_jax.learners.state import State
from neuralucb_jax.rules.radius import ConfidenceRadius


@numerics
@exact
def suggested_regularization(radius: ConfidenceRadius) -> Array:
    """Returns λ = σ²/W², where σ is `radius.noise` and W is `radius.norm`."""
    return jnp.square(radius.noise / check_number("radius.norm", radius.norm, "(0, inf)"))


@numerics
@exact
def log_det_bound(
    num_rounds: ArrayLike, num_features: int, regularization: ArrayLike, context_norm: ArrayLike = 1.0
) -> Array:
    """Returns d log(1 + tB²/(dλ)), which log(det Z_t / det λI) never exceeds."""
    ridge = check_number("regularization", regularization, "(0, inf)")
    return num_features * jnp.log1p(
        jnp.asarray(num_rounds, float) * jnp.asarray(context_norm, float) ** 2 / (num_features * ridge)
    )


@numerics
@exact
def beta(
    num_rounds: ArrayLike,
    num_features: int,
    regularization: ArrayLike,
    radius: ConfidenceRadius,
    context_norm: ArrayLike = 1.0,
) -> Array:
    """Returns the squared confidence radius β_t, from `log_det_bound`. An agent's `state.gamma ** 2` is tighter."""
    return radius(log_det_bound(num_rounds, num_features, regularization, context_norm), regularization) ** 2


@numerics
@exact
def in_confidence_ball(state: State, weights: ArrayLike) -> Array:
    """Says whether (μ̂ − μ)ᵀ Z (μ̂ − μ) ≤ γ², for a state of `LinUCB` and `weights` μ in the shape of its `params`."""
    if dict(state.signature.settings)["agent"] != "LinUCB" or jnp.shape(weights) != state.params.shape:
        raise ValueError(f"Pass a state of LinUCB, and weights in the shape of its params, not {jnp.shape(weights)}.")
    return state.covariance.squared_length(state.params - jnp.asarray(weights, state.params.dtype)) <= state.gamma**2


@numerics
@exact
def linucb_regret_bound(
    num_rounds: ArrayLike,
    num_features: int,
    regularization: ArrayLike,
    radius: ConfidenceRadius,
    context_norm: ArrayLike = 1.0,
) -> Array:
    """Returns √(8 T max(β_T, 1) · d log(1 + TB²/(dλ))), which holds with probability 1 − δ for any number of arms."""
    width = jnp.maximum(beta(num_rounds, num_features, regularization, radius, context_norm), 1)
    potential = log_det_bound(num_rounds, num_features, regularization, context_norm)
    return jnp.sqrt(8 * jnp.asarray(num_rounds, float) * width * potential)
