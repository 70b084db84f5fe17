"""A network fitted to a problem's shapes: its predictions, and its gradients as features."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from neuralucb_jax._core.features import Factor, Features
from neuralucb_jax._core.meshes import varying
from neuralucb_jax._core.trees import cast_floats
from neuralucb_jax.networks.adapters import Functions, as_functions
from neuralucb_jax.networks.last_layer import LastLayer, find_last_layer
from neuralucb_jax.networks.mlp import MLP, NTKMLP


@dataclasses.dataclass(frozen=True)
class Model:
    """f(x; θ) with `num_outputs` heads. `contexts` is always [rows, ...], and `heads` [rows, arms] picks outputs."""

    network: Any
    functions: Functions
    num_outputs: int
    shapes: Any  # of θ
    context: jax.ShapeDtypeStruct

    @property
    def num_params(self) -> int:
        """p."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes))

    def init(self, key: Array) -> Any:
        """Draws θ₀."""
        return cast_floats(self.functions.init(key, jnp.zeros_like(self.context)), self.context.dtype)

    def outputs(self, params: Any, contexts: Array) -> Array:
        """Returns f for every head: [rows, heads]."""
        return jax.vmap(self._apply, (None, 0))(params, contexts)

    def rescaled(self, params: Any, slope: Array, shift: Array | float) -> Any:
        """Returns the θ that gives slope · f + shift, as far as the last dense layers allow."""
        (leaves, structure), (per_head, shared, _) = jax.tree.flatten(params), self.last_layer
        for index in {*per_head, *shared}:
            leaves[index] *= slope
        for index in [index for index in per_head if leaves[index].size == self.num_outputs][:1]:
            leaves[index] += shift
        return jax.tree.unflatten(structure, leaves)

    def predict(self, params: Any, contexts: Array, heads: Array) -> Array:
        """Returns f: [rows, arms]."""
        outputs = self.outputs(params, contexts)
        if heads.shape[1] == self.num_outputs:
            return outputs
        # A mask and a sum, because the gradient of a gather is a scatter, which is slow.
        return jnp.sum(jnp.where(heads == jnp.arange(self.num_outputs), outputs, 0), axis=1, keepdims=True)

    def gradients(self, params: Any, contexts: Array, heads: Array) -> Features:
        """Returns ∇f for all of θ, in the order of `ravel_pytree`."""
        if type(self.network) in (MLP, NTKMLP):
            return Features(self._factors(params, contexts, heads)).scaled(self._scale)
        per_arm = jax.vmap(lambda context, head: ravel_pytree(self._gradient(params, context, head))[0], (None, 0))
        return Features.whole(jax.vmap(per_arm)(contexts, heads) * self._scale)

    def head_gradients(self, params: Any, contexts: Array, heads: Array) -> Features:
        """Returns ∇f for the weights and the bias of each arm's own head, with a block for each head."""
        per_head, shared, is_complete = self.last_layer
        if not per_head:
            raise ValueError('The network does not end in a dense layer. Use covariance="full", "dual" or "diagonal".')
        if not is_complete:
            problem = "Part of the network goes around its last dense layer, and the bonus will not cover that part."
            warnings.warn(f'{problem} Use covariance="auto".', stacklevel=1)
        if type(self.network) is MLP:
            vectors = self._factors(params, contexts, heads)[-1].left
        else:

            def one(context: Array, head: Array) -> Array:
                gradient = jax.tree.leaves(self._gradient(params, context, head))
                columns = [gradient[i].reshape(-1, self.num_outputs)[:, head] for i in per_head]
                return jnp.concatenate(columns + [gradient[i].reshape(-1) for i in shared])

            vectors = jax.vmap(jax.vmap(one, (None, 0)))(contexts, heads)
        return Features.in_blocks(vectors * self._scale, heads, self.num_outputs)

    @functools.cached_property
    def last_layer(self) -> LastLayer:
        """The leaves of θ that form the final dense layers."""
        return find_last_layer(self._apply, self.shapes, self.context, self.num_outputs)

    def _apply(self, params: Any, context: Array) -> Array:
        return self.functions.apply(params, context).reshape(self.num_outputs).astype(context.dtype)

    def _gradient(self, params: Any, context: Array, head: Array) -> Any:
        return jax.grad(lambda params: self._apply(params, context)[head])(params)

    @property
    def _scale(self) -> float:
        return 1 / math.sqrt(self.network.width) if isinstance(self.network, NTKMLP) else 1.0

    def _factors(self, params: Any, contexts: Array, heads: Array) -> tuple[Factor, ...]:
        """Returns each layer's input, after a 1 for the bias, and the gradient at its output."""
        layers = params["params"]
        names = sorted(layers, key=lambda name: (len(name), name))
        nudges = varying({name: jnp.zeros_like(layers[name]["kernel"][0]) for name in names})

        def one(context: Array, heads: Array) -> tuple[Factor, ...]:
            def forward(nudges: Any) -> Any:
                return self.network.apply({**params, "nudges": nudges}, context, mutable="inputs")

            _, backward, sown = jax.vjp(forward, nudges, has_aux=True)
            (signals,) = jax.vmap(backward)(varying(jax.nn.one_hot(heads, self.num_outputs, dtype=context.dtype)))
            inputs = {
                n: jnp.pad(sown["inputs"][f"to {n}"][0], (int("bias" in layers[n]), 0), constant_values=1)
                for n in names
            }
            return tuple(Factor(inputs[name][None], signals[name]) for name in names)

        return jax.vmap(one)(contexts, heads)


def row_of(contexts: Array) -> jax.ShapeDtypeStruct:
    """Returns the shape and the dtype of one of `contexts` [rows, ...]."""
    return jax.ShapeDtypeStruct(contexts.shape[1:], contexts.dtype)


@functools.lru_cache(maxsize=64)
def fit_model(network: Any, num_outputs: int, context: jax.ShapeDtypeStruct) -> Model:
    """Gives a built-in network its heads. Checks that any other has them, with or without a batch axis."""
    if isinstance(network, MLP | NTKMLP):
        network = network.clone(num_outputs=num_outputs)
    plain = as_functions(network)
    batched = Functions(lambda key, x: plain.init(key, x[None]), lambda params, x: plain.apply(params, x[None]))
    problems: list[Exception] = []
    for functions in (plain, batched):
        try:
            shapes = jax.eval_shape(lambda x, f=functions: cast_floats(f.init(jax.random.key(0), x), x.dtype), context)
            output = jax.eval_shape(functions.apply, shapes, context)
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            problems.append(error)
            continue
        if not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(shapes)):
            raise ValueError("Every parameter of the network must be a floating-point array.")
        if not jax.tree.leaves(shapes):
            raise ValueError("The network has no parameters to learn.")
        if getattr(output, "size", None) == num_outputs:
            return Model(network, functions, num_outputs, shapes, context)
        wanted = "one number, as num_arms is None" if num_outputs == 1 else f"one number for each of {num_outputs} arms"
        problems.insert(0, ValueError(f"It gives {jax.tree.map(jnp.shape, output)}, but it must give {wanted}."))
    raise ValueError(f"The network does not work on a context of shape {context.shape}. {problems[0]}") from problems[0]
