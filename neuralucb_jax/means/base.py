"""What an agent asks of its model of the rewards."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.features import Features
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.losses import Loss
from neuralucb_jax.widths.base import Covariance
from neuralucb_jax.widths.ids import Ids


@saved_as(contexts="contexts", arms="arms", rewards="rewards", folds="folds")
class Rows(NamedTuple):
    """Observations, as they were given."""

    contexts: Any  # [rows, ...] in each leaf, the played arm's
    arms: Array  # [rows]
    rewards: Array  # [rows]
    folds: Any = None  # [rows], 0 or 1, where embeddings are cross-fitted

    def heads(self, num_heads: int) -> Array:
        """Returns the output [rows, 1] that predicts each: its arm's own, or the one that all arms share."""
        return self.arms[:, None] * (num_heads > 1)


class Prediction(NamedTuple):
    """What is known of some arms. Every array starts with [rows, arms], or [rows, 1] if the arms share it."""

    mean: Array  # as the rule sees it
    features: Any  # the vectors g, prepared by Z
    stretch: Any = None  # if given, it multiplies g in the width, but not in Z
    ids: tuple[Ids, ...] = ()  # the categories whose counts add to the width


class Batch(NamedTuple):
    """Observations to learn from, in order. Those that are not `valid` are zero."""

    rows: Rows
    valid: Array  # [rows]
    means: Array  # [rows], as they were predicted
    features: Features  # [rows, 1], each multiplied by its factor
    factors: Array | float  # [rows], the root of the weight that the discount leaves each at the batch's end
    kept: Array | float  # the weight that it leaves the rows before the batch


class Mean(Protocol):
    """A model of the rewards, which also gives the vectors g that enter Z.

    Its state is a `flax.struct` node with a field `params`. `contexts` is [rows, ...], and `heads` [rows, arms] holds
    every head in order, or one for each row.
    """

    @property
    def loss(self) -> Loss:
        """Says which rewards are taken, and what the units of the predictions are."""

    def init(self, key: Array, context: Structure, regularization: Array) -> tuple[Any, Covariance]:
        """Returns its state and Z before any data."""

    def predict(self, state: Any, covariance: Any, contexts: Any, heads: Array) -> Prediction:
        """Returns the means and the vectors."""

    def learn(self, state: Any, covariance: Any, batch: Batch) -> tuple[Any, Covariance]:
        """Takes the batch into its state and into Z."""

    def gamma(self, state: Any, radius: Array | None) -> Array | float:
        """Returns γ in the units of the predictions, given the theory's radius if the agent has one."""

    def with_arms(self, state: Any, like: Any, change: ArmChange) -> Any:
        """Returns its state in the shapes of `like`, with each new arm at the others' average."""


@runtime_checkable
class Pretrainable(Protocol):
    """A mean that may be built on a network."""

    @property
    def has_network(self) -> bool:
        """Says whether this one is."""

    def starting_from(self, variables: Any) -> Mean:
        """Returns the mean whose `init` gives that network these variables, unless they are None."""


@runtime_checkable
class TrainedMean(Mean, Protocol):
    """A mean whose parameters move only at trainings, which fall due as rewards are observed."""

    @property
    def train_every(self) -> int:
        """The observations between trainings."""

    def clipped(self, state: Any, rewards: Array) -> Array:
        """Returns the rewards with outliers clipped."""

    def hidden_share(self, state: Any, count: Array) -> Array | float:
        """Returns the share of γ that allows for rewards far larger than any of the `count` so far."""

    def penalty(self, state: Any, regularization: Array) -> Array:
        """Returns the c with which c‖θ‖²/2 is now added to the summed loss, given λ."""

    def steady_rounds_left(self, state: Any) -> Array:
        """Returns after how many more observations a training, or a fading of Z, is due."""

    def in_order(self, state: Any, prediction: Prediction, counts: Array) -> Prediction:
        """Gives each row's vectors the weight in Z that they would have as the `counts`-th [rows] next observation."""

    def trainings_due(self, before: Any, state: Any) -> Array:
        """Returns how many trainings fell due since the state `before`."""

    def trainings_for(self, num_rows: Array) -> Array:
        """Returns how many trainings are worth running for this many new rows, which need not be a whole number."""

    def train(self, state: Any, covariance: Any, count: Array, num_steps: Any) -> tuple[Any, Covariance, Array]:
        """Trains after `count` observations, for `num_steps` unless that is None. Also says whether it diverged."""


@runtime_checkable
class FeatureLearner(Protocol):
    """A trained mean whose vectors g are learned too, so that a row's g depends on when it is taken."""

    @property
    def keeps_rows_in_z(self) -> bool:
        """Says whether a row stays in Z after the next training."""

    def with_ids(self, state: Any, rows: Rows, valid: Array) -> Any:
        """Counts the categories' values in the `valid` rows, and learns nothing from them."""

    def rebuilt_covariance(self, state: Any, regularization: Array) -> Covariance:
        """Returns the Z of the rows that it still holds, with their vectors as they are now."""
