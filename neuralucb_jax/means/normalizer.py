"""The values of the setting `normalize`: what stands between the raw numbers and a network."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.base import Batch, Rows
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.scaling import Scaler


class Restraint(NamedTuple):
    """What keeps online training from fitting the noise."""

    penalty: Array | float  # c in the summed loss + c‖θ‖²/2
    decay: Array | float  # of the weights, per unit of learning rate, near `tuning.DECAY_ROWS` rows
    slowdown: Array | float = 1.0  # divides the optimiser's steps and the decay
    averaging: Array | float = 1.0  # multiplies the length of the Polyak average


class Normalizer(Protocol):
    """Each method's body here leaves the numbers as they are."""

    def init(self, context: Structure) -> Any:
        """Returns the state before any data."""
        return None

    def add(self, state: Any, batch: Batch) -> Any:
        """Takes note of a batch. Nothing that the other methods return changes until the next training."""
        return state

    def judge(self, state: Any, outputs: Array) -> tuple[Any, Array]:
        """Starts a training, given the network's `outputs` [rows, heads] on some stored rows.

        Also returns how many of the newest rows alone still hold, or 0 if all do.
        """
        return state, jnp.int32(0)

    def refit(self, state: Any, replay: Replay, count: Array) -> tuple[Any, Array]:
        """Follows the buffer after `count` observations. Also returns (a, b): a·f + b now means what f did."""
        return state, jnp.array([1, 0], replay.rows.rewards.dtype)

    def contexts(self, state: Any, contexts: Any) -> Any:
        """Returns what the network takes for `contexts` [rows, ...]."""
        return contexts

    def rows(self, state: Any, rows: Rows) -> Rows:
        """Returns the inputs and the targets for training, after a `refit`."""
        return rows

    def offset(self, state: Any) -> Array | float:
        """Returns what training adds to the outputs before it compares them with the targets."""
        return 0.0

    def predictions(self, state: Any, outputs: Array) -> Array:
        """Returns the means that the network's outputs stand for."""
        return outputs

    def lengths(self, state: Any, contexts: Any) -> Array | float:
        """Returns what each row's gradients are multiplied by."""
        return 1.0

    def gamma(self, state: Any, radius: Array | None) -> Array | float:
        """Returns γ in the units of the means."""
        return 1.0 if radius is None else radius

    def hidden_share(self, state: Any, count: Array) -> Array | float:
        """Returns the share of γ that is an `Allowance`."""
        return 0.0

    def clipped(self, state: Any, rewards: Array) -> Array:
        """Returns the rewards with outliers clipped."""
        return rewards

    def priority(self, state: Any, rewards: Array) -> Array:
        """Returns how much rows with these rewards are worth remembering."""
        return jnp.ones_like(rewards)

    def restraint(self, state: Any, regularization: Array, rows: Array) -> Restraint:
        """Returns how to train on this many rows, given λ."""
        return Restraint(0.0, 0.0)


@dataclasses.dataclass(frozen=True)
class Raw(Normalizer):
    """Leaves the numbers as they are."""

    defaults: tuning.LossDefaults

    def restraint(self, state: None, regularization: Array, rows: Array) -> Restraint:
        return Restraint(self.defaults.raw_penalty * regularization, self.defaults.raw_decay)


@dataclasses.dataclass(frozen=True)
class Standardizer(Normalizer):
    """Standardises the features, and the rewards if the loss allows that. Its state is a `Scaler`."""

    discount: AnyDiscount
    scales_rewards: bool

    def init(self, context: Structure) -> Scaler:
        return Scaler.create(context.size + 1, context.dtype)

    def refit(self, state: Scaler, replay: Replay, count: Array) -> tuple[Scaler, Array]:
        return super().refit(state.refit(replay, self.discount), replay, count)

    def contexts(self, state: Scaler, contexts: Any) -> Any:
        return state.features(contexts)

    def rows(self, state: Scaler, rows: Rows) -> Rows:
        rewards = state.targets(rows.rewards) if self.scales_rewards else rows.rewards
        return rows._replace(contexts=state.fitted_features(rows.contexts), rewards=rewards)

    def predictions(self, state: Scaler, outputs: Array) -> Array:
        outputs *= jnp.where(state.is_fitted, 1, tuning.UNTRAINED_WEIGHT)
        return state.rewards(outputs) if self.scales_rewards else outputs

    def gamma(self, state: Scaler, radius: Array | None) -> Array | float:
        return super().gamma(state, radius) * (state.reward_scale if self.scales_rewards else 1)

    def clipped(self, state: Scaler, rewards: Array) -> Array:
        return jnp.where(state.has_unit, state.clipped(rewards), rewards)
