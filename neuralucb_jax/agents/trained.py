"""The settings of every agent that trains a network, and the mean that they describe."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optax

from neuralucb_jax._core import tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.settings import check_choice, check_count, static
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.designs import layout_of
from neuralucb_jax.means.calibrator import Calibrator
from neuralucb_jax.means.losses import LOSSES
from neuralucb_jax.means.network import NetworkMean
from neuralucb_jax.means.normalizer import Raw
from neuralucb_jax.means.online import OnlineTrainer
from neuralucb_jax.networks import MLP
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.variables import as_paths


class TrainedAgent(Agent, kw_only=True):
    """`NeuralUCB` documents these settings."""

    exploration: float = None  # type: ignore[assignment]
    regularization: float = None  # type: ignore[assignment]
    network: Any = static(default=MLP())
    trainable: Sequence[str] | None = static(default=None)
    loss: str = static(default="squared")
    normalize: bool = static(default=True)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=functools.partial(optax.adam, b1=0.7))
    learning_rate: float | optax.Schedule | None = None
    train_every: int = static(default=10)
    train_steps: int = static(default=10)
    batch_size: int = static(default=64)
    buffer_size: int = static(default=10_000)

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, LOSSES)
        for name, value in self._defaults().items():
            if getattr(self, name) is None:
                self._set(name, value)
        super().__post_init__()
        check_network(self.network)
        self._set("trainable", as_paths(self.trainable))
        self._flag("normalize")
        if not callable(self.optimizer):
            raise ValueError("optimizer must be a function of the learning rate: optax.sgd, and not optax.sgd(0.1).")
        self._count("train_every")
        self._count("buffer_size")
        self._check_steps()

    def _usual_exploration(self) -> float:
        return LOSSES[self.loss].defaults.exploration

    def _defaults(self) -> dict[str, float]:
        exploration, learning_rate = self._usual_exploration(), LOSSES[self.loss].defaults.learning_rate
        regularization = 1.0
        if self.num_arms is None:
            regularization, learning_rate = tuning.PER_ARM_REGULARIZATION, learning_rate / tuning.PER_ARM_SLOWDOWN
            exploration *= tuning.PER_ARM_EXPLORATION
        else:
            arms = min(max(check_count("num_arms", self.num_arms), tuning.FEW_ARMS), tuning.MANY_ARMS)
            exploration *= (arms / tuning.FEW_ARMS) ** 0.25
        return {"exploration": exploration, "regularization": regularization, "learning_rate": learning_rate}

    def _check_steps(self) -> None:
        if callable(self.learning_rate):
            self._function("learning_rate")
        else:
            self._number("learning_rate", "[0, inf)")
        self._count("train_steps", least=0)
        self._count("batch_size")


def online_trainer(agent: TrainedAgent) -> OnlineTrainer:
    """Returns the default way of training."""
    return OnlineTrainer(agent.optimizer, agent.learning_rate, agent.train_steps, agent.batch_size, agent.train_every)


def network_mean(agent: TrainedAgent, discount: AnyDiscount, **parts: Any) -> NetworkMean:
    """Returns the mean of an agent, given its `form` of Z and any other parts in which it differs from the default."""
    loss, num_heads = LOSSES[agent.loss], layout_of(agent).num_heads
    usual: dict[str, Any] = {
        "loss": loss,
        "normalizer": Calibrator(loss, discount, num_heads),
        "trainer": online_trainer(agent),
        "sampled_rows": int(tuning.SAMPLE_SHARE * agent.buffer_size),
    }
    if not agent.normalize:
        parts["normalizer"] = Raw(loss.defaults)
    return NetworkMean(
        **usual | parts,
        network=agent.network,
        num_heads=num_heads,
        discount=discount,
        train_every=agent.train_every,
        buffer_size=agent.buffer_size,
        has_arm_rows=agent.num_arms is None,
        trainable=as_paths(agent.trainable),
    )
