"""What an agent asks of Z = λI + Σ g gᵀ, however it is stored."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core.loops import map_rows, scan
from neuralucb_jax._core.protocols import overrides, returned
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
        return tree_where(valid, returned(self, "add", "Z", self.add(features.where(valid)), self), self)

    def add_rows(self, features: Features, valid: Array) -> Self:
        """Does `add_if` for each of the vectors [rows, 1] in turn, given `valid` [rows].

        Define it if you can add them at once. `prepare` and `variance` then also get a batch's rows together.
        """

        def add(z: Self, row: tuple[Features, Array]) -> tuple[Self, None]:
            return z.add_if(z.prepare(row[0].replace(whitened=None)), row[1][0]), None

        return scan(add, self, jax.tree.map(lambda x: x[:, None], (features, valid)))[0]

    def add_picks(self, features: Features, valid: Array) -> Self:
        return self.add_rows(features, valid)


def measured(z: Covariance, features: Features) -> tuple[Features, Array]:
    """Returns the vectors as Z has prepared them, and √(gᵀZ⁻¹g)."""

    def measure(features: Features) -> tuple[Features, Array]:
        features = z.prepare(features)
        like = jnp.zeros(features.shape, features.dtype)
        return features, deviation(returned(z, "variance", "variances", z.variance(features), like))

    return map_rows(measure, features) if _takes_one_row(z) else measure(features)


def added(z: Covariance, features: Features, valid: Array) -> Covariance:
    """Adds the `valid` ones of the vectors [rows, 1] that `measured` has prepared."""
    if len(valid) == 1:
        return z.add_if(features, valid[0])
    return Covariance.add_rows(z, features, valid) if _takes_one_row(z) else z.add_rows(features, valid)


def reserved(z: Covariance, features: Features, valid: Array) -> Covariance:
    """Does `added` for the picks of a batch, whose Z is thrown away and may therefore be a little rough."""
    features = jax.lax.stop_gradient(features)
    return added(z, features, valid) if _takes_one_row(z) or len(valid) == 1 else z.add_picks(features, valid)


def _takes_one_row(z: Covariance) -> bool:
    return overrides(z, "prepare", "variance", "add", "add_if", unless="add_rows")


def covariances_in(tree: Any) -> list[Covariance]:
    """Lists each Z in a pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Covariance))
    return [node for node in nodes if isinstance(node, Covariance)]


def chooses_by_rows(state: Any) -> bool:
    """Says whether any Z in a state is made of the past rows themselves."""
    return any(z.holds_rows for z in covariances_in(state))


@jax.custom_jvp
def deviation(variance: Array) -> Array:
    """Returns the square root, whose derivative at 0 is taken to be 0."""
    return jnp.sqrt(variance)


deviation.defjvps(lambda change, root, variance: change * jnp.where(root > 0, 0.5 / root, 0))
