"""The default normaliser of a network: it standardises, and lets the network's errors set γ and the training."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.allowance import Allowance, growth, search
from neuralucb_jax.means.base import Batch, Rows
from neuralucb_jax.means.errors import Errors, Prequential
from neuralucb_jax.means.losses import Loss
from neuralucb_jax.means.normalizer import Restraint, Standardizer
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.scaling import Scaler
from neuralucb_jax.means.statistics import horizon


@saved_as(
    scaler="scaler", errors="errors", allowance="allowance", baseline="baseline", unfitted="unfitted", gamma="gamma"
)
class Calibration(struct.PyTreeNode):
    """The state of a `Calibrator`."""

    scaler: Scaler
    errors: Prequential
    allowance: Allowance
    baseline: Array  # the least mean that is predicted, or under the logistic loss what is added to the logits
    unfitted: Array  # [2], the rows since the scaler's last fit, and the wild rewards among them
    gamma: Array  # without a radius

    @classmethod
    def create(cls, scaler: Scaler, loss: Loss) -> Self:
        """Returns the state before any data."""
        dtype = scaler.center.dtype
        baseline, gamma = jnp.array([-float(jnp.finfo(dtype).max) * loss.has_units, 1], dtype)
        return cls(scaler, Prequential.create(dtype), Allowance.create(dtype), baseline, jnp.zeros(2, dtype), gamma)


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """A `Normalizer`. docs/mathematics.md has its equations."""

    loss: Loss
    discount: AnyDiscount
    num_heads: int

    def init(self, context: Structure) -> Calibration:
        return Calibration.create(self._plain.init(context), self.loss)

    def add(self, state: Calibration, batch: Batch) -> Calibration:
        scaler, rewards, valid = state.scaler, batch.rows.rewards, batch.valid
        predicted = (self.loss.expected(batch.means) - scaler.center[-1]) / scaler.reward_scale
        new = Errors.of(predicted, scaler.targets(rewards), rewards, valid & scaler.has_unit)
        counts = jnp.sum(jnp.stack([valid, valid & (scaler.clipped(rewards) != rewards)]), axis=1, dtype=rewards.dtype)
        return state.replace(
            errors=state.errors.replace(new=state.errors.new.plus(new)),
            allowance=state.allowance.add(rewards, valid),
            unfitted=state.unfitted + counts,
        )

    def judge(self, state: Calibration, outputs: Array) -> tuple[Calibration, Array]:
        unit = state.scaler.reward_scale
        variance = jnp.nan_to_num(jnp.var(self.loss.expected(self.predictions(state, outputs)) / unit))
        errors = state.errors.updated(variance, unit, self.discount)
        is_stale = errors.show_new_units(state.allowance.peak / unit)
        fresh = Calibration.create(jax.tree.map(jnp.zeros_like, state.scaler), self.loss)
        state = tree_where(is_stale, fresh, state.replace(errors=errors))
        return state, jnp.where(is_stale, errors.run.rows, 0).astype(jnp.int32)

    def refit(self, state: Calibration, replay: Replay, count: Array) -> tuple[Calibration, Array]:
        rows = self.discount.total(jnp.minimum(replay.stored, replay.recent).astype(state.gamma.dtype))
        share = jnp.where(state.unfitted[1] > 0, tuning.HASTY_REFIT_SHARE, tuning.REFIT_SHARE)
        is_due = ~state.scaler.is_fitted | (state.unfitted[0] >= share * rows)
        new = repeat(is_due, lambda _, both: (self._refitted(*both), both[1]), (state, replay), most=1)[0]
        old_unit, unit = state.scaler.reward_scale, new.scaler.reward_scale
        # If there was no unit yet, or only a wild value's, the outputs are no guide to the rewards.
        carries_over = state.scaler.has_unit & (old_unit < tuning.LARGEST_RESCALING * unit)
        ratio = jnp.where(carries_over, old_unit / unit, 1)
        if self.loss.has_units:
            slope, shift = ratio, (state.scaler.center[-1] - new.scaler.center[-1]) / unit
        else:
            slope, shift = jnp.ones_like(ratio), state.baseline - new.baseline
        new = new.replace(errors=new.errors.rescaled(ratio))
        gamma = self.calibrated_gamma(new, count.astype(unit.dtype))
        return new.replace(gamma=gamma), jnp.stack([slope, jnp.where(carries_over, shift, 0)])

    def contexts(self, state: Calibration, contexts: Any) -> Any:
        return self._plain.contexts(state.scaler, contexts)

    def rows(self, state: Calibration, rows: Rows) -> Rows:
        return self._plain.rows(state.scaler, rows)

    def offset(self, state: Calibration) -> Array | float:
        return 0.0 if self.loss.has_units else state.baseline

    def predictions(self, state: Calibration, outputs: Array) -> Array:
        # An arm that is predicted far below any reward could never be lifted by its bonus.
        means = self._plain.predictions(state.scaler, outputs)
        return jnp.maximum(means, state.baseline) if self.loss.has_units else means + state.baseline

    def lengths(self, state: Calibration, contexts: Any) -> Array:
        # A heavier penalty is a narrower prior, and shorter gradients tell Z so.
        return state.scaler.novelty(contexts) / jnp.sqrt(1 + tuning.NOISE_PRIOR * self._steadiness(state))

    def gamma(self, state: Calibration, radius: Array | None) -> Array | float:
        return state.gamma if radius is None else self._plain.gamma(state.scaler, radius)

    def hidden_share(self, state: Calibration, count: Array) -> Array | float:
        return state.allowance.size(state.scaler, count) / state.gamma if self.loss.has_units else 0.0

    def clipped(self, state: Calibration, rewards: Array) -> Array:
        return self._plain.clipped(state.scaler, rewards)

    def priority(self, state: Calibration, rewards: Array) -> Array:
        return jnp.minimum(jnp.abs(state.scaler.targets(rewards)), sizes.LARGEST_ERROR) + tuning.LEAST_PRIORITY

    def restraint(self, state: Calibration, regularization: Array, rows: Array) -> Restraint:
        caution, steadiness, defaults = state.errors.caution, self._steadiness(state), self.loss.defaults
        least = tuning.PENALTY * regularization * jnp.minimum(state.errors.factor, 1)
        # A logit moves by 1/spread for each standard unit of the reward, so less is needed to hold it back.
        unit = 1 if self.loss.has_units else state.scaler.scale[-1]
        return Restraint(
            penalty=least + defaults.noise_penalty * caution * unit * jnp.sqrt(rows),
            decay=tuning.DECAY + defaults.noise_decay * caution,
            slowdown=1 + tuning.NOISE_SLOWDOWN * steadiness,
            averaging=1 + tuning.NOISE_AVERAGING * steadiness,
        )

    @property
    def _plain(self) -> Standardizer:
        return Standardizer(self.discount, self.loss.has_units)

    def _steadiness(self, state: Calibration) -> Array:
        """From 0 to 1. It is near 1 only if the rewards are nearly all noise, and the network is prone to fit it."""
        errors = state.errors
        return jnp.minimum(errors.caution, 1) * errors.noise**tuning.STEADY_POWER * state.scaler.is_fitted

    def _refitted(self, old: Calibration, replay: Replay) -> Calibration:
        scaler, rows = old.scaler.refit(replay, self.discount), horizon(replay, self.discount)
        allowance = old.allowance.refit(old.scaler, scaler, replay, self.discount, old.unfitted[0])
        state = old.replace(scaler=scaler, allowance=allowance, unfitted=jnp.zeros_like(old.unfitted))
        if self.loss.has_units:
            return state.replace(baseline=jnp.where(scaler.has_unit, scaler.low[-1], old.baseline))
        rate = jnp.clip(scaler.center[-1], 0, 1)
        return state.replace(baseline=jnp.log((rows * rate + 1) / (rows * (1 - rate) + 1)))

    def calibrated_gamma(self, state: Calibration, count: Array) -> Array:
        """Returns γ for an agent without a radius."""
        early = 1 / (1 + count / tuning.EARLY_ROWS)
        deviations = tuning.OPTIMISM * growth(count)
        deviations *= search(count, state.errors.noise, self.num_heads, tuning.NETWORK_SEARCH_POWER)
        deviations *= (1 + tuning.EARLY_OPTIMISM * early) * (1 + tuning.NOISE_OPTIMISM * self._steadiness(state))
        if not self.loss.has_units:
            return deviations
        sigma = state.scaler.reward_scale * jnp.sqrt(state.errors.variance)
        return deviations * sigma + state.allowance.size(state.scaler, count)
