"""The settings of every agent that trains a network, and the default learner that they describe."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import optax
from jax import Array

from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.bonuses import Bonus, Confidence
from neuralucb_jax.covariances import Covariance, Diagonal, Dual, Full, LastLayer
from neuralucb_jax.learners.adaptive import Adaptive
from neuralucb_jax.learners.online import Online
from neuralucb_jax.networks import MLP
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.fitting import Network, check_has_own_heads
from neuralucb_jax.networks.variables import as_paths
from neuralucb_jax.training.losses import LOSSES, loss_for
from neuralucb_jax.training.trainers import Optimizer, Trainer
from neuralucb_jax.training.tuning import Tuning


class TrainedAgent(Agent, kw_only=True):
    """`NeuralUCB` documents these settings."""

    __slots__ = ("_left_open",)  # the settings that were given as None. It is no setting, so `vars` must not show it
    _may_train = True

    exploration: float = None  # type: ignore[assignment]
    regularization: float = None  # type: ignore[assignment]
    network: Any = static(default=MLP())
    trainable: Sequence[str] | None = static(default=None)
    covariance: str | Covariance = static(default="auto")
    bonus: Bonus = Confidence()
    loss: str | Callable[[Array, Array], Array] = static(default="squared")
    normalize: bool = static(default=True)
    calibrate: bool | None = static(default=None)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=functools.partial(optax.adam, b1=0.7))
    learning_rate: Any = None
    train_every: int = static(default=10)
    train_steps: int = static(default=4)
    batch_size: int = static(default=64)
    buffer_size: int = static(default=10_000)
    trainer: Trainer | None = None
    tuning: Tuning | None = None  # None has no leaves, for each of which a call from Python would pay

    def __post_init__(self) -> None:
        if not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)
        if not isinstance(self.covariance, Covariance):
            check_choice("covariance", self.covariance, ("auto", *self._named_forms))
        defaults = {name: value for name, value in self._defaults().items() if getattr(self, name) is None}
        for name, value in (defaults | {"_left_open": tuple(defaults)}).items():
            self._set(name, value)
        super().__post_init__()
        self._check_parts()
        check_network(self.network)
        self._set("trainable", as_paths(self.trainable))
        self._flag("normalize")
        if self.calibrate is not None:
            self._flag("calibrate")
        if not callable(self.optimizer):
            raise ValueError("optimizer must be a function of the learning rate: optax.sgd, and not optax.sgd(0.1).")
        if not isinstance(self.tuning, Tuning | None):
            raise ValueError(f"tuning must be None or a Tuning, but it is {self.tuning!r}.")
        self._count("train_every")
        self._count("buffer_size")
        self._check_steps()

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed. One that was left to its default follows the others anew."""
        return super().replace(**dict.fromkeys(getattr(self, "_left_open", ())) | changes)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def _defaults(self) -> dict[str, float]:
        form = self._given_form
        has_long_gradients = form is not None and not form.covers_last_layer and not isinstance(form, Diagonal)
        return {"exploration": 0.1 if has_long_gradients else 0.3, "regularization": 1.0, "learning_rate": 0.01}

    def _check_parts(self) -> None:
        if not isinstance(self.bonus, Bonus):
            raise ValueError(f"bonus must be an instance of a subclass of bonuses.Bonus, but it is {self.bonus!r}.")
        if not isinstance(self.trainer, Trainer | None):
            raise ValueError(
                f"trainer must be None or an instance of a subclass of Trainer, but it is {self.trainer!r}."
            )
        if self.trainer and self.optimizer is not type(self).optimizer:
            raise ValueError("A trainer takes its own steps, so it has no use for an optimizer. Pass one of the two.")
        if (form := self._given_form) is None:
            return
        if any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(form)):
            raise ValueError(f"covariance must hold no arrays. Let the init of {type(form).__name__} make them.")
        if type(form).faded is Covariance.faded and isinstance(self.discount, float) and self.discount < 1:
            raise ValueError(f"A discount fades Z, so {type(form).__name__} must define faded.")

    def _check_steps(self) -> None:
        if callable(self.learning_rate):
            self._function("learning_rate")
        else:
            self._number("learning_rate", "[0, inf)")
        self._count("train_steps", least=0)
        self._count("batch_size")

    def with_num_arms(self, num_arms: int) -> Self:
        check_has_own_heads(self.network)
        return super().with_num_arms(num_arms)

    def static_settings(self) -> dict[str, str]:
        """The bonus and the trainer each have a state of their own."""
        parts = {"bonus": type(self.bonus).__name__, "trainer": type(self.trainer).__name__ if self.trainer else "None"}
        return super().static_settings() | parts

    def _parts(self) -> dict[str, Any]:
        """Returns the parts of a `Neural` learner, except for its recipe."""
        same = "bonus", "exploration", "regularization", "discount", "normalize", "train_every", "buffer_size"
        network = Network(self.network, self.num_arms, as_paths(self.trainable))
        parts = {"network": network, "covariance": self._given_form, "loss": loss_for(self.loss)}
        return {name: getattr(self, name) for name in same} | parts

    def _default_learner(self, recipe: type[Online] = Online, **changes: Any) -> Adaptive:
        trainer = self.trainer or Optimizer(self.optimizer, self.learning_rate)
        calibrates = self.normalize if self.calibrate is None else self.calibrate
        online = recipe(trainer, self.tuning or Tuning(), self.radius, calibrates, self.train_steps, self.batch_size)
        return Adaptive(online, has_sample=True, **self._parts() | changes)

    @property
    def _named_forms(self) -> dict[str, Covariance]:
        return {"full": Full(), "dual": Dual(self.buffer_size), "last_layer": LastLayer(), "diagonal": Diagonal()}

    @property
    def _given_form(self) -> Covariance | None:
        """The form of Z, unless the network is to decide it."""
        return self._named_forms.get(self.covariance) if isinstance(self.covariance, str) else self.covariance
