"""The vectors g of the ridge regressions: the context, its image under a kernel, or a network's gradient at θ₀."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.settings import Settings, static
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.contexts.vectors import crossed, joined
from neuralucb_jax.covariances import Features
from neuralucb_jax.networks import kernels
from neuralucb_jax.networks.fitting import fit_model
from neuralucb_jax.networks.mlp import sized_for

KERNELS: dict[str, Callable[..., Array]] = {
    "rbf": lambda x, y, length_scale, depth: kernels.rbf(x, y, length_scale),
    "ntk": lambda x, y, length_scale, depth: kernels.ntk(x, y, depth),
}


class FeatureMap(Settings):
    """Turns contexts into vectors g."""

    num_arms: int | None = static()

    def init(self, key: Array, row: Structure, variables: Any, like: Any) -> Any:
        """Returns the constants on which g depends beside the context, in the shapes of `like` if that is given."""
        return None

    def __call__(self, constants: Any, contexts: Any, heads: Array, dtype: Any) -> Features:
        """Returns g for `contexts` [rows, ...] and `heads` [rows, arms]."""
        raise NotImplementedError

    @property
    def has_model_per_arm(self) -> bool:
        """Says whether the weights are shown as [arms, features]."""
        return False


class Linear(FeatureMap):
    """g is the context, in its arm's block if the arms share it."""

    def __call__(self, constants: None, contexts: Any, heads: Array, dtype: Any) -> Features:
        return Features.in_blocks(crossed(contexts, dtype)[:, None], heads, self.num_arms or 1)

    @property
    def has_model_per_arm(self) -> bool:
        return self.num_arms is not None


class Kernel(FeatureMap):
    """g is the context's image in a kernel's feature space."""

    kernel: str | Callable[[Array, Array], Array] = static()
    depth: int = static()
    length_scale: float | None

    def init(self, key: Array, row: Structure, variables: Any, like: Any) -> Array:
        # Z is built under one kernel, so a later change of the setting must not reach it.
        size = sum(math.prod(field.shape) for field in row.fields)
        return jnp.asarray(math.sqrt(size / 2) if self.length_scale is None else self.length_scale, row.dtype)

    def __call__(self, constants: Array, contexts: Any, heads: Array, dtype: Any) -> Features:
        features = Features.in_blocks(joined(contexts, dtype)[:, None], heads, self.num_arms or 1)
        if not callable(kernel := self.kernel):
            return features.replace(kernel=functools.partial(KERNELS[kernel], length_scale=constants, depth=self.depth))
        shape = contexts.shape[1:] if Structure.of(contexts).is_array else (-1,)
        return features.replace(kernel=lambda x, y: jnp.reshape(kernel(x.reshape(shape), y.reshape(shape)), ()))


class InitialGradients(FeatureMap):
    """g is the gradient of a network that is never trained."""

    network: Any = static()

    def init(self, key: Array, row: Structure, variables: Any, like: Any) -> Any:
        network = sized_for(self.network, like if variables is None else variables)
        return fit_model(network, self.num_arms or 1, row).init(key, variables)

    def __call__(self, constants: Any, contexts: Any, heads: Array, dtype: Any) -> Features:
        model = fit_model(sized_for(self.network, constants), self.num_arms or 1, Structure.of(contexts, dtype))
        return model.gradients(constants, contexts, heads)
