"""What a neural agent adds to each arm's mean."""

from typing import Any

from jax import Array

from neuralucb_jax._core.settings import Settings
from neuralucb_jax.covariances import Features

__all__ = ["Bonus", "Confidence"]


class Bonus(Settings):
    """The base of a bonus with a state of its own. Its fields are settings, and the agent keeps its state.

    Widths and errors are in the units of the network's output: standardised rewards with `normalize`. Under the
    logistic loss, a width is in logits. `features` holds the gradients that the agent's `covariance` covers.
    """

    def init(self, key: Array, example: Features) -> Any:
        """Returns the state before any data, as a pytree of arrays. Only the shapes of `example` may be read."""
        return None

    def width(self, state: Any, features: Features, confidence: Array) -> Array:
        """Returns each arm's width [rows, arms], which `exploration` multiplies. `confidence` is γ √(gᵀZ⁻¹g).

        It must not be negative. Only `confidence` narrows from one pick of a batch or a slate to the next.
        """
        raise NotImplementedError(f"{type(self).__name__} must define width.")

    def update(self, state: Any, features: Features, error: Array) -> Any:
        """Returns the state after a reward, given the played arm's `features` [1, 1] and the reward less its mean."""
        return state


class Confidence(Bonus):
    """NeuralUCB's own bonus, γ √(gᵀZ⁻¹g)."""

    def width(self, state: None, features: Features, confidence: Array) -> Array:
        return confidence
