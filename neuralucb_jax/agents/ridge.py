"""Agents whose mean is the ridge regression on their features, which differ only in what those features are."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.ellipsoid import most_optimistic
from neuralucb_jax.agents.state import State
from neuralucb_jax.means.replay import Rows
from neuralucb_jax.networks import NTKMLP
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.model import fit_model
from neuralucb_jax.widths import kernels
from neuralucb_jax.widths.base import Ridge
from neuralucb_jax.widths.dual import DualCovariance
from neuralucb_jax.widths.features import Features
from neuralucb_jax.widths.root import LARGEST_BY_DEFAULT, RootCovariance


class Point(NamedTuple):
    """A choice from an infinite set.

    Attributes:
        context: [features], the point to play.
        mean: its predicted reward.
        bonus: its optimism.
    """

    context: Array
    mean: Array
    bonus: Array


class RidgeAgent(Agent):
    """μ̂ = Z⁻¹ Σ r g."""

    def _features(self, state: State, contexts: Array, heads: Array) -> Features:
        raise NotImplementedError

    def _covariance(self, example: Features) -> Ridge:
        raise NotImplementedError

    def _init(self, key: Array, state: State) -> State:
        covariance = self._covariance(self._features(state, *state._blank_row()))
        return state.replace(params=self._as_params(covariance.init_weights()), covariance=covariance)

    def _predict(self, state: State, contexts: Array, heads: Array) -> tuple[Array, Features]:
        features = state.covariance.prepare(self._features(state, contexts, heads))
        return state.covariance.predict(self._weights(state), features), features

    def _learn(self, state: State, rows: Rows, features: Features, valid: Array) -> State:
        covariance, weights = state.covariance.regress(
            self._weights(state), features, rows.rewards, valid, self.discount
        )
        return state.replace(params=self._as_params(weights), covariance=covariance)

    def _as_params(self, weights: Array) -> Array:
        return weights.reshape(-1)

    def _weights(self, state: State) -> Array:
        return state.params.reshape(state.covariance.init_weights().shape)


class LinUCB(RidgeAgent):
    """The textbook LinUCB: g is the context itself, with no hidden intercept or scaling.

    With `num_arms`, each arm has its own model. It takes the settings of `Agent`.
    """

    _family: ClassVar[str] = "LinUCB"

    @compiled
    def select_ellipsoid(self, state: State, axes: ArrayLike = 1.0) -> Point:
        """Returns the point with the highest mean + bonus in {axes @ u : |u| ≤ 1}, exactly.

        `axes` is a radius, a semi-axis for each feature, or a matrix [features, n]. To learn from the point, call
        `update(state, point.context[None], 0, reward)`.
        """
        if self.num_arms is not None:
            raise ValueError("A point of an ellipsoid is an arm with its own context. Use LinUCB() without num_arms.")
        self = self._for_state(state)
        matrix, size = jnp.asarray(axes, state.gamma.dtype), len(state.params)
        if matrix.shape in ((), (size,)):
            matrix = jnp.eye(size, dtype=matrix.dtype) * matrix
        if matrix.ndim != 2 or len(matrix) != size:
            raise ValueError(f"axes has shape {jnp.shape(axes)}, but it must be (), ({size},) or ({size}, n).")
        spread = self.exploration * state.gamma * state.covariance.root[0]
        x = matrix @ most_optimistic(state.params @ matrix, spread @ matrix)
        return Point(x.reshape(state._context.shape), state.params @ x, jnp.linalg.norm(spread @ x))

    def _features(self, state: State, contexts: Array, heads: Array) -> Features:
        return Features.in_blocks(contexts.reshape(len(contexts), 1, -1), heads, self.num_arms or 1)

    def _covariance(self, example: Features) -> RootCovariance:
        return RootCovariance.create(example, jnp.asarray(self.regularization), blocks=self.num_arms or 1)

    def _as_params(self, weights: Array) -> Array:
        return weights if self.num_arms else weights[0]


class KernelUCB(RidgeAgent, kw_only=True):
    """Kernel ridge regression with its posterior width, or GP-UCB. Arms that share a context are independent.

    Args:
        kernel: "rbf", "ntk" (the infinite-width kernel of `NTKMLP`), or a function of two contexts to a scalar.
        length_scale: ℓ of the RBF kernel. It enters the state at `init`. None is √(features/2), which suits
            standardised contexts.
        depth: L of the NTK.
        buffer_size: the observations kept. When it is full, the oldest quarter is forgotten.
    """

    _family: ClassVar[str] = "KernelUCB"

    exploration: float = 0.5
    kernel: str | Callable[[Array, Array], Array] = static(default="rbf")
    length_scale: float | None = None
    depth: int = static(default=2)
    buffer_size: int = static(default=2_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.kernel):
            check_choice("kernel", self.kernel, ("rbf", "ntk"))
        if self.length_scale is not None:
            self._number("length_scale", "(0, inf)")
        self._count("depth")
        self._count("buffer_size")

    def _init(self, key: Array, state: State) -> State:
        # Z is built under one kernel, so a later change of the setting must not reach it.
        length_scale = math.sqrt(state._context.size / 2) if self.length_scale is None else self.length_scale
        return super()._init(key, state.replace(_training=jnp.asarray(length_scale, state.gamma.dtype)))

    def _features(self, state: State, contexts: Array, heads: Array) -> Features:
        features = Features.in_blocks(contexts.reshape(len(contexts), 1, -1), heads, self.num_arms or 1)
        return features.replace(kernel=self._kernel(state._context, state._training))

    def _kernel(self, context: jax.ShapeDtypeStruct, length_scale: Array) -> Callable[[Array, Array], Array]:
        if callable(kernel := self.kernel):
            return lambda x, y: jnp.reshape(kernel(x.reshape(context.shape), y.reshape(context.shape)), ())
        if kernel == "ntk":
            return functools.partial(kernels.ntk, depth=self.depth)
        return functools.partial(kernels.rbf, length_scale=length_scale)

    def _covariance(self, example: Features) -> DualCovariance:
        return DualCovariance.create(example, jnp.asarray(self.regularization), self.buffer_size)


class NeuralUCB0(RidgeAgent, kw_only=True):
    """NeuralUCB₀: LinUCB on a network's gradient at θ₀. The network is never trained.

    Args:
        network: as for `NeuralUCB`.
        covariance: "full", "dual", or "auto", which is full up to 2,000 parameters.
        buffer_size: the observations that the dual form keeps.
    """

    _family: ClassVar[str] = "NeuralUCB0"

    exploration: float = 0.3
    network: Any = static(default=NTKMLP())
    covariance: str = static(default="auto")
    buffer_size: int = static(default=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_network(self.network)
        check_choice("covariance", self.covariance, ("auto", "full", "dual"))
        self._count("buffer_size")

    def _init(self, key: Array, state: State) -> State:
        initial = fit_model(self.network, self.num_arms or 1, state._context).init(key)
        return super()._init(key, state.replace(_training=initial))

    def _features(self, state: State, contexts: Array, heads: Array) -> Features:
        return fit_model(self.network, self.num_arms or 1, state._context).gradients(state._training, contexts, heads)

    def _covariance(self, example: Features) -> RootCovariance | DualCovariance:
        if self.covariance == "full" or (self.covariance == "auto" and example.size <= LARGEST_BY_DEFAULT):
            return RootCovariance.create(example, jnp.asarray(self.regularization))
        return DualCovariance.create(example, jnp.asarray(self.regularization), self.buffer_size)
