"""The values of the setting `normalize`: what stands between the raw numbers and a network."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.names import saved_as
from neuralucb_jax.means.base import Rows
from neuralucb_jax.means.scaling import Moments, Scaler


class Normalizer(Protocol):
    """Each method's body here leaves the numbers as they are."""

    def init(self, context: jax.ShapeDtypeStruct) -> Any:
        """Returns the state before any data."""
        return None

    def add(self, state: Any, rows: Rows, valid: Array) -> Any:
        """Takes note of the `valid` rows. The map does not change until the next `refit`."""
        return state

    def refit(self, state: Any, count: Array, kept: Array | float) -> Any:
        """Follows the `count` rows so far. A discount has left the share `kept` of the past since the last refit."""
        return state

    def contexts(self, state: Any, contexts: Array) -> Array:
        """Returns what the network takes for `contexts` [rows, ...]."""
        return contexts

    def rows(self, state: Any, rows: Rows) -> Rows:
        """Returns the inputs and the targets for training, after a `refit`."""
        return rows

    def predictions(self, state: Any, outputs: Array) -> Array:
        """Returns the means that the network's outputs stand for."""
        return outputs

    def gamma(self, state: Any, radius: Array | None) -> Array | float:
        """Returns γ in the units of those means."""
        return 1.0 if radius is None else radius

    def is_open_ended(self, state: Any) -> Array:
        """Says whether rewards above all those seen are to be expected."""
        return jnp.bool(False)


class Raw(Normalizer):
    """Leaves the numbers as they are."""


@saved_as(moments="moments", scaler="scaler")
class Statistics(NamedTuple):
    """The state of a `Standardizer`."""

    moments: Moments
    scaler: Scaler


@dataclasses.dataclass(frozen=True)
class Standardizer(Normalizer):
    """Standardises the features, and the rewards if the loss allows that."""

    discount: AnyDiscount
    scales_rewards: bool

    def init(self, context: jax.ShapeDtypeStruct) -> Statistics:
        return Statistics(
            Moments.create(context.size + 1, context.dtype), Scaler.create(context.size + 1, context.dtype)
        )

    def add(self, state: Statistics, rows: Rows, valid: Array) -> Statistics:
        return state._replace(moments=state.moments.add(rows.contexts, rows.rewards, valid, self.discount))

    def refit(self, state: Statistics, count: Array, kept: Array | float) -> Statistics:
        return state._replace(scaler=state.scaler.refit(state.moments, count.astype(state.moments.mean.dtype), kept))

    def contexts(self, state: Statistics, contexts: Array) -> Array:
        return state.scaler.features(contexts)

    def rows(self, state: Statistics, rows: Rows) -> Rows:
        rewards = state.scaler.targets(rows.rewards) if self.scales_rewards else rows.rewards
        return Rows(state.scaler.fitted_features(rows.contexts), rows.heads, rewards)

    def predictions(self, state: Statistics, outputs: Array) -> Array:
        outputs *= jnp.where(state.scaler.is_fitted, 1, tuning.UNTRAINED_WEIGHT)
        return state.scaler.rewards(outputs) if self.scales_rewards else outputs

    def gamma(self, state: Statistics, radius: Array | None) -> Array | float:
        if not self.scales_rewards:
            return super().gamma(state, radius)
        return state.scaler.optimism if radius is None else radius * state.scaler.reward_scale

    def is_open_ended(self, state: Statistics) -> Array:
        return ~state.moments.best_reward_recurs & self.scales_rewards
