"""Ridge regressions in a kernel's feature space, and on a network's gradient at θ₀."""

import math
from collections.abc import Callable
from typing import Any, Self

from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.learners.feature_maps import KERNELS, InitialGradients, Kernel
from neuralucb_jax.learners.ridge import Ridge
from neuralucb_jax.networks import NTKMLP
from neuralucb_jax.networks.adapters import check_network
from neuralucb_jax.networks.fitting import check_has_own_heads


class KernelUCB(Agent, kw_only=True):
    """Kernel ridge regression with its posterior width, or GP-UCB. Arms that share a context are independent.

    Args:
        kernel: "rbf", "ntk" (the infinite-width kernel of `NTKMLP`), or a function of two contexts to a scalar.
        length_scale: ℓ of the RBF kernel. It enters the state at `init`. None is √(features/2), which suits
            standardised contexts.
        depth: L of the NTK.
        buffer_size: the observations kept. When it is full, the oldest quarter is forgotten.
    """

    algorithm = "KernelUCB"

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

    def assemble(self) -> Ridge:
        features = Kernel(self.num_arms, self.kernel, self.depth, self.length_scale)
        return Ridge(features, self.exploration, self.regularization, self.radius, self.discount, 0, self.buffer_size)


class NeuralUCB0(Agent, kw_only=True):
    """NeuralUCB₀: LinUCB on a network's gradient at θ₀. The network is never trained.

    Args:
        network: as for `NeuralUCB`.
        covariance: "full", "dual", or "auto", which is full up to 2,000 parameters.
        buffer_size: the observations that the dual form keeps.
    """

    algorithm = "NeuralUCB0"

    exploration: float = 0.3
    network: Any = static(default=NTKMLP())
    covariance: str = static(default="auto")
    buffer_size: int = static(default=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_network(self.network)
        check_choice("covariance", self.covariance, ("auto", "full", "dual"))
        self._count("buffer_size")

    def assemble(self) -> Ridge:
        largest_primal = {"full": math.inf, "dual": 0, "auto": sizes.LARGEST_FULL_Z}[self.covariance]
        settings = self.exploration, self.regularization, self.radius, self.discount
        return Ridge(InitialGradients(self.num_arms, self.network), *settings, largest_primal, self.buffer_size)

    def with_num_arms(self, num_arms: int) -> Self:
        check_has_own_heads(self.network)
        return super().with_num_arms(num_arms)
