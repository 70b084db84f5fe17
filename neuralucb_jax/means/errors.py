"""A network's prequential errors: those on rewards that it had not yet learned from."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes, tuning
from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.trees import tree_where


@saved_as(sums="sums", ends="ends")
class Errors(NamedTuple):
    """A summary of some rows. In standard units, u is the predicted reward and e the reward less u."""

    sums: Array  # [5], of 1, e, e², e·u and u²
    ends: Array  # [2], the highest raw reward and the lowest, negated. Both are 0 for no rows

    @classmethod
    def none(cls, dtype: jnp.dtype) -> Self:
        """Returns the summary of no rows."""
        return cls(jnp.zeros(5, dtype), jnp.zeros(2, dtype))

    @classmethod
    def of(cls, predicted: Array, targets: Array, rewards: Array, valid: Array) -> Self:
        """Summarises the `valid` rows."""
        u = jnp.clip(jnp.nan_to_num(predicted), -sizes.LARGEST_ERROR, sizes.LARGEST_ERROR)
        e = jnp.clip(targets - u, -sizes.LARGEST_ERROR, sizes.LARGEST_ERROR)
        sums = jnp.sum(jnp.stack([jnp.ones_like(e), e, e**2, e * u, u**2]), axis=1, where=valid)
        ends = jnp.max(jnp.stack([rewards, -rewards]), axis=1, where=valid, initial=-jnp.inf)
        return cls(sums, jnp.where(jnp.any(valid), ends, 0))

    @property
    def rows(self) -> Array:
        """The number of rows."""
        return self.sums[0]

    def plus(self, other: "Errors") -> "Errors":
        """Joins two summaries."""
        ends = jnp.where(self.rows * other.rows > 0, jnp.maximum(self.ends, other.ends), self.ends + other.ends)
        return Errors(self.sums + other.sums, ends)

    def are_one_sided(self, unit: Array) -> Array:
        """Says whether the predictions miss the rewards, on average, by far more than those differ among themselves."""
        return jnp.abs(self.sums[1]) * unit > tuning.STALE_SPANS * jnp.sum(self.ends) * self.rows


@saved_as(new="new", run="run", count="count", variance="variance", signal="signal", noise="noise", factor="factor")
class Prequential(struct.PyTreeNode):
    """Averages in which row i of n has the weight (i/n)², in standard units. They move only at trainings."""

    new: Errors  # of the rows since the last training
    run: Errors  # of the latest rows, as far back as they are one-sided
    count: Array  # n
    variance: Array  # σ², the mean of e²
    signal: Array  # the mean of u²
    noise: Array  # from 0 to 1: σ² as a share of itself plus the variance of the predictions over contexts and arms
    factor: Array  # it rises while the predictions prove too bold, and falls while they prove too timid

    @classmethod
    def create(cls, dtype: jnp.dtype) -> Self:
        """Starts as if the network explained nothing."""
        return cls(Errors.none(dtype), Errors.none(dtype), *jnp.array([0, 1, 0, tuning.FIRST_NOISE, 1], dtype))

    @property
    def caution(self) -> Array:
        """How hard the network must be held back. It is 0 for rewards that it predicts exactly."""
        return self.noise**2 * self.factor

    def updated(self, prediction_variance: Array, unit: Array, discount: AnyDiscount) -> Self:
        """Takes in the new rows, given the rewards' `unit`."""
        (rows, _, squares, products, signal), none = self.new.sums, Errors.none(unit.dtype)
        total = self.count + tuning.FIRST_ERRORS + rows
        share = 1 - (1 - rows / total) ** (tuning.RECENCY + 1) * discount.weight(rows)
        variance = self.variance + share * (squares / jnp.maximum(rows, 1) - self.variance)
        signal = self.signal + share * (signal / jnp.maximum(rows, 1) - self.signal)
        noise = variance / jnp.maximum(variance + prediction_variance, sizes.LEAST_SCALE)
        # Errors that oppose the predictions show overfitting. This is their correlation, in standard errors.
        score = products / jnp.sqrt(jnp.maximum(rows * variance * signal, sizes.LEAST_SCALE))
        score = jnp.clip(score, -tuning.LARGEST_SCORE, tuning.LARGEST_SCORE)
        step = -tuning.CAUTION_RATE * score * jnp.sqrt(rows / (total + tuning.CAUTION_ROWS))
        # Without evidence it returns to 1, since a network that is held flat shows no errors that would free it.
        factor = self.factor ** ((1 - rows / total) ** tuning.CAUTION_RETURN) * jnp.exp(step)
        run = self.run.plus(self.new)
        return self.replace(
            new=none,
            run=tree_where(run.are_one_sided(unit), run, none),
            count=jnp.minimum(self.count + rows, tuning.LONGEST_RECORD),
            variance=variance,
            signal=signal,
            noise=self.noise + share * (noise - self.noise),
            factor=_bounded(factor),
        )

    def rescaled(self, ratio: Array) -> Self:
        """Follows a change of the unit, which has multiplied standard values, and so the noise, by `ratio`."""
        run = self.run._replace(sums=self.run.sums.at[1].multiply(ratio))
        variance, signal = (jnp.minimum(x * ratio**2, sizes.LARGEST_ERROR**2) for x in (self.variance, self.signal))
        return self.replace(variance=variance, signal=signal, run=run, factor=_bounded(self.factor * ratio))

    def show_new_units(self, spread: Array) -> Array:
        """Says whether the rewards have plainly been scaled or shifted, given their largest `spread` so far.

        A run of equal rewards does not count: it may be an outage, and has nothing to teach.
        """
        is_sure = jnp.abs(self.run.sums[1]) > tuning.STALE_STDERRS * spread * jnp.sqrt(self.run.rows)
        return is_sure & (self.run.rows >= tuning.STALE_ROWS) & (jnp.sum(self.run.ends) > 0)


def _bounded(factor: Array) -> Array:
    return jnp.clip(factor, 1 / tuning.LARGEST_FACTOR, tuning.LARGEST_FACTOR)
