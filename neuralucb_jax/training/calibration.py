"""Lets a network's errors on new rewards set its penalty and its radius γ."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.settings import Settings
from neuralucb_jax._core.sums import fading
from neuralucb_jax._core.trees import vector
from neuralucb_jax.training.scaling import RewardScale


@saved_as(sums="sums", levels="levels")
class Errors(struct.PyTreeNode):
    """Of the rows before they were learned from, with u for the predicted standard reward and e for its error."""

    sums: Array  # [4], the fading sums of 1, e², e·u and u²
    levels: Array  # [2], which a refit sets: the penalty's factor k, and the variance of u over contexts and all arms

    @classmethod
    def create(cls, dtype: Any) -> Self:
        """Returns the state before any data."""
        return cls(jnp.zeros(4, dtype), jnp.array([1, 0], dtype))

    @property
    def noise(self) -> Array:
        """σ, the root mean square of e. It is 1 while the network explains nothing."""
        return jnp.sqrt(jnp.clip((self.sums[1] + 1) / (self.sums[0] + 1), 1e-4, 1))

    @property
    def signal(self) -> Array:
        """The variance of the predictions, over σ²."""
        return self.levels[1] / self.noise**2

    @property
    def noise_share(self) -> Array:
        """ρ, which is σ² as a share of itself plus the variance of the predictions.

        An agent that is nearly always right has a small ρ, though it cannot foresee its rare mistakes and σ is near 1.
        """
        return self.noise**2 / (self.noise**2 + self.levels[1])


def faded_sums(sums: Array, terms: list[Any], valid: Array, weights: Any, num_rows: Array) -> Array:
    """Adds the `valid` rows' terms, each [rows]. Row i of n then fades to (i/n)², so a poor start is forgiven."""
    new = vector(*(jnp.asarray(term, sums.dtype)[..., None] for term in terms))
    kept, left = fading(jnp.where(valid, (1 - 1 / num_rows) ** 2, 1))
    new = (left * weights)[:, None] * jnp.clip(new, -sizes.LARGEST_ERROR, sizes.LARGEST_ERROR)
    return kept * sums + jnp.sum(jnp.where(valid[:, None], new, 0), axis=0)


def in_new_units(squares: Array, old: RewardScale, new: RewardScale) -> Array:
    """Rescales sums of squares. A unit that has more than halved was an outlier's, and says nothing about them."""
    return squares * jnp.minimum(old.spread / new.spread, 2) ** 2


class Calibration(Settings):
    """Sets the penalty and γ from the errors σ, after n rows with K arms.

    Args:
        penalty: times λ, the penalty for rewards without noise.
        noise_penalty: the penalty grows by this times ρ k^ρ √(n d). The root is the chance correlation between the
            noise and a unit whose inputs have the summed variance d, and ρ spares a network that explains much.
        adaptation: how far log k rises at a refit, for each standard error by which the errors oppose the predictions.
        persistence: the share of log k that a refit keeps, since a network that is held flat shows no errors that
            would free it.
        largest_factor: k stays between 1 and this.
        narrowing: times the penalty, the ridge in the last layer's Z, whose features have already been fitted.
        optimism: γ for one arm, while the network explains nothing.
        arm_power: γ grows as this power of K, since each of many arms waits longer for its first reward.
        search: raises γ by this share while the predictions explain nothing. An agent that has settled on an arm which
            pays alike everywhere sees no error to tell it that another pays more in some contexts.
        search_rows: from about here the search fades as 1/n², because the context may really say nothing.
        search_arms: beyond this many arms it falls as 1/K², because each arm that is searched costs regret.
        allowance: over n, added to γ while each arm seems to pay a constant, which may hide a rare large reward.
        constancy: that allowance is multiplied by this power of the share of the variance that the arm explains.
    """

    penalty: float = 1.5
    noise_penalty: float = 0.013
    adaptation: float = 0.25
    persistence: float = 0.93
    largest_factor: float = 30.0
    narrowing: float = 2.0
    optimism: float = 1.7
    arm_power: float = 0.15
    search: float = 5.0
    search_rows: float = 2200.0
    search_arms: float = 3.0
    allowance: float = 25_000.0
    constancy: float = 32.0

    def observe(
        self,
        errors: Errors,
        scale: RewardScale,
        expected: Array,
        residuals: Array,
        rewards: Array,
        valid: Array,
        weights: Any,
        num_rows: Array,
    ) -> Errors:
        """Takes note of rewards, and of what was `expected` of them. While all are equal, only another one counts."""
        u, e = (expected - scale.center) / scale.spread, residuals / scale.spread
        counts = valid & (scale.has_varied | (rewards != scale.low))
        return errors.replace(sums=faded_sums(errors.sums, [1, e**2, e * u, u**2], counts, weights, num_rows))

    def refit(self, errors: Errors, old: RewardScale, new: RewardScale, expected: Array) -> Errors:
        """Follows the new scales, and sets the levels, given the `expected` rewards [rows, heads] of some rows."""
        sums = errors.sums * old.has_varied
        count, squares, products, signal = sums
        score = products * jax.lax.rsqrt(squares * signal / (count + 1) + sizes.LEAST_SCALE)
        factor = errors.levels[0] ** self.persistence * jnp.exp(-self.adaptation * jnp.clip(score, -3, 3))
        sums = jnp.where(np.arange(4) > 0, in_new_units(sums, old, new), sums)
        levels = vector(jnp.clip(factor, 1, self.largest_factor), jnp.nan_to_num(jnp.var(expected / new.spread)))
        return Errors(sums, levels.astype(sums.dtype))

    def penalty_on(self, errors: Errors, regularization: Array, num_rows: Array, energy: Array) -> Array:
        """Returns the c with which c‖θ‖²/2 is added to the summed loss of standard rewards."""
        share = errors.noise_share  # the rewards of an agent that is nearly always right oppose any spread in its means
        chance = share * errors.levels[0] ** share * jnp.sqrt(num_rows * energy)
        return self.penalty * regularization + self.noise_penalty * chance

    def deviation(self, errors: Errors, num_heads: int) -> Array:
        """Returns a network's usual γ. The root of σ keeps it exploring where its errors are small but rare."""
        return self.optimism * jnp.sqrt(errors.noise) * num_heads**self.arm_power

    def gamma(self, errors: Errors, deviation: Any, constancy: Array, count: Array, num_heads: int) -> Array:
        """Returns γ in standard units after `count` observations, for a model whose usual one is `deviation`."""
        n = count.astype(errors.sums.dtype) + 1
        crowding = jnp.minimum(self.search_arms / num_heads, 1) ** 2 * (num_heads > 1)  # one head learns from all arms
        search = self.search * crowding * errors.noise**4 / (1 + (n / self.search_rows) ** 2)
        return deviation * (1 + search) + self.allowance * constancy**self.constancy / n
