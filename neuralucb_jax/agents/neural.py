"""NeuralUCB: a trained network gives the mean, and its gradient the width."""

import functools
from collections.abc import Callable
from typing import Any

import optax

from neuralucb_jax._core import tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax.agents.designs import Design, design
from neuralucb_jax.agents.trained import TrainedAgent, network_mean
from neuralucb_jax.means.losses import LOSSES
from neuralucb_jax.means.normalizer import Standardizer
from neuralucb_jax.means.paper import PaperTrainer
from neuralucb_jax.networks import NTKMLP
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.widths.forms import FORMS


class NeuralUCB(TrainedAgent, kw_only=True):
    """Plays the highest f(x; θ) + exploration · γ · √(gᵀZ⁻¹g), where g is the gradient of the network f.

    It takes the settings of `Agent`, and these.

    Args:
        exploration: None is 0.3 for the squared loss, or 0.1 if `covariance` is "full" or "dual", and 0.6 for the
            logistic loss. From 7 arms to 28, it rises to 1.4 times that. With a context per arm it is 0.8 times that.
        regularization: λ, in Z and in the penalty on the weights. None is 1, or 0.25 with a context per arm.
        network: a Linen module, a function from `nnx.Rngs` to an NNX module, or an `(init, apply)` pair. It maps one
            context to a number, or to `num_arms` numbers.
        trainable: paths below the network's "params", such as "head" or "encoder/layer_3", each with all below it.
            The rest never changes, and stays out of Z. None is all of them.
        covariance: "full", "dual" (as exact, for large networks), "last_layer" or "diagonal". "auto" is "last_layer"
            if the network ends in a dense layer, and otherwise "full" up to 2,000 parameters and "diagonal" beyond.
        loss: "squared" for any real reward, or "logistic" for rewards from 0 to 1.
        normalize: standardises features and rewards, from the past only, and lets the errors on new rewards set γ and
            the penalty.
        optimizer: a function from the learning rate to an optax optimiser. By default Adam with b1 = 0.7.
        learning_rate: what `optimizer` is called with, or an optax schedule over the gradient steps that gives it.
            None is 0.006 for the squared loss and 0.01 for the logistic, and a third of that with a context per arm.
        train_every: the observations between trainings.
        train_steps: the gradient steps in each training.
        batch_size: the rows in each step.
        buffer_size: the newest observations that are kept for training, and by the dual form. Training also has a
            weighted sample of the older ones, three quarters as large.
    """

    covariance: str = static(default="auto")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("covariance", self.covariance, FORMS)

    def _usual_exploration(self) -> float:
        is_exact = self.loss == "squared" and self.covariance in ("full", "dual")
        return tuning.EXACT_EXPLORATION if is_exact else super()._usual_exploration()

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


class NTKUCB(NeuralUCB):
    """The NTK bandit: a trained network gives the mean, but Z is built from its gradients at θ₀.

    They are taken at the standardised context, which settles as the normaliser does. With `normalize=False` they never
    move. With `covariance="dual"` or `"full"`, their products are the whole network's tangent kernel.
    """


class PaperNeuralUCB(NeuralUCB, kw_only=True):
    """What `NeuralUCB.paper` returns, and documents."""

    radius: ConfidenceRadius | None = ConfidenceRadius(noise=0.03, norm=0.1)
    covariance: str = static(default="full")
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


@design.register
def _neural(agent: NeuralUCB, discount: AnyDiscount) -> Design:
    return Design("NeuralUCB", network_mean(agent, discount, form=FORMS[agent.covariance]))


@design.register
def _ntk(agent: NTKUCB, discount: AnyDiscount) -> Design:
    return Design("NTKUCB", network_mean(agent, discount, form=FORMS[agent.covariance], gradients_at_start=True))


@design.register
def _paper(agent: PaperNeuralUCB, discount: AnyDiscount) -> Design:
    steps = agent.optimizer, agent.learning_rate, agent.train_steps, agent.batch_size
    trainer = PaperTrainer(*steps, agent.mean_loss, agent.network.width, agent.network.depth)
    error = functools.partial(trainer.error, constant=agent.optimization_constant) if agent.optimization_term else None
    loss = LOSSES[agent.loss]._replace(curvature=None)
    parts = {
        "loss": loss,
        "normalizer": Standardizer(discount, loss.has_units),
        "trainer": trainer,
        "sampled_rows": 0,
        "least_owed": 1.0,
    }
    return Design("NeuralUCB.paper", network_mean(agent, discount, form=FORMS[agent.covariance], **parts), error)
