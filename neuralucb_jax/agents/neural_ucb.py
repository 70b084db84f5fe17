"""The settings of NeuralUCB: by default, as its paper has it, and as its authors' scripts have it."""

from collections.abc import Callable
from typing import Any, Self

import optax

from neuralucb_jax._core.settings import static
from neuralucb_jax.agents.trained import TrainedAgent
from neuralucb_jax.learners.authors import Authors
from neuralucb_jax.learners.neural import Neural
from neuralucb_jax.learners.paper import Paper
from neuralucb_jax.networks.mlp import NTKMLP, BlockMLP
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.training.losses import SQUARED, loss_for
from neuralucb_jax.training.tuning import Tuning


class NeuralUCB(TrainedAgent):
    """Plays the highest f(x; θ) + exploration · γ · √(gᵀZ⁻¹g), where g is the gradient of the network f.

    It takes the settings of `Agent`, and these.

    Args:
        exploration: None is 0.3, or 0.1 if Z covers all of θ and is not diagonal, since such gradients are longer.
        regularization: λ, in Z and in the penalty on the weights. None is 1.
        network: a Linen module, a function from `nnx.Rngs` to an NNX module, or an `(init, apply)` pair. It maps one
            context to a number, or to `num_arms` numbers.
        trainable: paths below the network's "params", such as "head" or "encoder/layer_3", each with all below it.
            The rest never changes, and stays out of Z. None is all of them.
        covariance: "full", "dual" (as exact, for large networks), "last_layer" or "diagonal". "auto" is "last_layer"
            if the network ends in a dense layer, and otherwise "full" up to 2,000 parameters and "diagonal" beyond.
            It may also be an empty `covariances.Covariance`.
        bonus: a `bonuses.Bonus`, which `exploration` multiplies. By default γ · √(gᵀZ⁻¹g).
        loss: "squared" for any real reward, "logistic" for rewards from 0 to 1, or a function of one prediction and
            one reward, both in the reward's units, such as `optax.huber_loss`.
        normalize: standardises features and rewards, from the past only.
        calibrate: lets the errors on new rewards set γ and the penalty. Otherwise γ is 1 in the units of the network's
            output, and the penalty is λ. None follows `normalize`.
        optimizer: a function from the learning rate to an optax optimiser. By default Adam with b1 = 0.7.
        learning_rate: what `optimizer` is called with, or an optax schedule over the gradient steps that gives it.
            None is 0.01.
        train_every: the observations between trainings.
        train_steps: the gradient steps in each training.
        batch_size: the rows in each step.
        buffer_size: the newest observations that are kept for training, and by the dual form. Training also has a
            weighted sample of the older ones, three quarters as large.
        trainer: a `Trainer`, which takes the place of `optimizer` and `learning_rate`.
        tuning: a `Tuning` with other numbers for the learner's mechanisms, for an ablation. None has the defaults.
    """

    algorithm = "NeuralUCB"

    @classmethod
    def paper(cls, width: int, depth: int, *, unit_norm: bool = True, **settings: Any) -> "NeuralUCB":
        """Returns the algorithm of Zhou, Li and Gu to the letter.

        It has their mirrored network, the full Z and their γ_t, and after every round it takes J full-batch steps from
        θ₀ on Σ (f − r)²/2 + mλ‖θ − θ₀‖²/2. Any setting of `NeuralUCB` may be passed, and these differ or are new.

        Args:
            width: m, which must be even.
            depth: L, the number of weight matrices.
            unit_norm: scales each context to length 1, as the theory assumes. That erases any signal in its length.
            radius: by default `ConfidenceRadius(noise=0.03, norm=0.1)`, since the theory's own values explore too much.
            learning_rate: η. None is the theory's 1/(mtL + mλ), at the current round t.
            train_steps: J, by default 200. None is t.
            batch_size: None for full batches, or the rows in each stochastic step.
            mean_loss: divides the loss by t, as the paper's experiments do. It matters only to an η that you give.
            optimization_term: adds (λ + C·tL)(1 − ηmλ)^(J/2) √(t/λ) to γ_t, which is enormous at any affordable J.
            optimization_constant: C.
        """
        if cls is not NeuralUCB:
            raise ValueError(f"The paper has no {cls.__name__}. For another rule, use NeuralUCB.paper(..., rule=...).")
        if "network" in settings:
            raise ValueError("NeuralUCB.paper builds its own network. For one of yours, use NeuralUCB(network=...).")
        return PaperNeuralUCB(network=NTKMLP(width, depth, mirrored=True, unit_norm=unit_norm)).replace(**settings)

    @classmethod
    def authors(cls, regularization: float = 1e-3, nu: float = 1.0, **settings: Any) -> "NeuralUCB":
        """Returns the algorithm of the authors' scripts (uclaml/NeuralUCB), which most papers use as their baseline.

        A network of 100 ReLU units sees each arm's context at length 1. Z is diagonal, and the bonus is √(λν Σ g²/Z).
        After each of the first 2,000 rounds, and then every 100, SGD goes on from the last weights with the weight
        decay λ. It takes single rows in a shuffled order, and stops after 1,000 steps or after a pass whose mean loss
        is at most 0.001. From round 2,000 on, the scripts store only the rows of the rounds in which they train. This
        stores every row, up to a `buffer_size` of 15,000.

        Args:
            regularization: λ.
            nu: ν.
            settings: those of `NeuralUCB`. With `num_arms`, the shared context is put into each arm's block of inputs.
        """
        if cls is not NeuralUCB:
            raise ValueError(f"The scripts have no {cls.__name__}. For another rule, use NeuralUCB.authors(rule=...).")
        return AuthorsNeuralUCB(regularization=regularization, nu=nu).replace(**settings)

    def assemble(self) -> Neural:
        return self._default_learner()


