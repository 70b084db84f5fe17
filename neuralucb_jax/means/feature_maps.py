"""The fixed vectors g on which a ridge regression can be run."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.features import Features
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.contexts.vectors import crossed, joined
from neuralucb_jax.networks import kernels
from neuralucb_jax.networks.fitting import fit_model


class FeatureMap(Protocol):
    """A function from contexts to vectors, with constants that are drawn once."""

    def init(self, key: Array, context: Structure) -> Any:
        """Returns the constants."""

    def __call__(self, constants: Any, contexts: Any, heads: Array, dtype: Any) -> Features:
        """Returns g for `contexts` [rows, ...] and `heads` [rows, arms]."""


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """The context itself, in its head's block."""

    num_heads: int

    def init(self, key: Array, context: Structure) -> None:
        return None

    def __call__(self, constants: None, contexts: Any, heads: Array, dtype: Any) -> Features:
        return Features.in_blocks(crossed(contexts, dtype)[:, None], heads, self.num_heads)


@dataclasses.dataclass(frozen=True)
class KernelMap:
    """The context's image in a kernel's feature space, in its head's block."""

    num_heads: int
    kernel: str | Callable[[Array, Array], Array]
    length_scale: float | None
    depth: int

    def init(self, key: Array, context: Structure) -> Array:
        # Z is built under one kernel, so a later change of the setting must not reach it.
        size = sum(math.prod(field.shape) for field in context.fields)
        length_scale = math.sqrt(size / 2) if self.length_scale is None else self.length_scale
        return jnp.asarray(length_scale, context.dtype)

    def __call__(self, constants: Array, contexts: Any, heads: Array, dtype: Any) -> Features:
        features = Features.in_blocks(joined(contexts, dtype)[:, None], heads, self.num_heads)
        shape = contexts.shape[1:] if Structure.of(contexts).is_array else (-1,)
        return features.replace(kernel=self._function(shape, constants))

    def _function(self, shape: tuple[int, ...], length_scale: Array) -> Callable[[Array, Array], Array]:
        if callable(kernel := self.kernel):
            return lambda x, y: jnp.reshape(kernel(x.reshape(shape), y.reshape(shape)), ())
        return functools.partial(KERNELS[kernel], length_scale=length_scale, depth=self.depth)


KERNELS: dict[str, Callable[..., Array]] = {
    "rbf": lambda x, y, length_scale, depth: kernels.rbf(x, y, length_scale),
    "ntk": lambda x, y, length_scale, depth: kernels.ntk(x, y, depth),
}


@dataclasses.dataclass(frozen=True)
class TangentMap:
    """A network's gradient at θ₀."""

    num_heads: int
    network: Any
    variables: Any = None  # θ₀, unless it is to be drawn

    def init(self, key: Array, context: Structure) -> Any:
        return fit_model(self.network, self.num_heads, context).init(key, self.variables)

    def __call__(self, constants: Any, contexts: Any, heads: Array, dtype: Any) -> Features:
        return fit_model(self.network, self.num_heads, Structure.of(contexts, dtype)).gradients(
            constants, contexts, heads
        )
