"""What an agent asks of Z = λI + Σ g gᵀ, however it is stored."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.tracing import exact
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.covariances.features import Features


class Covariance(struct.PyTreeNode, kw_only=True):
    """The base of a form of Z = λI + Σ g gᵀ: an immutable pytree of arrays, with pure methods.

    A subclass defines `init`, `variance` and `add`, and gives its arrays the default None, so that an empty one can be
    an agent's `covariance`. Its matrix products run at the highest precision.

    Attributes:
        regularization: λ, which the agent sets before it calls `init`.
        covers_last_layer: a class attribute. If True, g is the gradient for the last layer alone, and not for all of θ.
        holds_rows: a class attribute. True says that it keeps past vectors g, so a file that holds no row refuses it.
    """

    covers_last_layer: ClassVar[bool] = False
    holds_rows: ClassVar[bool] = False

    regularization: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        exact(cls)

    def init(self, example: Features) -> Self:
        """Returns λI. Only the shapes and the dtype of `example` may be read."""
        raise NotImplementedError(f"{type(self).__name__} must define init.")

    def variance(self, features: Features) -> Array:
        """Returns gᵀZ⁻¹g: [rows, arms]."""
        raise NotImplementedError(f"{type(self).__name__} must define variance.")

    def add(self, features: Features) -> Self:
        """Returns Z + g gᵀ, for one vector [1, 1]."""
        raise NotImplementedError(f"{type(self).__name__} must define add.")

    def faded(self, kept: Array) -> Self:
        """Fades Σ g gᵀ to the share `kept`. Only a `discount` needs it."""
        return self

    @property
    def log_det(self) -> Array:
        """log(det Z / det λI). Only a `radius` needs it."""
        raise ValueError(f"A radius needs log det Z. Give {type(self).__name__} the property log_det.")

    def with_arms(self, change: Any, like: Self) -> Self:
        """Returns Z in the shapes of `like`. Only `add_arms` and `drop_arms` need it.

        `change.resized(self, like, fill)` keeps the entries of the arms that stay, and gives a new one's `fill`.
        """
        raise ValueError(f"The arms cannot change, since {type(self).__name__} does not define with_arms.")

    def prepare(self, features: Features) -> Features:
        """May put work that `variance` and `add` share into `features.whitened`. The agent calls it before either."""
        return features

    def add_if(self, features: Features, valid: Array) -> Self:
        """Does `add` if the row is `valid`. The agent calls this, which a large Z can define to avoid a copy."""
        return tree_where(valid, self.add(features.where(valid)), self)


def chooses_by_rows(state: Any) -> bool:
    """Says whether any Z in a state is made of the past rows themselves."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Covariance))
    return any(isinstance(node, Covariance) and node.holds_rows for node in nodes)


@jax.custom_jvp
def deviation(variance: Array) -> Array:
    """Returns the square root, whose derivative at 0 is taken to be 0."""
    return jnp.sqrt(variance)


deviation.defjvps(lambda change, root, variance: change * jnp.where(root > 0, 0.5 / root, 0))
