"""Ridge regressions in a kernel's feature space, and on a network's gradient at θ₀."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax.agents.ridge import RidgeAgent
from neuralucb_jax.agents.state import State
from neuralucb_jax.contexts.structure import Structure
from neuralucb_jax.contexts.vectors import joined
from neuralucb_jax.covariances.features import Features
from neuralucb_jax.networks import NTKMLP, kernels
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.fitting import check_has_own_heads, fit_model
from neuralucb_jax.networks.mlp import sized_for

KERNELS: dict[str, Callable[..., Array]] = {
    "rbf": lambda x, y, length_scale, depth: kernels.rbf(x, y, length_scale),
    "ntk": lambda x, y, length_scale, depth: kernels.ntk(x, y, depth),
}


class KernelUCB(RidgeAgent, kw_only=True):
    """Kernel ridge regression with its posterior width, or GP-UCB. Arms that share a context are independent.

    Args:
        kernel: "rbf", "ntk" (the infinite-width kernel of `NTKMLP`), or a function of two contexts to a scalar.
        length_scale: ℓ of the RBF kernel. It enters the state at `init`. None is √(features/2), which suits
            standardised contexts.
        depth: L of the NTK.
        buffer_size: the observations kept. When it is full, the oldest quarter is forgotten.
    """

    _kind = "KernelUCB"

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

    def _constants(self, key: Array, row: Structure, variables: Any) -> Array:
        # Z is built under one kernel, so a later change of the setting must not reach it.
        size = sum(math.prod(field.shape) for field in row.fields)
        return jnp.asarray(math.sqrt(size / 2) if self.length_scale is None else self.length_scale, row.dtype)

    def _features(self, constants: Array, contexts: Any, heads: Array, dtype: Any) -> Features:
        features = Features.in_blocks(joined(contexts, dtype)[:, None], heads, self._layout.num_heads)
        if not callable(kernel := self.kernel):
            return features.replace(kernel=functools.partial(KERNELS[kernel], length_scale=constants, depth=self.depth))
        shape = contexts.shape[1:] if Structure.of(contexts).is_array else (-1,)
        return features.replace(kernel=lambda x, y: jnp.reshape(kernel(x.reshape(shape), y.reshape(shape)), ()))

    def _capacity(self, size: int) -> int | None:
        return self.buffer_size


class NeuralUCB0(RidgeAgent, kw_only=True):
    """NeuralUCB₀: LinUCB on a network's gradient at θ₀. The network is never trained.

    Args:
        network: as for `NeuralUCB`.
        covariance: "full", "dual", or "auto", which is full up to 2,000 parameters.
        buffer_size: the observations that the dual form keeps.
    """

    _kind = "NeuralUCB0"

    exploration: float = 0.3
    network: Any = static(default=NTKMLP())
    covariance: str = static(default="auto")
    buffer_size: int = static(default=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_network(self.network)
        check_choice("covariance", self.covariance, ("auto", "full", "dual"))
        self._count("buffer_size")

    def _constants(self, key: Array, row: Structure, variables: Any) -> Any:
        return fit_model(sized_for(self.network, variables), self._layout.num_heads, row).init(key, variables)

    def _features(self, constants: Any, contexts: Any, heads: Array, dtype: Any) -> Features:
        model = fit_model(sized_for(self.network, constants), self._layout.num_heads, Structure.of(contexts, dtype))
        return model.gradients(constants, contexts, heads)

    def _capacity(self, size: int) -> int | None:
        is_dual = self.covariance == "dual" or (self.covariance == "auto" and size > sizes.LARGEST_FULL_Z)
        return self.buffer_size if is_dual else None

    def _for_arms(self, num_arms: int) -> Self:
        check_has_own_heads(self.network)
        return super()._for_arms(num_arms)

    def _sized_like(self, state: State) -> Self:
        return self.replace(network=sized_for(self.network, state._own.constants))
