"""Ridge regression on fixed vectors, μ̂ = Z⁻¹ Σ r g, kept up to date without ever forming that sum."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.linalg import solve_triangular

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.features import Features
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.sums import compensated_add
from neuralucb_jax._core.trees import put, take
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.means.base import Batch, Mean, Prediction
from neuralucb_jax.means.feature_maps import FeatureMap, TangentMap
from neuralucb_jax.means.losses import SQUARED, Loss
from neuralucb_jax.widths.dual import DualCovariance
from neuralucb_jax.widths.root import Gain, RootCovariance


@saved_as(params="params", residue="residue", constants="constants")
class PrimalState(struct.PyTreeNode):
    """The regression's weights."""

    params: Array  # μ̂: [blocks, n], or [n]
    residue: Array  # [blocks, n], of its compensated summation
    constants: Any  # of the feature map


@saved_as(params="params", rewards="rewards", constants="constants")
class DualState(struct.PyTreeNode):
    """The regression as a weight for each past vector."""

    params: Array  # [slots], L⁻¹r
    rewards: Array  # [slots], r
    constants: Any


@dataclasses.dataclass(frozen=True)
class _Ridge:
    loss: ClassVar[Loss] = SQUARED

    feature_map: FeatureMap

    @property
    def has_network(self) -> bool:
        return isinstance(self.feature_map, TangentMap)

    def starting_from(self, variables: Any) -> Any:
        if not isinstance(self.feature_map, TangentMap):
            return self
        return dataclasses.replace(self, feature_map=dataclasses.replace(self.feature_map, variables=variables))

    def gamma(self, state: Any, radius: Array | None) -> Array | float:
        return 1.0 if radius is None else radius

    def with_arms(self, state: Any, like: Any, change: ArmChange) -> Any:
        if isinstance(state, DualState) and change.added:
            raise ValueError(
                "In kernel form a new arm cannot start at the others' average. Give num_arms room to spare and mask "
                "the arms that are not in use, or use Candidates."
            )
        return change.resized(state, like)

    def _start(self, key: Array, context: Structure) -> tuple[Any, Features]:
        """Returns the feature map's constants, and an example of its vectors."""
        constants = self.feature_map.init(key, context)
        return constants, self.feature_map(constants, context.zeros(1), jnp.zeros((1, 1), jnp.int32), context.dtype)


@dataclasses.dataclass(frozen=True)
class PrimalRidge(_Ridge):
    """Recursive least squares. Z⁻¹ Σ r g, formed directly, would multiply the sum's rounding by 1/λ."""

    num_blocks: int | None = None  # of the vectors, each with a model of its own

    def init(self, key: Array, context: Structure, regularization: Array) -> tuple[PrimalState, RootCovariance]:
        constants, example = self._start(key, context)
        covariance = RootCovariance.create(example, regularization, blocks=self.num_blocks or 1)
        weights = jnp.zeros_like(covariance.root[:, 0])
        return PrimalState(weights if self.num_blocks else weights[0], jnp.zeros_like(weights), constants), covariance

    def predict(self, state: PrimalState, covariance: RootCovariance, contexts: Any, heads: Array) -> Prediction:
        features = covariance.prepare(self.feature_map(state.constants, contexts, heads, state.params.dtype))
        return Prediction(covariance.dot(state.params, features), features)

    def learn(self, state: PrimalState, covariance: RootCovariance, batch: Batch) -> tuple[PrimalState, RootCovariance]:
        weights, faded = state.params.reshape(len(covariance.root), -1), covariance.faded(batch.kept)
        if faded is not covariance:  # λI does not fade, so it pulls harder than it did
            weights -= faded.solve((1 - jnp.maximum(batch.kept, sizes.LEAST_KEPT)) * faded.regularization * weights)
        rewards = batch.rows.rewards * batch.factors

        def correct(gain: Gain, change: Array) -> Array:
            """Moves one block's weights by the gain times their error."""
            is_alone = len(rewards) == 1  # then there is no earlier change, and a mask is cheaper than slices
            old, so_far = take(weights, gain.block), 0 if is_alone else take(change, gain.block)
            new = so_far + gain.gain * (take(rewards, gain.row) - jnp.sum((old + so_far) * gain.vector))
            new = jnp.where(jnp.isfinite(old + new), new, so_far)
            if is_alone:
                return jnp.where(jnp.arange(len(change))[:, None] == gain.block, new, 0)
            return put(change, gain.block, new)

        covariance, change = faded.add_in_turn(batch.features, faded is covariance, correct, jnp.zeros_like(weights))
        weights, residue = compensated_add(weights, state.residue, change)
        return state.replace(params=weights.reshape(state.params.shape), residue=residue), covariance


