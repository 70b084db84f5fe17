"""The theory's confidence radius."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.settings import Settings
from neuralucb_jax._core.tracing import numerics


class ConfidenceRadius(Settings):
    """γ_t = √λ·S + ν √(log(det Z_t / det λI) − 2 log δ), which is also LinUCB's √β_t.

    Args:
        noise: ν, the sub-Gaussian scale of the rewards' noise.
        norm: S, a bound on the norm of the true parameters.
        failure_probability: δ, the probability that the truth ever leaves the confidence set.
    """

    noise: float = 1.0
    norm: float = 1.0
    failure_probability: float = 0.05

    def __post_init__(self) -> None:
        self._number("noise", "[0, inf)")
        self._number("norm", "[0, inf)")
        self._number("failure_probability", "(0, 1)")

    @numerics
    def __call__(self, log_det: ArrayLike, regularization: ArrayLike) -> Array:
        """Returns γ, given log(det Z / det λI) and λ."""
        surprise = log_det - 2 * jnp.log(self.failure_probability)
        return jnp.sqrt(regularization) * self.norm + self.noise * jnp.sqrt(surprise)


def optimization_error(
    t: Array, depth: int, regularization: ArrayLike, rate: ArrayLike, steps: ArrayLike, constant: ArrayLike
) -> Array:
    """Returns (λ + C·tL)(1 − rate)^(J/2) √(t/λ), what J gradient steps leave of γ_t, where `rate` is ηmλ."""
    left = jnp.exp(steps / 2 * jnp.log1p(-jnp.minimum(rate, 1 - 1e-7)))
    return (regularization + constant * t * depth) * left * jnp.sqrt(t / regularization)


def stable_learning_rate(t: Array, width: int, depth: int, regularization: ArrayLike) -> Array:
    """Returns η = 1/(mtL + mλ), the inverse of the summed loss's largest curvature on contexts of length 1."""
    return 1 / (width * (t * depth + regularization))
