"""What an agent asks of its learner. Every step takes rows, and one round is a batch of one."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.settings import Settings
from neuralucb_jax.covariances import Features
from neuralucb_jax.learners.state import State
from neuralucb_jax.training.losses import SQUARED, Loss
from neuralucb_jax.training.replay import Rows

S = TypeVar("S")


class Encoding(NamedTuple):
    """What only a training can change about some arms. Every array starts with [rows, arms], or [rows, 1] if shared."""

    features: Any  # the vectors g
    parts: Any = None  # whatever else `predict` needs, such as a network's outputs


class Prediction(NamedTuple):
    """What is known of some arms now. Its arrays start as those of an `Encoding` do."""

    mean: Array  # as the rule sees it
    width: Array  # exploration · γ · uncertainty, in the units of the mean
    uncertainty: Array  # √(gᵀZ⁻¹g)
    features: Any  # the vectors g, prepared by Z
    parts: Any = None  # whatever else the learner needs in order to learn from these arms


class Feedback(NamedTuple):
    """Rows to learn from, in order."""

    rows: Rows
    valid: Array  # [rows]. The others may hold anything, and must change nothing
    weights: Any = 1.0  # [rows] if any were given, how many such rows each one stands for
    later: Any = 0  # [rows], how many rows after each one `fade` has already allowed for


class Due(NamedTuple):
    """The trainings that have fallen due."""

    times: Array
    most: int = 1  # that could have, after a batch of this size
    is_nearly_most: bool = False  # `times` is seldom less, so a loop of a fixed length wastes little
    num_steps: Array | None = None  # of the one training, if the caller has asked for a number


class Learner(Generic[S], Settings):
    """A model of the rewards with its uncertainty. It owns a state's `params`, `covariance`, `gamma` and `learner`."""

    def init(self, key: Array, blank: State[Any], variables: Any) -> State[S]:
        """Fills in its parts of a first state. If `blank` already has a network, an `MLP` keeps those widths."""
        raise NotImplementedError

    def encode(self, state: State[S], contexts: Any, heads: Array) -> Encoding:
        """Evaluates `contexts` [rows, ...] at the `heads` [rows, arms]: all heads in order, or one for each row."""
        raise NotImplementedError

    def predict(self, state: State[S], encoding: Encoding) -> Prediction:
        """Returns the means and the widths."""
        raise NotImplementedError

    def reserve(self, state: State[S], picks: Feedback, seen: Prediction) -> State[S]:
        """Narrows the widths as these rows would, which have no rewards yet, and leaves the means."""
        raise NotImplementedError

    def fade(self, state: State[S], count: Array) -> State[S]:
        """Applies the discount for `count` rows to come. If there is nothing to do, it returns `state` itself."""
        return state

    def observe(self, state: State[S], feedback: Feedback, seen: Prediction) -> State[S]:
        """Learns from rewards, given what it predicted for their arms: [rows, 1]. The counts include them already."""
        raise NotImplementedError

    def train(self, state: State[S], due: Due) -> State[S]:
        """Runs the trainings that are due, and changes nothing if none is."""
        return state

    def resize(self, state: State[S], like: State[S], change: ArmChange) -> State[S]:
        """Brings its parts to the shapes of `like`, after a change of the arms."""
        raise NotImplementedError

    def refreshed(self, state: State[S]) -> State[S]:
        """Computes anew whatever follows from its settings, after they have changed."""
        return state

    def simplified(self, state: State[S]) -> State[S]:
        """Sets to None what single rounds would leave as `init` made it, so that no code is compiled for that."""
        return state

    def defer(self, state: State[S], encoding: Encoding) -> tuple[State[S], Encoding]:
        """May put a `Deferred` in the place of a large Z, for rounds that are all in the `encoding`."""
        return state, encoding

    def settle(self, state: State[S]) -> State[S]:
        """Undoes `defer`, with the rounds' picks in Z."""
        return state

    def gradients(self, seen: Prediction) -> Features:
        """Returns the vectors g as they enter Z."""
        return seen.features

    def report(self, state: State[S]) -> dict[str, Array]:
        """Returns its part of `Agent.diagnose`."""
        return {"penalty": state.covariance.regularization}

    def accepts(self, rewards: Array) -> Array:
        """Marks the rewards that it can learn from."""
        return self.likelihood.accepts(rewards)

    def clipped(self, state: State[S], rewards: Array) -> Array:
        """Brings the rewards that it takes for outliers near the others."""
        return rewards

    def clock(self, state: State[S]) -> Array:
        """Returns a count of the observations that never stops, at whose multiples of `period` it trains."""
        return jnp.zeros_like(state.num_observations)

    def map_networks(self, state: State[S], function: Callable[[Any, State[Any]], State[Any]]) -> State[S]:
        """Replaces the state of each `Adaptive` in it that can train by epochs with `function(learner, state)`."""
        return state

    @property
    def period(self) -> int:
        """The observations between two trainings, or 0 if it needs none."""
        return 0

    @property
    def num_pieces(self) -> int:
        """In how many pieces it learns a batch at least. Each is predicted after the earlier ones have been learned."""
        return 1

    @property
    def likelihood(self) -> Loss:
        """Says what the units of its means are."""
        return SQUARED

    @property
    def has_network(self) -> bool:
        """Says whether `init` takes `variables`."""
        return False
