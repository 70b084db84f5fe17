"""An ensemble of networks, whose disagreement is the width."""

import dataclasses
from typing import Any

from neuralucb_jax._core.settings import static
from neuralucb_jax.agents.neural_ucb import NeuralUCB
from neuralucb_jax.covariances.full import Spread
from neuralucb_jax.learners.bootstrap import Bootstrap
from neuralucb_jax.learners.neural import Neural


class Ensemble(NeuralUCB, kw_only=True):
    """Bootstrapped networks with random priors. An arm's mean is that of their predictions, and its width their spread.

    Each member weighs the rows at random, and its penalty pulls it toward its own random first weights. They share one
    replay buffer, and each leaf of `params` that is trained has a first axis over them. It takes every rule, and the
    settings of `NeuralUCB` but `covariance`. Categories enter as one-hot columns.

    Args:
        size: the number of networks.
        exploration: multiplies the members' standard deviation. None is 1.
    """

    algorithm = "Ensemble"

    covariance: Any = dataclasses.field(default="full", init=False, metadata={"pytree_node": False})
    size: int = static(default=10)

    def __post_init__(self) -> None:
        self._set("covariance", "full")
        super().__post_init__()
        self._count("size", least=2)

    def _defaults(self) -> dict[str, float]:
        return super()._defaults() | {"exploration": 1.0}

    def assemble(self) -> Neural:
        network = self._parts()["network"]._replace(copies=self.size)
        return self._default_learner(Bootstrap, network=network, covariance=Spread())
