"""Stacks of dense layers, whose gradients factor layer by layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.settings import check_count

HIDDEN = (63,)  # with its bias, the last layer then has 64 inputs, which fill whole vector registers


def folded_relu(x: Array) -> Array:
    """Returns x above 0 and |x|/10 below. No unit can die, and even functions are learned sooner than with relu."""
    return jnp.where(x > 0, x, -0.1 * x)


class MLP(nn.Module):
    """Dense layers with biases, on the flattened context. An agent sets `num_outputs` itself.

    Args:
        hidden: the width of each hidden layer. None is one layer of 63 units, or whatever widths an agent finds in
            the variables of its state.
        activation: what follows each hidden layer. By default max(x, −x/10).
        num_outputs: the number of heads.
    """

    hidden: Sequence[int] | None = None
    activation: Callable[[Array], Array] = folded_relu
    num_outputs: int = 1

    def __post_init__(self) -> None:
        if self.hidden is not None:
            widths = self.hidden if isinstance(self.hidden, Sequence) else (self.hidden,)
            object.__setattr__(self, "hidden", tuple(check_count("A hidden layer's width", width) for width in widths))
        super().__post_init__()

    @nn.compact
    def __call__(self, context: Any) -> Array:
        """Maps one context to [num_outputs]."""
        parts = [part.reshape(-1) for part in jax.tree.leaves(context)]
        x = jnp.concatenate(parts)
        for index, width in enumerate(HIDDEN if self.hidden is None else self.hidden):
            product = _by_parts(parts) if index == 0 and len(parts) > 1 else None
            x = self.activation(_tapped(self, nn.Dense(width, kernel_init=_lecun_normal, dot_general=product), x))
        return _tapped(self, nn.Dense(self.num_outputs, kernel_init=_lecun_normal), x)


def in_order(layers: Any) -> list[str]:
    """Returns the names of a built-in network's layers, from the first to the last."""
    return sorted(layers, key=lambda name: (len(name), name))


def sized_for(network: Any, variables: Any) -> Any:
    """Gives an `MLP` that leaves its widths open those of its `variables`, if they have any."""
    if type(network) is not MLP or network.hidden is not None or not isinstance(variables, Mapping):
        return network
    layers = {name: layer for name, layer in variables.get("params", {}).items() if "kernel" in layer}
    widths = [layers[name]["kernel"].shape[-1] for name in in_order(layers)]
    return network.clone(hidden=widths[:-1]) if widths else network


def first_kernel(variables: Any) -> Array:
    """Returns the weights by which an `MLP` with these variables multiplies its inputs."""
    return variables["params"]["Dense_0"]["kernel"]


