"""Agents that are another agent with one part changed."""

from typing import Any, ClassVar

from neuralucb_jax.agents.neural import NeuralUCB
from neuralucb_jax.agents.ridge import LinUCB
from neuralucb_jax.rules import EpsilonGreedy, Thompson


class NTKUCB(NeuralUCB):
    """The NTK bandit: a trained network gives the mean, but Z is built from its gradients at θ₀.

    They are taken at the standardised context, which settles as the normaliser does. With `normalize=False` they never
    move. With `covariance="dual"` or `"full"`, their products are the whole network's tangent kernel.
    """

    _family: ClassVar[str] = "NTKUCB"
    _features_at_start: ClassVar[bool] = True


class NeuralTS(NeuralUCB, kw_only=True):
    """`NeuralUCB` with the `Thompson` rule."""

    rule: Any = Thompson()


class NeuralEpsilonGreedy(NeuralUCB, kw_only=True):
    """`NeuralUCB` with the `EpsilonGreedy` rule."""

    rule: Any = EpsilonGreedy()


class LinTS(LinUCB, kw_only=True):
    """`LinUCB` with the `Thompson` rule, and a narrower posterior by default."""

    exploration: float = 0.25
    rule: Any = Thompson()
