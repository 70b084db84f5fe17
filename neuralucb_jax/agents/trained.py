"""The settings of every agent that trains a network."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import optax

from neuralucb_jax._core.settings import Settings, check_choice, static
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.bonuses import Bonus, Confidence
from neuralucb_jax.covariances import Covariance, Diagonal, Dual, Full, LastLayer
from neuralucb_jax.networks import MLP
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.fitting import check_has_own_heads
from neuralucb_jax.networks.variables import as_paths
from neuralucb_jax.training.calibration import Calibration
from neuralucb_jax.training.embeddings import Embedding
from neuralucb_jax.training.losses import LOSSES
from neuralucb_jax.training.regression import Regression
from neuralucb_jax.training.replay import Memory
from neuralucb_jax.training.scaling import Scaling


class Tuning(Settings):
    """The parts of the default learner, whose fields are its tuned numbers, and those of `NeuralUCB` itself.

    Args:
        refit_share: it refits when this share of the recent rows is new.
        averaged_share: θ is the Polyak average over about this share of the steps, which lowers its noise.
        kalman: the share of each Kalman step that moves the last layer.
        newton: the share of the way to the last layer's least-squares weights that a refit goes.
        anchoring: the penalty pulls the hidden layers toward this share of their random first weights. At 0 they would
            lose sight of any input that has not yet mattered, and a context that is new in it would get no bonus.
        newcomer: multiplies the width of an arm from `add_arms`, which missed the large γ of the first rounds.
        stiffness: multiplies the Fisher information by which a long log holds θ. Its diagonal alone would leave the
            directions free in which many weights act together.
    """

    refit_share: float = 1 / 6
    averaged_share: float = 0.08
    kalman: float = 1.0
    newton: float = 1.0
    anchoring: float = 0.4
    newcomer: float = 6.0
    stiffness: float = 8.0
    scaling: Scaling = Scaling()
    calibration: Calibration = Calibration()
    memory: Memory = Memory()
    embedding: Embedding = Embedding()
    regression: Regression = Regression()


class TrainedAgent(Agent, kw_only=True):
    """`NeuralUCB` documents these settings."""

    __slots__ = ("_left_open",)  # the settings that were given as None. It is no setting, so `vars` must not show it

    exploration: float = None  # type: ignore[assignment]
    regularization: float = None  # type: ignore[assignment]
    network: Any = static(default=MLP())
    trainable: Sequence[str] | None = static(default=None)
    covariance: str | Covariance = static(default="auto")
    bonus: Bonus = Confidence()
    loss: str = static(default="squared")
    normalize: bool = static(default=True)
    calibrate: bool | None = static(default=None)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=functools.partial(optax.adam, b1=0.7))
    learning_rate: Any = None
    train_every: int = static(default=10)
    train_steps: int = static(default=4)
    batch_size: int = static(default=64)
    buffer_size: int = static(default=10_000)
    tuning: Tuning | None = None  # None has no leaves, for each of which a call from Python would pay

    def __post_init__(self) -> None:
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

    def _accepts(self, reward: Any) -> Any:
        return LOSSES[self.loss].accepts(reward)

    def _for_arms(self, num_arms: int) -> Self:
        check_has_own_heads(self.network)
        return super()._for_arms(num_arms)

    @property
    def _train_every(self) -> int:
        return self.train_every

    @property
    def _named_forms(self) -> dict[str, Covariance]:
        return {"full": Full(), "dual": Dual(self.buffer_size), "last_layer": LastLayer(), "diagonal": Diagonal()}

    @property
    def _given_form(self) -> Covariance | None:
        """The form of Z, unless the network is to decide it."""
        return self._named_forms.get(self.covariance) if isinstance(self.covariance, str) else self.covariance

    @property
    def _calibrates(self) -> bool:
        return self.normalize if self.calibrate is None else self.calibrate

    @property
    def _tuning(self) -> Tuning:
        return self.tuning or Tuning()
