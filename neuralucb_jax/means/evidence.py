"""A ridge regression for raw inputs: it standardises them, adds an intercept, and sets λ from the data."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.linalg import solve_triangular

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.features import Features
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.tracing import exact
from neuralucb_jax._core.trees import all_finite, tree_where
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.allowance import Allowance, growth, search
from neuralucb_jax.means.base import Batch, Prediction, Rows
from neuralucb_jax.means.losses import SQUARED, Loss
from neuralucb_jax.means.regressors import narrowed, regressors, rescaled
from neuralucb_jax.means.replay import Replay
from neuralucb_jax.means.scaling import Scaler
from neuralucb_jax.widths.root import RootCovariance


@saved_as(
    params="params",
    gram="gram",
    replay="replay",
    scaler="scaler",
    ridge="ridge",
    allowance="allowance",
    noise="noise",
    error="error",
    gamma="gamma",
    new="new",
)
class EvidenceState(struct.PyTreeNode):
    """All in standard units, with u for the `regressors` of a row and y for its reward."""

    params: Array  # [heads, n], the intercept and the slopes
    gram: Array  # [heads, n + 1, n + 1], the sum of the outer products of (u, y)
    replay: Replay  # sets the scales. Until it is full, its rows are summed anew under each
    scaler: Scaler
    ridge: Array  # [n], the λ of the intercepts and of each feature's slopes
    allowance: Allowance
    gamma: Array  # without a radius
    noise: Array  # σ, the standard deviation of the residuals
    error: Array  # the root mean square of its recent errors on rows that it had not yet learned from
    new: Array  # the rows since the last refit


@exact
@dataclasses.dataclass(frozen=True)
class EvidenceRidge:
    """A Bayesian linear model for each head, whose λ and σ maximise the evidence by MacKay's updates.

    Each feature has its own λ, which grows if it says nothing. If none does, what is left is each arm's average. A
    training solves for the weights. Once the rows have grown by a share, it first refits the scales, λ and Z, at a
    cost of n³ for each head. Only then does a discount fade Z.
    """

    loss: ClassVar[Loss] = SQUARED
    train_every: ClassVar[int] = tuning.EVIDENCE_EVERY

    num_heads: int
    discount: AnyDiscount

    def init(self, key: Array, context: Structure, regularization: Array) -> tuple[EvidenceState, RootCovariance]:
        dtype, features = context.dtype, narrowed(context.zeros(1), context.dtype)
        context = Structure.of(features, dtype)
        scaler = Scaler.create(context.size + 1, dtype)
        size = regressors(scaler, features).shape[1]
        state = EvidenceState(
            params=jnp.zeros((self.num_heads, size), dtype),
            gram=jnp.zeros((self.num_heads, size + 1, size + 1), dtype),
            replay=Replay.create(tuning.EVIDENCE_FIRST_ROWS, context),
            scaler=scaler,
            ridge=jnp.ones(size, dtype),
            allowance=Allowance.create(dtype),
            gamma=jnp.ones((), dtype),
            noise=jnp.ones((), dtype),
            error=jnp.zeros((), dtype),
            new=jnp.zeros((), dtype),
        )
        example = Features.in_blocks(jnp.zeros((1, 1, size), dtype), jnp.zeros((1, 1), jnp.int32), self.num_heads)
        return state, RootCovariance.in_blocks(example, regularization, 0)

    def predict(self, state: EvidenceState, covariance: RootCovariance, contexts: Any, heads: Array) -> Prediction:
        scaler, contexts = state.scaler, narrowed(contexts, state.gamma.dtype)
        features = covariance.prepare(Features.in_blocks(regressors(scaler, contexts)[:, None], heads, self.num_heads))
        return Prediction(
            scaler.rewards(covariance.dot(state.params, features)), features, scaler.novelty(contexts)[:, None]
        )

    def learn(
        self, state: EvidenceState, covariance: RootCovariance, batch: Batch
    ) -> tuple[EvidenceState, RootCovariance]:
        batch = batch._replace(rows=batch.rows._replace(contexts=narrowed(batch.rows.contexts, state.gamma.dtype)))
        replay = state.replay.add(batch.rows, batch.valid)
        allowance = state.allowance.add(batch.rows.rewards, batch.valid)
        state = state.replace(allowance=allowance, error=_next_error(state, batch, self.discount))

        def settle(_: Array, both: tuple[EvidenceState, Replay]) -> tuple[EvidenceState, Replay]:
            """Sums the first rows for the last time, under scales that know this batch, and calls for a refit."""
            state, replay = both
            scaler = state.scaler.refit(replay, self.discount)
            gram = self._first_rows(scaler, state.replay)
            return state.replace(gram=gram, scaler=scaler, new=state.new + sizes.LONGEST_PLAIN_SUM), replay

        fills = (state.replay.count < replay.size) & (replay.count >= replay.size)
        state = repeat(fills, settle, (state, replay), most=1)[0]
        added = self._gram(state.scaler, batch.rows, batch.valid * batch.factors**2)
        state = state.replace(gram=batch.kept * state.gram + added, replay=replay, new=state.new + jnp.sum(batch.valid))
        # Until the next refit, every row counts in full in Z.
        return state, covariance.add(
            batch.features.scaled(1 / jnp.maximum(batch.factors, sizes.LEAST_KEPT)), batch.valid, 1.0
        )

    def gamma(self, state: EvidenceState, radius: Array | None) -> Array:
        return state.gamma if radius is None else radius * state.noise * state.scaler.reward_scale

    def with_arms(self, state: EvidenceState, like: EvidenceState, change: ArmChange) -> EvidenceState:
        params, gram = change.resized(state.params, like.params), change.resized(state.gram, like.gram, 0)
        return state.replace(params=params, gram=gram, replay=state.replay.with_arms(change))

    def hidden_share(self, state: EvidenceState, count: Array) -> Array:
        return _hidden(state, count) / state.gamma

    def clipped(self, state: EvidenceState, rewards: Array) -> Array:
        return rewards  # its few rows could take a rare reward for a wild one, so a blend goes by the network's

    def penalty(self, state: EvidenceState, regularization: Array) -> Array:
        return regularization * jnp.median(state.ridge)

    def in_order(self, state: EvidenceState, prediction: Prediction, counts: Array) -> Prediction:
        return prediction

    def steady_rounds_left(self, state: EvidenceState) -> Array:
        return state.replay.rows_until_multiple(self.train_every)

    def trainings_due(self, before: EvidenceState, state: EvidenceState) -> Array:
        return self.trainings_for(state.replay.multiples_since(before.replay, self.train_every))

    def trainings_for(self, num_rows: Array) -> Array:
        return (num_rows > 0).astype(jnp.int32)

    def train(
        self, state: EvidenceState, covariance: RootCovariance, count: Array, num_steps: Any
    ) -> tuple[EvidenceState, RootCovariance, Array]:
        is_due = state.new >= tuning.EVIDENCE_GROWTH * jnp.sum(state.gram[:, 0, 0])
        state, covariance = repeat(is_due, lambda _, old: self._refit(*old), (state, covariance), most=1)
        targets = state.gram[:, :-1, -1] / self.discount.weight(state.new)  # Z has not faded since the refit
        count = count.astype(state.gamma.dtype)
        # With few rows the residuals can be far smaller than the errors on new ones.
        sigma = jnp.maximum(state.noise, state.error) * state.scaler.reward_scale
        optimism = growth(count) * search(count, state.noise**2, self.num_heads, tuning.EVIDENCE_SEARCH_POWER)
        gamma = optimism * sigma + _hidden(state, count)
        return state.replace(params=covariance.solve(targets), gamma=gamma), covariance, jnp.bool(False)

    def _gram(self, scaler: Scaler, rows: Rows, weights: Array) -> Array:
        table = jnp.concatenate([regressors(scaler, rows.contexts), scaler.targets(rows.rewards)[:, None]], axis=1)
        owners = jax.nn.one_hot(rows.heads(self.num_heads)[:, 0], self.num_heads, dtype=table.dtype) * weights[:, None]
        return jnp.einsum("rk,ri,rj->kij", owners, table, table)

    def _first_rows(self, scaler: Scaler, replay: Replay) -> Array:
        ages = jnp.arange(replay.size)
        weights = jnp.where(ages < replay.stored, self.discount.weight(ages), 0)
        return self._gram(scaler, replay.take(ages), weights.astype(scaler.center.dtype))

    def _refit(self, old: EvidenceState, covariance: RootCovariance) -> tuple[EvidenceState, RootCovariance]:
        """Brings the sums to the current scales, and takes a step for λ and σ. A refit that overflows is skipped."""
        scaler = old.scaler.refit(old.replay, self.discount)
        kept = jnp.minimum(1, sizes.LONGEST_PLAIN_SUM / jnp.maximum(jnp.sum(old.gram[:, 0, 0]), 1))
        moved = kept * rescaled(old.gram, old.replay.rows.contexts, old.scaler, scaler)
        gram = jnp.where(old.replay.count < old.replay.size, self._first_rows(scaler, old.replay), moved)
        # The intercepts are shrunk toward the rewards' centre, which must be that of all rows and not of the newest.
        mean = scaler.rewards(jnp.sum(gram[:, 0, -1]) / jnp.maximum(jnp.sum(gram[:, 0, 0]), sizes.LEAST_SCALE))
        centered = scaler.replace(center=scaler.center.at[-1].set(mean))
        gram, scaler = rescaled(gram, old.replay.rows.contexts, scaler, centered), centered

        # Z is factored under the last λ, which then takes a step toward its fixed point for the next refit.
        rows, size = jnp.sum(gram[:, 0, 0]), old.params.shape[1]
        prior = covariance.regularization * old.ridge
        floor = sizes.LEAST_RIDGE_ROUNDINGS * jnp.finfo(gram.dtype).eps * gram[:, :1, :1]
        factor = jnp.linalg.cholesky(gram[:, :-1, :-1] + jnp.eye(size, dtype=gram.dtype) * (prior + floor))
        root = solve_triangular(factor, jnp.broadcast_to(jnp.eye(size, dtype=gram.dtype), factor.shape), lower=True)
        log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(factor, axis1=1, axis2=2) / jnp.sqrt(prior)))
        refitted = covariance.with_root(root, log_det)
        params = refitted.solve(gram[:, :-1, -1])
        determined = jnp.maximum(1 - prior * jnp.sum(root**2, axis=1), 0)  # how far the data fix each weight
        squares = jnp.sum(gram[:, -1, -1]) - jnp.sum(params * gram[:, :-1, -1]) - jnp.sum(prior * params**2)
        variance = (jnp.maximum(squares, 0) + 1) / (jnp.maximum(rows - jnp.sum(determined), 0) + 1)
        ridge = _next_ridge(jnp.sum(determined, axis=0), jnp.sum(params**2, axis=0) / variance, rows)
        allowance = old.allowance.refit(old.scaler, scaler, old.replay, self.discount, jnp.minimum(old.new, rows))
        noise, error = jnp.sqrt(variance), jnp.minimum(old.error * old.scaler.reward_scale / scaler.reward_scale, 1)
        state = old.replace(gram=gram, scaler=scaler, allowance=allowance, ridge=ridge, noise=noise, error=error)
        state, covariance = tree_where(all_finite((state, refitted)), (state, refitted), (old, covariance))
        return state.replace(new=jnp.zeros_like(old.new)), covariance


def _hidden(state: EvidenceState, count: Array) -> Array:
    """Returns the part of γ that allows for far larger rewards."""
    factor = tuning.EVIDENCE_ALLOWANCE * state.allowance.openness**tuning.EVIDENCE_OPENNESS
    return factor * state.allowance.size(state.scaler, count)


def _next_error(state: EvidenceState, batch: Batch, discount: AnyDiscount) -> Array:
    """Takes in a batch's errors, so that row i of n has the weight (i/n)², however the rows were split into batches."""
    errors = (state.scaler.clipped(batch.rows.rewards) - batch.means) / state.scaler.reward_scale
    squares = jnp.where(batch.valid, jnp.minimum(errors**2, sizes.LARGEST_ERROR**2), 0)
    index = jnp.clip(state.replay.count.astype(errors.dtype) + jnp.cumsum(batch.valid), 1, tuning.LONGEST_RECORD)
    kept = jnp.where(batch.valid, (1 - 1 / index) ** (tuning.RECENCY + 1) * discount.weight(jnp.ones_like(index)), 1)
    remaining = jnp.append(jax.lax.cumprod(kept, reverse=True), 1)  # of what came before each row, at the end
    return jnp.sqrt(remaining[0] * state.error**2 + jnp.sum(remaining[1:] * (1 - kept) * squares))


def _next_ridge(determined: Array, squares: Array, rows: Array) -> Array:
    """Returns λ [n], given for each input how many of its weights the data fix, and their summed squares over σ²."""
    # The intercepts and the slopes each have one more weight, imagined, that keeps λ from ruling out a real effect.
    intercepts = (determined[0] + 1) / (squares[0] + 1 / tuning.EVIDENCE_INTERCEPT_RIDGE)
    usual = (jnp.sum(determined[1:]) + 1) / (jnp.sum(squares[1:]) + 1 / (tuning.EVIDENCE_SLOPE_RIDGE * (rows + 1)))
    slopes = (determined + tuning.EVIDENCE_POOLING) / (squares + tuning.EVIDENCE_POOLING / usual)
    return slopes.at[0].set(intercepts)