@dataclasses.dataclass(frozen=True)
class DualRidge(_Ridge):
    """Kernel ridge regression on the newest rows: μ̂ᵀg = (L⁻¹k)·(L⁻¹r), in the terms of `widths.dual`."""

    capacity: int

    def init(self, key: Array, context: Structure, regularization: Array) -> tuple[DualState, DualCovariance]:
        constants, example = self._start(key, context)
        covariance = DualCovariance.create(example, regularization, self.capacity)
        weights, rewards = jnp.zeros((2, covariance.num_slots), context.dtype)
        return DualState(weights, rewards, constants), covariance

    def predict(self, state: DualState, covariance: DualCovariance, contexts: Any, heads: Array) -> Prediction:
        features = covariance.prepare(self.feature_map(state.constants, contexts, heads, state.params.dtype))
        return Prediction(covariance.over_tiles(jnp.matmul, features.whitened, state.params), features)

    def learn(self, state: DualState, covariance: DualCovariance, batch: Batch) -> tuple[DualState, DualCovariance]:
        covariance, new = covariance.extend(batch.features, batch.valid, batch.kept)
        added = jnp.where(new.slots < covariance.num_slots, batch.rows.rewards * batch.factors, 0)
        rewards = state.rewards.at[jnp.arange(covariance.num_slots) + new.num_forgotten].get(mode="clip")
        rewards = (rewards * batch.kept**0.5).at[new.slots].set(added, mode="drop")
        errors = added - covariance.over_tiles(jnp.matmul, new.below, state.params)
        extended = state.params.at[new.slots].set(solve_triangular(new.corner, errors, lower=True), mode="drop")
        solved = covariance.solve(lambda i: covariance.part(rewards, i)[None], 1, only_if=new.was_rebuilt)[0]
        return state.replace(params=jnp.where(new.was_rebuilt, solved, extended), rewards=rewards), covariance


@dataclasses.dataclass(frozen=True)
class RidgeBySize(_Ridge):
    """The primal form while Z is small enough for a matrix, and the dual form beyond."""

    capacity: int

    def init(self, key: Array, context: Structure, regularization: Array) -> tuple[Any, Any]:
        is_small = self._start(key, context)[1].size <= sizes.LARGEST_FULL_Z
        return self._form(is_small).init(key, context, regularization)

    def predict(self, state: Any, covariance: Any, contexts: Any, heads: Array) -> Prediction:
        return self._form(isinstance(state, PrimalState)).predict(state, covariance, contexts, heads)

    def learn(self, state: Any, covariance: Any, batch: Batch) -> tuple[Any, Any]:
        return self._form(isinstance(state, PrimalState)).learn(state, covariance, batch)

    def _form(self, is_primal: bool) -> Mean:
        return PrimalRidge(self.feature_map) if is_primal else DualRidge(self.feature_map, self.capacity)


RIDGES: dict[str, Callable[[FeatureMap, int], Mean]] = {
    "auto": RidgeBySize,
    "full": lambda feature_map, capacity: PrimalRidge(feature_map),
    "dual": DualRidge,
}
