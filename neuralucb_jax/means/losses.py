"""The losses, and the defaults that go with each."""

from collections.abc import Callable
from typing import NamedTuple

import optax
from jax import Array


class Loss(NamedTuple):
    """A loss of (output, target), with the settings that were measured to suit it."""

    function: Callable[[Array, Array], Array]
    exploration: float
    learning_rate: float
    penalty: float  # c in cλ‖weights‖²/(2n)
    decay: float  # of the weights, per unit of learning rate, after about a thousand rounds


LOSSES = {
    "squared": Loss(optax.l2_loss, exploration=0.3, learning_rate=6e-3, penalty=1.5, decay=0.2),
    "logistic": Loss(optax.sigmoid_binary_cross_entropy, exploration=0.6, learning_rate=1e-2, penalty=0.4, decay=0.1),
}
