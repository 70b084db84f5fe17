"""The quantities in the regret analyses of LinUCB and NeuralUCB, as functions of arrays."""

from neuralucb_jax.theory.linear import (
    beta,
    in_confidence_ball,
    linucb_regret_bound,
    log_det_bound,
    suggested_regularization,
)
from neuralucb_jax.theory.neural import (
    effective_dimension,
    empirical_ntk,
    neuralucb_regret_bound,
    ntk,
    prescribed_learning_rate,
    prescribed_train_steps,
    reward_norm,
    smallest_eigenvalue,
)

__all__ = [
    "beta",
    "effective_dimension",
    "empirical_ntk",
    "in_confidence_ball",
    "linucb_regret_bound",
    "log_det_bound",
    "neuralucb_regret_bound",
    "ntk",
    "prescribed_learning_rate",
    "prescribed_train_steps",
    "reward_norm",
    "smallest_eigenvalue",
    "suggested_regularization",
]
