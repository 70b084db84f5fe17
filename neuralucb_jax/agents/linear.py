"""LinUCB: the ridge regression on the context itself."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from neuralucb_jax._core.tracing import compiled, exact
from neuralucb_jax.agents import inputs
from neuralucb_jax.agents.ellipsoid import most_optimistic
from neuralucb_jax.agents.ridge import RidgeAgent
from neuralucb_jax.agents.state import Point, State, signature_of
from neuralucb_jax.contexts.vectors import crossed
from neuralucb_jax.covariances.features import Features


class LinUCB(RidgeAgent):
    """The textbook LinUCB: g is the context itself, with no hidden intercept or scaling.

    With `num_arms`, each arm has its own model. It takes the settings of `Agent`.
    """

    _kind = "LinUCB"

    @compiled
    @exact
    def select_ellipsoid(self, state: State, axes: ArrayLike = 1.0) -> Point:
        """Returns the point with the highest mean + bonus in {axes @ u : |u| ≤ 1}, exactly.

        `axes` is a radius, a semi-axis for each feature, or a matrix [features, n]. To learn from the point, call
        `update(state, point.context[None], 0, reward)`.
        """
        if self.num_arms is not None:
            raise ValueError("A point of an ellipsoid is an arm with its own context. Use LinUCB() without num_arms.")
        self, context = inputs.checked(self, state), signature_of(state).context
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

    def _features(self, constants: None, contexts: Any, heads: Array, dtype: Any) -> Features:
        return Features.in_blocks(crossed(contexts, dtype)[:, None], heads, self._layout.num_heads)

    def _num_blocks(self) -> int | None:
        return self.num_arms
