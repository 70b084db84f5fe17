"""The fixed vectors g on which a ridge regression can be run."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.features import Features
from neuralucb_jax.networks import kernels
from neuralucb_jax.networks.model import fit_model, row_of


class FeatureMap(Protocol):
    """A function from contexts to vectors, with constants that are drawn once."""

    def init(self, key: Array, context: jax.ShapeDtypeStruct) -> Any:
        """Returns the constants."""

    def __call__(self, constants: Any, contexts: Array, heads: Array) -> Features:
        """Returns g for `contexts` [rows, ...] and `heads` [rows, arms]."""


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """The context itself, in its head's block."""

    num_heads: int

    def init(self, key: Array, context: jax.ShapeDtypeStruct) -> None:
        return None

    def __call__(self, constants: None, contexts: Array, heads: Array) -> Features:
        return Features.in_blocks(contexts.reshape(len(contexts), 1, -1), heads, self.num_heads)


@dataclasses.dataclass(frozen=True)
class KernelMap:
    """The context's image in a kernel's feature space, in its head's block."""

    num_heads: int
    kernel: str | Callable[[Array, Array], Array]
    length_scale: float | None
    depth: int

    def init(self, key: Array, context: jax.ShapeDtypeStruct) -> Array:
        # Z is built under one kernel, so a later change of the setting must not reach it.
        length_scale = math.sqrt(context.size / 2) if self.length_scale is None else self.length_scale
        return jnp.asarray(length_scale, context.dtype)

    def __call__(self, constants: Array, contexts: Array, heads: Array) -> Features:
        features = LinearMap(self.num_heads)(None, contexts, heads)
        return features.replace(kernel=self._function(contexts.shape[1:], constants))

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

    def init(self, key: Array, context: jax.ShapeDtypeStruct) -> Any:
        return fit_model(self.network, self.num_heads, context).init(key)

    def __call__(self, constants: Any, contexts: Array, heads: Array) -> Features:
        return fit_model(self.network, self.num_heads, row_of(contexts)).gradients(constants, contexts, heads)
