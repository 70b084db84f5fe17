"""The forms of Z = λI + Σ g gᵀ, which measure the uncertainty as √(gᵀZ⁻¹g)."""

from neuralucb_jax.covariances.base import Covariance
from neuralucb_jax.covariances.diagonal import Diagonal
from neuralucb_jax.covariances.dual import Dual
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.covariances.full import Full, LastLayer

__all__ = ["Covariance", "Diagonal", "Dual", "Features", "Full", "LastLayer"]
