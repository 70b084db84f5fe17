"""`Auto`: `NeuralUCB` beside a ridge regression that shares its replay buffer, its scales and its refits."""

from typing import Any

from neuralucb_jax.agents.trained import TrainedAgent
from neuralucb_jax.learners.base import Learner
from neuralucb_jax.learners.paired import Paired


class Auto(TrainedAgent, kw_only=True):
    """The agent to use when nothing is known: a blend of a ridge regression and `NeuralUCB`, for raw inputs.

    The regression sets its own λ, and becomes each arm's average where the context says nothing. So `Auto` behaves
    like an A/B test's bandit, like a linear one or like a network, whichever the rewards bear out. It takes the
    settings of `Agent`, and those of `NeuralUCB` for its network. `normalize` and `calibrate` hold for both members.
    A least-squares regression would pull against a `loss` of your own, so with one it is the network alone.

    Args:
        exploration: multiplies both members' usual bonus.
    """

    algorithm = "Auto"

    exploration: float = 1.0
    regularization: float = 1.0

    def _defaults(self) -> dict[str, float]:
        return super()._defaults() | {"exploration": 1.0}

    def assemble(self) -> Learner[Any]:
        network = self._default_learner(exploration=self.exploration * super()._defaults()["exploration"])
        return network if callable(self.loss) else Paired(network, self.exploration)
