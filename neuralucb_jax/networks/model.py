"""A network fitted to a problem's shapes: its predictions, and its gradients as features."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from neuralucb_jax._core.features import Factor, Features
from neuralucb_jax._core.meshes import varying
from neuralucb_jax._core.trees import cast_floats
from neuralucb_jax.contexts.structure import Structure, categories_of
from neuralucb_jax.networks.adapters import Functions
from neuralucb_jax.networks.backprop import backprop
from neuralucb_jax.networks.inputs import TABLES, as_vectors, looked_up, with_embeddings
from neuralucb_jax.networks.last_layer import LastLayer, find_last_layer
from neuralucb_jax.networks.mlp import MLP, NTKMLP, folded_relu, in_order
from neuralucb_jax.networks.variables import in_place_of


@dataclasses.dataclass(frozen=True)
class Model:
    """f(x; θ) with `num_outputs` heads. `contexts` is always [rows, ...], and `heads` [rows, arms] picks outputs.

    `params` holds all of the network's variables. θ is the same pytree with None for those that are not learned.
    """

    network: Any
    functions: Functions
    num_outputs: int
    shapes: Any  # of `params`
    is_learned: tuple[bool, ...]  # for each of its leaves
    context: Structure

    @property
    def num_params(self) -> int:
        """p, the size of θ."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.theta(self.shapes)))

    @property
    def has_tables(self) -> bool:
        """Says whether `params` holds embeddings of the context's categories."""
        return isinstance(self.network, MLP) and TABLES in self.shapes

    def init(self, key: Array, variables: Any = None) -> Any:
        """Draws `params`, or takes a user's. θ gets the working dtype, since small steps would round away in less."""
        if variables is None:
            variables = self.functions.init(key, self.context.zeros())
        params = in_place_of(self.shapes, variables, self.functions)
        return self.with_theta(params, cast_floats(self.theta(params), self.context.dtype))

    def theta(self, params: Any) -> Any:
        """Returns θ."""
        is_learned = iter(self.is_learned)
        theta = jax.tree.map(lambda leaf: leaf if next(is_learned) else None, params)
        return {"params": theta["params"]} if self.has_tables else theta

    def with_theta(self, params: Any, theta: Any) -> Any:
        """Puts a θ back among the other variables."""
        is_learned, learned = iter(self.is_learned), iter(jax.tree.leaves(theta))
        return jax.tree.map(lambda leaf: next(learned) if next(is_learned) else leaf, params)

    def outputs(self, params: Any, contexts: Any) -> Array:
        """Returns f for every head: [rows, heads]."""

        def outputs(fold: int | None) -> Array:
            return jax.vmap(self._apply, (None, 0))(params, self._embedded(params, contexts, fold))

        # The mean of two embeddings may lie where the network was never trained, so the outputs are averaged.
        has_folds = self.has_tables and jax.tree.leaves(params[TABLES]) and categories_of(contexts)
        return (outputs(0) + outputs(1)) / 2 if has_folds else outputs(None)

    def rescaled(self, theta: Any, slope: Array, shift: Array | float) -> Any:
        """Returns the θ that gives slope · f + shift, as far as the last dense layers allow."""
        (leaves, structure), (per_head, shared, _) = jax.tree.flatten(theta), self.last_layer
        for index in {*per_head, *shared}:
            leaves[index] *= slope
        for index in [index for index in per_head if leaves[index].size == self.num_outputs][:1]:
            leaves[index] += shift
        return jax.tree.unflatten(structure, leaves)

    def predict(self, params: Any, contexts: Any, heads: Array) -> Array:
        """Returns f: [rows, arms]."""
        outputs = self.outputs(params, contexts)
        if heads.shape[1] == self.num_outputs:
            return outputs
        # A mask and a sum, because the gradient of a gather is a scatter, which is slow.
        return jnp.sum(jnp.where(heads == jnp.arange(self.num_outputs), outputs, 0), axis=1, keepdims=True)

    def backprop(self, params: Any, contexts: Any, heads: Array) -> tuple[Array, Callable[[Array], Any]]:
        """Returns f [rows] for one head in each row, and a map from a loss's slopes in f to its gradient in θ."""
        # Another activation might call Flax modules, which work only within `apply`.
        if self._is_layered and type(self.network) is MLP and self.network.activation is folded_relu:
            parts = jax.vmap(lambda row: as_vectors(row, self.context.dtype))(self._embedded(params, contexts))
            outputs, backward = backprop(self.network, params["params"], jnp.concatenate(parts, axis=1), heads[:, 0])
            return outputs, lambda slopes: {"params": backward(slopes)}
        outputs, pull = jax.vjp(
            lambda theta: self.predict(self.with_theta(params, theta), contexts, heads)[:, 0], self.theta(params)
        )
        return outputs, lambda slopes: pull(slopes)[0]

    def gradients(self, params: Any, contexts: Any, heads: Array) -> Features:
        """Returns ∇f for all of θ, in the order of `ravel_pytree`."""
        contexts = self._embedded(params, contexts)
        if self._is_layered:
            return Features(self._factors(params, contexts, heads)).scaled(self._scale)
        per_arm = jax.vmap(lambda context, head: ravel_pytree(self._gradient(params, context, head))[0], (None, 0))
        return Features.whole(jax.vmap(per_arm)(contexts, heads) * self._scale)

    def head_gradients(self, params: Any, contexts: Any, heads: Array) -> Features:
        """Returns ∇f for the weights and the bias of each arm's own head, with a block for each head."""
        per_head, shared, is_complete = self.last_layer
        if not per_head:
            raise ValueError('The network does not end in a dense layer. Use covariance="full", "dual" or "diagonal".')
        if not is_complete:
            problem = "Part of the network goes around its last dense layer, and the bonus will not cover that part."
            warnings.warn(f'{problem} Use covariance="auto".', stacklevel=1)
        contexts = self._embedded(params, contexts)
        if self._is_layered and type(self.network) is MLP:
            vectors = self._factors(params, contexts, heads)[-1].left
        else:

            def one(context: Any, head: Array) -> Array:
                gradient = jax.tree.leaves(self._gradient(params, context, head))
                columns = [gradient[i].reshape(-1, self.num_outputs)[:, head] for i in per_head]
                return jnp.concatenate(columns + [gradient[i].reshape(-1) for i in shared])

            vectors = jax.vmap(jax.vmap(one, (None, 0)))(contexts, heads)
        return Features.in_blocks(vectors * self._scale, heads, self.num_outputs)

    @functools.cached_property
    def last_layer(self) -> LastLayer:
        """The leaves of θ that form the final dense layers."""
        theta, context = self.theta(self.shapes), jax.eval_shape(self.context.zeros)

        def apply(theta: Any, others: tuple[Any, Any]) -> Array:
            rows = jax.tree.map(lambda x: x[None], others[1])
            context = jax.tree.map(lambda x: x[0], self._embedded(others[0], rows))
            return self._apply(self.with_theta(others[0], theta), context)

        return find_last_layer(apply, theta, (self.shapes, context), self.num_outputs)

    def _embedded(self, params: Any, contexts: Any, fold: int | None = None) -> Any:
        """Looks up any categories that are left in the tables, if there are some."""
        if not self.has_tables or not categories_of(contexts):
            return contexts
        return with_embeddings(contexts, looked_up(params[TABLES], contexts, self.context.dtype, fold))

    def _apply(self, params: Any, context: Any) -> Array:
        return self.functions.apply(params, context).reshape(self.num_outputs).astype(self.context.dtype)

    def _gradient(self, params: Any, context: Any, head: Array) -> Any:
        return jax.grad(lambda theta: self._apply(self.with_theta(params, theta), context)[head])(self.theta(params))

    @property
    def _is_layered(self) -> bool:
        """Says whether it is a built-in network whose layers are all learned, so that its gradient factors."""
        return type(self.network) in (MLP, NTKMLP) and sum(self.is_learned) == len(
            jax.tree.leaves(self.shapes["params"])
        )

    @property
    def _scale(self) -> float:
        return 1 / math.sqrt(self.network.width) if isinstance(self.network, NTKMLP) else 1.0

    def _factors(self, params: Any, contexts: Any, heads: Array) -> tuple[Factor, ...]:
        """Returns each layer's input, after a 1 for the bias, and the gradient at its output."""
        layers = params["params"]
        names = in_order(layers)
        nudges = varying({name: jnp.zeros_like(layers[name]["kernel"][0]) for name in names})

        def one(context: Any, heads: Array) -> tuple[Factor, ...]:
            vectors = as_vectors(context, self.context.dtype)

            def forward(nudges: Any) -> Any:
                return self.network.apply({"params": layers, "nudges": nudges}, vectors, mutable="inputs")

            _, backward, sown = jax.vjp(forward, nudges, has_aux=True)
            (signals,) = jax.vmap(backward)(varying(jax.nn.one_hot(heads, self.num_outputs, dtype=self.context.dtype)))
            inputs = {
                n: jnp.pad(sown["inputs"][f"to {n}"][0], (int("bias" in layers[n]), 0), constant_values=1)
                for n in names
            }
            return tuple(Factor(inputs[name][None], signals[name]) for name in names)

        return jax.vmap(one)(contexts, heads)
