"""Learning and evaluating from logged rounds."""

from neuralucb_jax.offline.estimators import Estimate
from neuralucb_jax.offline.evaluation import evaluate
from neuralucb_jax.offline.warm import warm_start

__all__ = ["Estimate", "evaluate", "warm_start"]
