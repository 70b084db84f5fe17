"""Agents that are another agent with another rule."""

from typing import Any

from neuralucb_jax.agents.linear import LinUCB
from neuralucb_jax.agents.neural_ucb import NeuralUCB
from neuralucb_jax.rules import EpsilonGreedy, Thompson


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
