"""What a round asks of an agent's beliefs about the rewards, whether they are one model's or a blend's."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax.agents.state import Signature, State
from neuralucb_jax.means.base import Prediction, Rows


class Picks(Protocol):
    """The picks so far among some predicted arms, which lower the widths that later picks see."""

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> "Picks":
        """Adds a pick if it is `valid`. The slots 0, 1, … are each used once, in order."""


class JointPicks(NamedTuple):
    """Counts each pick into several."""

    members: tuple[Any, ...]

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Picks:  # type: ignore[override]
        return JointPicks(tuple(picks.count(slot, row, arm, valid) for picks in self.members))


class Member(NamedTuple):
    """One of the models within a posterior, with its part of a state and of a prediction."""

    model: Any  # a `MeanAndWidth`
    state: State
    prediction: Any
    weight: Array | float  # its share in the means


class Posterior(Protocol):
    """Gives each arm a mean and a width, and learns from rewards."""

    def init(self, key: Array, signature: Signature, dtype: Any, variables: Any) -> State:
        """Returns the state before any data. Any network starts from `variables`, unless they are None."""

    @property
    def has_network(self) -> bool:
        """Says whether it has a use for `variables`."""

    def predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        """Evaluates the `heads` [rows, arms] of `contexts` [rows, ...]."""

    def models(self, state: State, prediction: Prediction | None = None) -> list[Member]:
        """Lists the models within it, through any depth of blends."""

    def vectors(self, prediction: Prediction) -> Array:
        """Returns each arm's g: [rows, arms, n]."""

    def scratch(self, state: State, prediction: Prediction, num_picks: int) -> Picks:
        """Prepares for picks among the predicted arms."""

    def with_picks(self, state: State, rows: Rows, prediction: Prediction, valid: Array) -> State:
        """Counts picks, given as to `learn`, into a state's widths alone, as a scratch would count them."""

    def in_order(self, state: State, prediction: Prediction, counts: Array) -> Prediction:
        """Scales each row's g by the discount that it would have as the `counts`-th [rows] next observation."""

    def width(self, state: State, prediction: Prediction, picks: Any, row: Any) -> Array:
        """Returns the widths [arms] of one row, given the picks so far."""

    def in_reward_units(self, mean: Array, width: Array) -> tuple[Array, Array]:
        """Returns a decision's mean and bonus."""

    def accepts(self, state: State, prediction: Prediction, rewards: Array | None) -> Array:
        """Marks the arms [rows, arms] that can be learned from: gᵀZ⁻¹g cannot overflow, and any reward is in range."""

    def clipped(self, state: State, rewards: Array) -> Array:
        """Returns the rewards with outliers clipped."""

    def learn(self, state: State, rows: Rows, prediction: Prediction, valid: Array) -> State:
        """Takes in the `valid` rows, which the state's counts include. The others, and their predictions, are zero."""

    def hidden_share(self, state: State) -> Array | float:
        """Returns the share of its widths that allows for rewards far larger than any so far."""

    def with_arms(self, state: State, new: Any, like: State, change: ArmChange) -> State:
        """Turns its state into one of the posterior `new`, which has other arms and whose first state is `like`."""

    def merge(self, function: Callable[[Any, State, State], State], state: State, other: State) -> State:
        """Replaces each model's part of `state` by `function(its MeanAndWidth, that part, its part of other)`."""

    @property
    def steady_rounds(self) -> int:
        """How many rounds can pass in which only Z changes."""

    @property
    def is_trained(self) -> bool:
        """Says whether it needs trainings. The methods below are only for one that does."""

    def steady_rounds_left(self, state: State) -> Array:
        """Returns how many of the steady rounds are left."""

    def trainings_due(self, before: State, state: State) -> Array:
        """Returns how many trainings fell due since `before`."""

    def trainings_for(self, num_rows: Array) -> Array:
        """Returns how many trainings are worth running for this many new rows, which need not be a whole number."""

    def train(self, state: State, num_steps: Any) -> State:
        """Runs one training."""
