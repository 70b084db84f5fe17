"""The built-in networks. An agent also takes any Linen module, NNX factory or `(init, apply)` pair."""

from neuralucb_jax.networks.mlp import MLP, NTKMLP

__all__ = ["MLP", "NTKMLP"]
