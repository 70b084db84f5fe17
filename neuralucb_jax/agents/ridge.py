"""Agents whose mean is the ridge regression on their features, which differ only in what those features are."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.discount import AnyDiscount
from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax._core.tracing import compiled, exact
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.designs import Design, checked, design, layout_of
from neuralucb_jax.agents.ellipsoid import most_optimistic
from neuralucb_jax.agents.state import Point, State, signature_of
from neuralucb_jax.means.feature_maps import KERNELS, KernelMap, LinearMap, TangentMap
from neuralucb_jax.means.ridge import RIDGES, DualRidge, PrimalRidge
from neuralucb_jax.networks import NTKMLP
from neuralucb_jax.networks.adapters import check_network


class LinUCB(Agent):
    """The textbook LinUCB: g is the context itself, with no hidden intercept or scaling.

    With `num_arms`, each arm has its own model. It takes the settings of `Agent`.
    """

    @compiled
    @exact
    def select_ellipsoid(self, state: State, axes: ArrayLike = 1.0) -> Point:
        """Returns the point with the highest mean + bonus in {axes @ u : |u| ≤ 1}, exactly.

        `axes` is a radius, a semi-axis for each feature, or a matrix [features, n]. To learn from the point, call
        `update(state, point.context[None], 0, reward)`.
        """
        if self.num_arms is not None:
            raise ValueError("A point of an ellipsoid is an arm with its own context. Use LinUCB() without num_arms.")
        self, context = checked(self, state), signature_of(state).context
        if not context.is_array:
            raise ValueError(f"A point of an ellipsoid is one array, but this state's contexts have {context}.")
        matrix, size = jnp.asarray(axes, state.gamma.dtype), len(state.params)
        if matrix.shape in ((), (size,)):
            matrix = jnp.eye(size, dtype=matrix.dtype) * matrix
        if matrix.ndim != 2 or len(matrix) != size:
            raise ValueError(f"axes has shape {jnp.shape(axes)}, but it must be (), ({size},) or ({size}, n).")
        spread = self.exploration * state.gamma * state.covariance.root[0]
        x = matrix @ most_optimistic(state.params @ matrix, spread @ matrix)
        return Point(x.reshape(context.fields[0].shape), state.params @ x, jnp.linalg.norm(spread @ x))


@design.register
def _linear(agent: LinUCB, discount: AnyDiscount) -> Design:
    return Design("LinUCB", PrimalRidge(LinearMap(layout_of(agent).num_heads), agent.num_arms))


class KernelUCB(Agent, kw_only=True):
    """Kernel ridge regression with its posterior width, or GP-UCB. Arms that share a context are independent.

    Args:
        kernel: "rbf", "ntk" (the infinite-width kernel of `NTKMLP`), or a function of two contexts to a scalar.
        length_scale: ℓ of the RBF kernel. It enters the state at `init`. None is √(features/2), which suits
            standardised contexts.
        depth: L of the NTK.
        buffer_size: the observations kept. When it is full, the oldest quarter is forgotten.
    """

    exploration: float = 0.5
    kernel: str | Callable[[Array, Array], Array] = static(default="rbf")
    length_scale: float | None = None
    depth: int = static(default=2)
    buffer_size: int = static(default=2_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.kernel):
            check_choice("kernel", self.kernel, KERNELS)
        if self.length_scale is not None:
            self._number("length_scale", "(0, inf)")
        self._count("depth")
        self._count("buffer_size")


@design.register
def _kernel(agent: KernelUCB, discount: AnyDiscount) -> Design:
    feature_map = KernelMap(layout_of(agent).num_heads, agent.kernel, agent.length_scale, agent.depth)
    return Design("KernelUCB", DualRidge(feature_map, agent.buffer_size))


class NeuralUCB0(Agent, kw_only=True):
    """NeuralUCB₀: LinUCB on a network's gradient at θ₀. The network is never trained.

    Args:
        network: as for `NeuralUCB`.
        covariance: "full", "dual", or "auto", which is full up to 2,000 parameters.
        buffer_size: the observations that the dual form keeps.
    """

    exploration: float = 0.3
    network: Any = static(default=NTKMLP())
    covariance: str = static(default="auto")
    buffer_size: int = static(default=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_network(self.network)
        check_choice("covariance", self.covariance, RIDGES)
        self._count("buffer_size")


@design.register
def _tangent(agent: NeuralUCB0, discount: AnyDiscount) -> Design:
    feature_map = TangentMap(layout_of(agent).num_heads, agent.network)
    return Design("NeuralUCB0", RIDGES[agent.covariance](feature_map, agent.buffer_size))
