"""Environments: pytrees with `num_arms`, `init(key)` for an instance, and `draw(key, instance, t)` for a round."""

from neuralucb_jax.envs.base import Environment, Round
from neuralucb_jax.envs.classification import Classification, from_file
from neuralucb_jax.envs.noisy import Clicks, CurvedClicks, Revenue, Segments, SharedLinear
from neuralucb_jax.envs.synthetic import Linear, Synthetic, Wheel
from neuralucb_jax.envs.table import Table

__all__ = [
    "Classification",
    "Clicks",
    "CurvedClicks",
    "Environment",
    "Linear",
    "Revenue",
    "Round",
    "Segments",
    "SharedLinear",
    "Synthetic",
    "Table",
    "Wheel",
    "from_file",
]