class NTKMLP(nn.Module):
    """The paper's network, f(x) = √m · W_L relu(… relu(W_1 x)), without biases. Its gradients enter Z over √m.

    Args:
        width: m.
        depth: L, the number of weight matrices.
        mirrored: doubles the input to (x, x)/√2 and starts from two equal halves of opposite sign, so that
            f(x; θ₀) = 0. Otherwise the weights are independent.
        unit_norm: first scales the context to length 1, as the theory assumes. That erases any signal in its length.
        num_outputs: the number of heads. An agent sets it itself.
    """

    width: int = 32
    depth: int = 2
    mirrored: bool = False
    unit_norm: bool = False
    num_outputs: int = 1

    def __post_init__(self) -> None:
        check_count("depth", self.depth, least=2)
        if check_count("width", self.width) % 2 and self.mirrored:
            raise ValueError(f"A mirrored network has two equal halves, so width must be even, but it is {self.width}.")
        super().__post_init__()

    @nn.compact
    def __call__(self, context: Any) -> Array:
        """Maps one context to [num_outputs]."""
        x = jnp.concatenate([part.reshape(-1) for part in jax.tree.leaves(context)])
        if self.unit_norm:
            x = _at_unit_length(x)
        if self.mirrored:
            x = jnp.concatenate([x, x]) / math.sqrt(2)
        for _ in range(self.depth - 1):
            x = nn.relu(_tapped(self, nn.Dense(self.width, use_bias=False, kernel_init=self._hidden_init), x))
        head = nn.Dense(self.num_outputs, use_bias=False, kernel_init=self._head_init)
        return math.sqrt(self.width) * _tapped(self, head, x)

    @nn.nowrap
    def _hidden_init(self, key: Array, shape: Sequence[Any], dtype: Any = jnp.float32) -> Array:
        if not self.mirrored:
            return jax.random.normal(key, shape, dtype) * math.sqrt(2 / self.width)
        half = jax.random.normal(key, (shape[0] // 2, shape[1] // 2), dtype) * math.sqrt(4 / self.width)
        return jax.scipy.linalg.block_diag(half, half)

    @nn.nowrap
    def _head_init(self, key: Array, shape: Sequence[Any], dtype: Any = jnp.float32) -> Array:
        if not self.mirrored:
            return jax.random.normal(key, shape, dtype) * math.sqrt(1 / self.width)
        half = jax.random.normal(key, (shape[0] // 2, shape[1]), dtype) * math.sqrt(2 / self.width)
        return jnp.concatenate([half, -half])


class BlockMLP(nn.Module):
    """The network of the authors' scripts: one hidden layer of ReLU units, on a context of length 1.

    Head a is that network's one output for the context in block a of a longer vector of zeros.
    """

    width: int = 100
    num_outputs: int = 1

    @nn.compact
    def __call__(self, context: Any) -> Array:
        """Maps one context to [num_outputs]."""
        x = _at_unit_length(jnp.concatenate([part.reshape(-1) for part in jax.tree.leaves(context)]))

        def weights(name: str, num_inputs: int, *shape: int) -> Array:
            bound = num_inputs**-0.5
            return self.param(name, lambda key: jax.random.uniform(key, shape, jnp.float32, -bound, bound))

        num_inputs = self.num_outputs * len(x)
        hidden = x @ weights("hidden_kernel", num_inputs, self.num_outputs, len(x), self.width)
        hidden = nn.relu(hidden + weights("hidden_bias", num_inputs, self.width))
        return hidden @ weights("output_kernel", self.width, self.width) + weights("output_bias", self.width)


def _at_unit_length(x: Array) -> Array:
    length = jnp.linalg.norm(x)
    return x / jnp.where(length > 0, length, 1)


def _lecun_normal(key: Array, shape: Sequence[Any], dtype: Any = jnp.float32) -> Array:
    """Flax's default. The draw is padded, since a CPU's compiler would unroll a short one, which takes seconds."""
    size = math.prod(shape)
    draws = jax.random.truncated_normal(key, -2, 2, (size + -size % 2048,), dtype)
    draws = jax.lax.optimization_barrier(draws)[:size].reshape(shape)  # or each use would compile the draw again
    return draws / (0.87962566103423978 * math.sqrt(shape[0]))  # the deviation of a normal that is truncated at ±2


def _by_parts(parts: list[Array]) -> Callable[..., Array]:
    """Returns a first layer's product in which the first part is taken only once if the arms share it."""

    def product(whole: Array, kernel: Array, *dimensions: Any, **options: Any) -> Array:
        shared, rest = parts[0], jnp.concatenate(parts[1:])
        # Padding one vector costs less than copying its rows out of the kernel.
        padded = jnp.pad(shared, (0, len(rest))).astype(whole.dtype)
        return padded @ kernel + rest.astype(whole.dtype) @ kernel[len(shared) :]

    return product


def _tapped(network: nn.Module, layer: nn.Dense, x: Array) -> Array:
    """Applies a layer, and offers its input and the gradient at its output to whoever asks for those collections."""
    y = layer(x)
    if network.is_initializing():
        return y
    network.sow("inputs", f"to {layer.name}", x)
    return y + network.get_variable("nudges", str(layer.name), 0)