class NTKUCB(NeuralUCB):
    """The NTK bandit: a trained network gives the mean, but Z is built from its gradients at θ₀.

    They are taken at the standardised context, which settles as the scales do. With `normalize=False` they never
    move. With `covariance="dual"` or `"full"`, their products are the whole network's tangent kernel.
    """

    algorithm = "NTKUCB"

    def assemble(self) -> Neural:
        return self._default_learner(takes_initial_gradients=True)


class PaperNeuralUCB(NeuralUCB, kw_only=True):
    """What `NeuralUCB.paper` returns, and documents."""

    algorithm = "NeuralUCB.paper"

    radius: ConfidenceRadius | None = ConfidenceRadius(noise=0.03, norm=0.1)
    covariance: Any = static(default="full")
    normalize: bool = static(default=False)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=optax.sgd)
    train_every: int = static(default=1)
    train_steps: Any = static(default=200)
    batch_size: Any = static(default=None)
    mean_loss: bool = static(default=False)
    optimization_term: bool = static(default=False)
    optimization_constant: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._flag("mean_loss")
        self._flag("optimization_term")
        self._number("optimization_constant", "[0, inf)")
        if self.calibrate:
            raise ValueError(
                "The paper takes γ from its radius and its penalty from λ. For calibrate, use NeuralUCB()."
            )
        if self.trainer:
            raise ValueError("The paper trains by gradient descent from θ₀. For a trainer, use NeuralUCB().")
        if not isinstance(self.network, NTKMLP):
            raise ValueError(f"NeuralUCB.paper needs an NTKMLP, but network is {type(self.network).__name__}.")
        if self.optimization_term and self.learning_rate is not None:
            rate = self.learning_rate * self.network.width * self.regularization
            if isinstance(rate, float) and rate >= 1:
                raise ValueError(f"The optimisation term needs ηmλ < 1, but it is {rate:g}. Lower learning_rate.")

    def _defaults(self) -> dict[str, float]:
        return {"exploration": 1.0, "regularization": 1.0}

    def _check_steps(self) -> None:
        if self.learning_rate is not None:
            self._number("learning_rate", "[0, inf)")
        if self.train_steps is not None:
            self._count("train_steps", least=0)
        if self.batch_size is not None:
            self._count("batch_size")

    def assemble(self) -> Neural:
        recipe = Paper(
            radius=self.radius,
            learning_rate=self.learning_rate,
            optimization_constant=self.optimization_constant if self.optimization_term else None,
            scaling=(self.tuning or Tuning()).scaling,
            width=self.network.width,
            depth=self.network.depth,
            optimizer=self.optimizer,
            train_steps=self.train_steps,
            batch_size=self.batch_size,
            mean_loss=self.mean_loss,
        )
        loss = loss_for(self.loss)._replace(curvature=SQUARED.curvature)  # every row has the weight 1 in its Z
        return Neural(recipe, least_pending=1.0, **self._parts()).replace(loss=loss)


class AuthorsNeuralUCB(NeuralUCB, kw_only=True):
    """What `NeuralUCB.authors` returns, and documents."""

    algorithm = "NeuralUCB.authors"

    network: Any = static(default=BlockMLP())
    covariance: Any = static(default="diagonal")
    normalize: bool = static(default=False)
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=optax.sgd)
    train_every: int = static(default=1)
    train_steps: int = static(default=1_000)
    batch_size: int = static(default=1)
    buffer_size: int = static(default=15_000)
    nu: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._number("nu", "[0, inf)")
        self._number("learning_rate", "[0, inf)")
        fixed = {"covariance": "diagonal", "normalize": False, "calibrate": None, "batch_size": 1, "radius": None}
        for name, value in (fixed | {"loss": "squared", "trainer": None}).items():
            if getattr(self, name) != value:
                raise ValueError(f"The authors' scripts have {name}={value!r}. To change that, use NeuralUCB().")

    def _defaults(self) -> dict[str, float]:
        return {"exploration": 1.0, "regularization": 1e-3, "learning_rate": 0.01}

    def assemble(self) -> Neural:
        return Neural(Authors(self.nu, self.learning_rate, self.optimizer, self.train_steps), **self._parts())

    def with_num_arms(self, num_arms: int) -> Self:
        raise ValueError("The authors' network has a block of inputs for each arm, so its arms cannot change.")
