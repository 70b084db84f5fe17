"""Environments: pytrees with `num_arms`, `init(key)` for an instance, and `draw(key, instance, t)` for a round."""

from neuralucb_jax.envs.base import Environment, Round
from neuralucb_jax.envs.classification import Classification, from_file
from neuralucb_jax.envs.synthetic import Linear, Synthetic, Wheel

__all__ = ["Classification", "Environment", "Linear", "Round", "Synthetic", "Wheel", "from_file"]
