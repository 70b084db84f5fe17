"""The default learner: `Neural`, with the mechanisms that let it run untuned on raw inputs.

every reward        a Kalman step moves the last layer. It waits in `correction` until a training folds it into θ
                    under a discount, the `level` that all arms share follows the error
every training      the errors on new rewards set the penalty and γ (`online`)
as the rows grow    the scales and the last layer's Z are computed anew from the replay buffer (`refit`)
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.packing import packed_like, unpacked
from neuralucb_jax._core.sums import saturating_add
from neuralucb_jax.contexts.structure import categories_of
from neuralucb_jax.covariances import LastLayer
from neuralucb_jax.covariances.base import measured
from neuralucb_jax.covariances.full import Spread
from neuralucb_jax.learners import ids, refit
from neuralucb_jax.learners.base import Due, Encoding, Feedback, Prediction
from neuralucb_jax.learners.neural import Neural
from neuralucb_jax.learners.online import AdaptiveState, Online, OnlineState
from neuralucb_jax.learners.state import State
from neuralucb_jax.networks.inputs import places_of
from neuralucb_jax.training import level
from neuralucb_jax.training.calibration import Errors
from neuralucb_jax.training.embeddings import IdCounts, out_of_fold
from neuralucb_jax.training.flags import FlagCounts, raised
from neuralucb_jax.training.replay import Rows
from neuralucb_jax.training.scaling import Scales
from neuralucb_jax.training.trainers import Optimizer


class Adaptive(Neural[AdaptiveState]):
    """With `LastLayer`, each refit rebuilds Z. Any other form keeps each g as it was when its row came."""

    recipe: Online

    def start(self, key: Array, blank: State[Any], variables: Any) -> OnlineState:
        state = super().start(key, blank, variables)
        own, z, model = state.learner, state.covariance, self.model(state)
        if self.recipe.calibrates and not self.normalize:  # the errors are measured in the rewards' spread
            own = own.replace(scales=Scales.create(state.row).only_measured())
        if model.has_tables:
            own = own.replace(replay=own.replay.with_folds())
        if is_rebuilt := isinstance(z, LastLayer):
            z, own = z.replace(residue=None), own.replace(pending_discount=None)
        moves_last_layer = is_rebuilt and not self.takes_initial_gradients and self.loss.has_curvature
        has_level = self.recipe.calibrates and self.loss.has_curvature
        counts_flags = self.recipe.calibrates and is_rebuilt and state.row.size
        own = AdaptiveState(
            **vars(own.replace(replay=own.replay.with_levels()) if has_level else own),
            errors=Errors.create(state.row.dtype) if self.recipe.calibrates else None,
            correction=jnp.zeros_like(z.root[:, 0]) if moves_last_layer else None,
            ids=IdCounts.create(model) if model.has_tables else None,
            flags=FlagCounts.create(model.num_outputs, state.row.size, state.row.dtype) if counts_flags else None,
            level=jnp.zeros((), state.row.dtype) if has_level else None,
            unfitted=jnp.int32(0),
        )
        return state.replace(covariance=z, learner=own)

    def encode(self, state: OnlineState, contexts: Any, heads: Array) -> Encoding:
        features, f = super().encode(state, contexts, heads)
        places = [places_of(category)[:, None] for category in categories_of(contexts)]
        return Encoding(features, (f, places, state.learner.flags and raised(contexts, f.dtype)[:, None], heads))

    def predict(self, state: OnlineState, encoding: Encoding) -> Prediction:
        own, (f, places, flags, heads) = state.learner, encoding.parts
        g, uncertainty = measured(state.covariance, encoding.features)
        if own.correction is not None:
            f += state.covariance.dot(own.correction, g)
        if own.ids is not None:
            uncertainty += ids.width(self, self.recipe.tuning.embedding, state, places, heads, f)
        if own.flags is not None:
            signal = jnp.where(own.scales.rewards.has_varied, own.errors.signal, 1 / sizes.LEAST_SCALE)
            uncertainty += own.flags.width(flags, heads, self.recipe.tuning.flags * signal + sizes.LEAST_SCALE)
        seen = self.bounds(state, f, g, uncertainty)
        return seen if own.level is None else seen._replace(mean=seen.mean + own.level, parts=seen.parts + own.level)

    def observe(self, state: OnlineState, feedback: Feedback, seen: Prediction) -> OnlineState:
        (rows, valid, weights, _), before = feedback, state.learner
        step: Any = 0.0
        scale, parts, rate = before.scales.rewards, self.recipe.tuning, self.discount
        errors = self.loss.residual(seen.mean[:, 0], scale.clipped(rows.rewards), scale)
        if before.level is not None:
            if discount.fades(rate):
                shares = jnp.where(valid, weights, 0)  # its time passes by rows, as a discount's does
                shares /= jnp.maximum(before.replay.mean_weight, jnp.sum(shares) / jnp.maximum(jnp.sum(valid), 1))
                step = parts.level.step(errors, shares.astype(errors.dtype), rate, self.loss, scale)
            state = state.replace(learner=before.replace(level=before.level + step))
            feedback = feedback._replace(rows=rows._replace(levels=jnp.full_like(errors, state.learner.level)))
        levelled = seen._replace(parts=seen.parts + step)
        state = self.remember(self.add_to_z(state, feedback, levelled), feedback, levelled)
        own = state.learner.replace(unfitted=saturating_add(before.unfitted, valid))
        if self.recipe.calibrates:
            expected = self.loss.expected(seen.mean[:, 0] - (before.level if before.level is not None else 0))
            weighing = weights / own.replay.mean_weight, before.replay.num_rows_after(valid, rate)
            noted = parts.calibration.observe(own.errors, scale, expected, errors, rows.rewards, valid, *weighing)
            own = own.replace(errors=noted)
        return self.following_z(self._counting(state.replace(learner=own), feedback), jnp.any(valid))

    def add_to_z(self, state: OnlineState, feedback: Feedback, seen: Prediction) -> OnlineState:
        own, z, valid = state.learner, state.covariance, feedback.valid
        if not isinstance(z, LastLayer):
            return super().add_to_z(state, feedback, seen)
        factor = (feedback.weights * self.loss.curvature(seen.parts[:, 0])) ** 0.5
        errors = feedback.weights * self.errors(state, feedback, seen) / jnp.where(factor > 0, factor, 1)
        z, step = z.regress(seen.features.scaled(factor), valid, errors, keeps_log_det=bool(self.recipe.radius))
        if own.correction is None or not self.recipe.train_steps:
            return state.replace(covariance=z)
        if len(valid) > 1 and not self.loss.has_units:
            step /= jnp.maximum(z.typical_change(step, seen.features, valid) / sizes.LONGEST_LOGIT_STEP, 1)[:, None]
        correction = own.correction + jnp.where(jnp.isfinite(step), step, 0) * self.recipe.tuning.kalman
        return state.replace(covariance=z, learner=own.replace(correction=correction))

    def reserve(self, state: OnlineState, picks: Feedback, seen: Prediction) -> OnlineState:
        return self._counting(super().reserve(state, picks, seen), picks)

    def fade(self, state: OnlineState, count: Array) -> OnlineState:
        return state if isinstance(state.covariance, LastLayer) else super().fade(state, count)

    def refreshed(self, state: OnlineState) -> OnlineState:
        return self.with_gamma(self.refitted(state))

    def simplified(self, state: OnlineState) -> OnlineState:
        own = (state := super().simplified(state)).learner
        replay = own.replay.replace(rows=own.replay.rows._replace(levels=None))
        return state if discount.fades(self.discount) else state.replace(learner=own.replace(replay=replay, level=None))

    def following_z(self, state: OnlineState, has_changed: Array) -> OnlineState:
        return super().following_z(state, has_changed) if self.recipe.radius else state

    def train(self, state: OnlineState, due: Due) -> OnlineState:
        state = repeat((due.times > 0) & self.needs_refit(state), lambda _, state: self.refitted(state), state)
        return self.recipe.train(self, state, due)

    def needs_refit(self, state: OnlineState) -> Array:
        """Says whether the rows have grown by a share since the last refit, or the rewards have differed at last."""
        own = state.learner
        recent = jnp.minimum(own.replay.num_rows(self.discount), own.replay.recent)
        has_woken = self.recipe.calibrates and ~own.scales.rewards.has_varied & (own.errors.sums[0] > 0)
        return (own.unfitted >= self.recipe.tuning.refit_share * recent) | has_woken

    def refitted(self, state: OnlineState) -> OnlineState:
        """Returns the state after a refit."""
        return refit.refit(self, self.recipe, state)

    def standardised(self, state: OnlineState, rows: Rows) -> Rows:
        rewards = level.clipped(rows, state.learner.level, self.loss, state.learner.scales.rewards)
        rows = super().standardised(state, rows)._replace(rewards=rewards)
        return rows if rows.folds is None else rows._replace(contexts=out_of_fold(state.params, rows))

    def resize(self, state: OnlineState, like: OnlineState, change: ArmChange, **options: Any) -> OnlineState:
        old, other = unpacked(state.learner), unpacked(like.learner)
        options = {"widening": self.recipe.tuning.newcomer} if isinstance(state.covariance, LastLayer) else {}
        state = super().resize(state.replace(learner=old), like.replace(learner=other), change, **options)
        # A new arm has no rows, and a long log says nothing about it. A refit would narrow it, so that waits.
        empty = (old.ids, old.flags, old.trainer.fisher), (other.ids, other.flags, other.trainer.fisher)
        counts, flags, fisher = change.resized(*empty, 0)
        descent, unfitted = state.learner.trainer.replace(fisher=fisher), old.unfitted * (not change.added)
        own = state.learner.replace(ids=counts, flags=flags, trainer=descent, unfitted=unfitted)
        return state.replace(learner=packed_like(like.learner, own))

    def map_networks(self, state: OnlineState, function: Callable[[Any, State[Any]], State[Any]]) -> OnlineState:
        is_plain = type(self.recipe) is Online and isinstance(self.recipe.trainer, Optimizer)
        return function(self, state) if is_plain and self.recipe.train_steps else state

    def keeps_past_gradients(self, state: OnlineState) -> bool:
        return not isinstance(state.covariance, LastLayer | Spread)

    def _counting(self, state: OnlineState, feedback: Feedback) -> OnlineState:
        """Counts the rows' flags, and the values of their categories."""
        own, rows, weights = state.learner, feedback.rows, jnp.where(feedback.valid, feedback.weights, 0)
        if own.ids is not None:
            own = own.replace(ids=own.ids.add(rows, weights, jnp.sum(feedback.valid, dtype=jnp.int32)))
        if own.flags is not None:
            flags, heads = raised(rows.contexts, state.gamma.dtype), rows.heads(self.network.num_heads)[:, 0]
            own = own.replace(flags=own.flags.add(flags, heads, weights.astype(flags.dtype)))
        return state.replace(learner=own)
