"""An ensemble of networks, whose disagreement is the width."""

from typing import Any

from neuralucb_jax._core import tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.settings import static
from neuralucb_jax.agents.designs import Design, design, layout_of
from neuralucb_jax.agents.trained import TrainedAgent, network_mean, online_trainer
from neuralucb_jax.means.bootstrap import BootstrapTrainer, SpreadCalibrator
from neuralucb_jax.means.losses import LOSSES
from neuralucb_jax.widths.forms import Form
from neuralucb_jax.widths.spread import SpreadCovariance


class Ensemble(TrainedAgent, kw_only=True):
    """Bootstrapped networks with random priors. An arm's mean is that of their predictions, and its width their spread.

    Each member weighs the rows at random, and its penalty pulls it toward its own random first weights. They share one
    replay buffer, and each leaf of `params` that is trained has a first axis over them. It takes every rule, and the
    settings of `NeuralUCB` but `covariance`. Categories enter as one-hot columns.

    Args:
        size: the number of networks.
        exploration: multiplies the members' standard deviation. None is 1, and follows the arms as in `NeuralUCB`.
    """

    size: int = static(default=10)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count("size", least=2)

    def _usual_exploration(self) -> float:
        return tuning.ENSEMBLE_EXPLORATION


def _spread(committee: Any) -> Form:
    return Form(committee.deviations, SpreadCovariance.create)


@design.register
def _ensemble(agent: Ensemble, discount: AnyDiscount) -> Design:
    trainer = BootstrapTrainer(online_trainer(agent), agent.size)
    normalizer = SpreadCalibrator(LOSSES[agent.loss], discount, layout_of(agent).num_heads)
    mean = network_mean(agent, discount, form=_spread, normalizer=normalizer, trainer=trainer, num_members=agent.size)
    return Design("Ensemble", mean)
