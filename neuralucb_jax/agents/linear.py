"""LinUCB: the ridge regression on the context itself."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from neuralucb_jax._core.tracing import compiled, exact
from neuralucb_jax.agents import signatures
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.decisions import Point
from neuralucb_jax.agents.ellipsoid import most_optimistic
from neuralucb_jax.learners.feature_maps import Linear
from neuralucb_jax.learners.ridge import Ridge
from neuralucb_jax.learners.state import State


class LinUCB(Agent):
    """The textbook LinUCB: g is the context itself, with no hidden intercept or scaling.

    With `num_arms`, each arm has its own model. It takes the settings of `Agent`.
    """

    algorithm = "LinUCB"

    @compiled
    @exact
    def select_ellipsoid(self, state: State, axes: ArrayLike = 1.0) -> Point:
        """Returns the point with the highest mean + bonus in {axes @ u : |u| ≤ 1}, exactly.

        `axes` is a radius, a semi-axis for each feature, or a matrix [features, n]. To learn from the point, call
        `update(state, point.context[None], 0, reward)`.
        """
        if self.num_arms is not None:
            raise ValueError("A point of an ellipsoid is an arm with its own context. Use LinUCB() without num_arms.")
        signatures.check_state(state, self.static_settings())
        self, context = self.in_dtype(state.gamma.dtype), state.signature.context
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

    def assemble(self) -> Ridge:
        return Ridge(Linear(self.num_arms), self.exploration, self.regularization, self.radius, self.discount)
