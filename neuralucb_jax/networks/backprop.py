"""Back-propagation through an `MLP` whose rows each have one head, which is most of what a training step costs.

It gives what `jax.vjp` would, in about two thirds of the time on a CPU. It reads only each row's own head, and it
copies a transposed matrix before a product, since XLA multiplies small ones far more slowly in place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as copied

from neuralucb_jax.networks.mlp import MLP, in_order


def backprop(network: MLP, layers: Any, x: Array, heads: Array) -> tuple[Array, Callable[[Array], Any]]:
    """Returns the outputs [rows] for `x` [rows, n] and `heads` [rows], and a map from their slopes to the `layers`'."""
    (*hidden, last), tape = in_order(layers), []
    for name in hidden:
        activations, pull = jax.vjp(jax.vmap(network.activation), x @ layers[name]["kernel"] + layers[name]["bias"])
        tape.append((name, x, pull))
        x = activations
    own, bias = (side.at[heads].get(mode="clip") for side in (copied(layers[last]["kernel"].T), layers[last]["bias"]))

    def backward(slopes: Array) -> Any:
        by_head = copied(jnp.where(heads == jnp.arange(network.num_outputs)[:, None], slopes, 0))
        gradient, signal = {last: {"kernel": copied(by_head @ x).T, "bias": by_head.sum(axis=1)}}, slopes[:, None] * own
        for name, inputs, pull in reversed(tape):
            (signal,) = pull(signal.astype(x.dtype))
            both = copied(jnp.pad(inputs.T, ((0, 1), (0, 0)), constant_values=1)) @ signal
            gradient[name], signal = {"kernel": both[:-1], "bias": both[-1]}, signal @ layers[name]["kernel"].T
        return gradient

    return jnp.sum(x * own, axis=1) + bias, backward
