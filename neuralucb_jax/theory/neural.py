"""The neural tangent kernel, and NeuralUCB's guarantee.

T is `num_rounds`, K is `num_arms`, m is the network's `width`, L is its `depth`, λ is `regularization`, S is the
rewards' `norm`, and C is `optimization_constant`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.host import quantities
from neuralucb_jax._core.settings import check_count, check_number
from neuralucb_jax._core.tracing import compiled, exact, numerics
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.networks import kernels
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.fitting import fit_model
from neuralucb_jax.rules.radius import ConfidenceRadius, optimization_error, stable_learning_rate


@functools.partial(compiled, static_argnames=("depth", "mirrored"))
def ntk(contexts: ArrayLike, depth: int, *, mirrored: bool = False) -> Array:
    """Returns H [n, n] for `contexts` [n, features]: the limit of `empirical_ntk` as an `NTKMLP` grows wide.

    With `mirrored` it returns the limit under the paper's mirrored initialisation, which the paper calls H̃ᴸ.
    """
    rows = _as_rows(contexts)
    rows = rows.reshape(len(rows), -1)
    kernel = functools.partial(kernels.ntk, depth=check_count("depth", depth), mirrored=mirrored)
    return jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(rows, rows)


@numerics
@exact
def empirical_ntk(network: Any, params: Any, contexts: ArrayLike) -> Array:
    """Returns g·g′ [n, n] for a network with one output, where g is the gradient as it enters Z."""
    check_network(network)
    rows = _as_rows(contexts)
    model = fit_model(network, 1, Structure.of(rows, rows.dtype))
    features = model.gradients(params, rows, jnp.zeros((len(rows), 1), jnp.int32))
    return features.gram(features)[:, 0, :, 0]


@numerics
@exact
def effective_dimension(gram: ArrayLike, regularization: ArrayLike) -> Array:
    """Returns d̃ = log det(I + H/λ) / log(1 + n/λ), for `gram` H [n, n] over all n = TK contexts."""
    ridge = check_number("regularization", regularization, "(0, inf)")
    spectrum = jnp.maximum(jnp.linalg.eigvalsh(_as_square(gram)), 0)
    return jnp.sum(jnp.log1p(spectrum / ridge)) / jnp.log1p(len(spectrum) / ridge)


@numerics
@exact
def smallest_eigenvalue(gram: ArrayLike) -> Array:
    """Returns λ₀, the least eigenvalue of `gram`. The theorem needs λ₀ > 0, which holds if no contexts are parallel."""
    return jnp.linalg.eigvalsh(_as_square(gram))[0]


@numerics
@exact
def reward_norm(gram: ArrayLike, expected_rewards: ArrayLike) -> Array:
    """Returns S = √(2 hᵀH⁻¹h), for `expected_rewards` h [n]."""
    h = jnp.asarray(quantities(expected_rewards))
    return jnp.sqrt(2 * h @ jnp.linalg.solve(_as_square(gram), h))


@numerics
@exact
def prescribed_learning_rate(num_rounds: ArrayLike, width: int, depth: int, regularization: ArrayLike) -> Array:
    """Returns η = 1/(mTL + mλ), taking the theorem's open constant as 1."""
    ridge = check_number("regularization", regularization, "(0, inf)")
    return stable_learning_rate(jnp.asarray(num_rounds, float), width, depth, ridge)


@numerics
@exact
def prescribed_train_steps(
    num_rounds: ArrayLike,
    depth: int,
    regularization: ArrayLike,
    norm: ArrayLike,
    optimization_constant: ArrayLike = 1.0,
) -> Array:
    """Returns J = 2 (TL/λ) log((λ + C·TL) √T / (λS)), rounded up, which brings the optimisation term below √λ·S."""
    t, ridge = jnp.asarray(num_rounds, float), check_number("regularization", regularization, "(0, inf)")
    excess = optimization_error(t, depth, ridge, 0.0, 0, optimization_constant) / (jnp.sqrt(ridge) * norm)
    return jnp.ceil(2 * t * depth / ridge * jnp.maximum(jnp.log(excess), 0))


@numerics
@exact
def neuralucb_regret_bound(
    num_rounds: ArrayLike,
    num_arms: int,
    effective_dimension: ArrayLike,
    regularization: ArrayLike,
    radius: ConfidenceRadius,
    depth: int = 2,
    train_steps: ArrayLike | None = None,
    optimization_constant: ArrayLike = 1.0,
) -> Array:
    """Returns the theorem's bound on the regret. `train_steps` is J, by default the prescribed one."""
    t, ridge = jnp.asarray(num_rounds, float), check_number("regularization", regularization, "(0, inf)")
    if train_steps is None:
        train_steps = prescribed_train_steps(t, depth, ridge, radius.norm, optimization_constant)
    information = effective_dimension * jnp.log1p(t * num_arms / ridge) + 2
    left_over = optimization_error(t, depth, ridge, ridge / (t * depth), train_steps, optimization_constant)
    return 3 * jnp.sqrt(t * information) * (radius(information, ridge) + jnp.sqrt(ridge) * radius.norm + left_over) + 1


def _as_rows(contexts: ArrayLike) -> Array:
    rows = jnp.asarray(quantities(contexts))
    if rows.ndim < 2:
        raise ValueError(f"contexts has shape {rows.shape}, but it must be [n, features].")
    return rows.astype(jnp.result_type(rows.dtype, jnp.float32))


def _as_square(gram: ArrayLike) -> Array:
    matrix = jnp.asarray(quantities(gram))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"gram has shape {matrix.shape}, but it must be [n, n], as `ntk` returns it.")
    return matrix
