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

from neuralucb_jax._core.meshes import varying
from neuralucb_jax._core.trees import cast_floats
from neuralucb_jax.contexts.structure import Structure, categories_of
from neuralucb_jax.contexts.vectors import after_one
from neuralucb_jax.covariances.features import Factor, Features
from neuralucb_jax.networks.adapters import Functions
from neuralucb_jax.networks.inputs import TABLES, as_vectors, looked_up, with_embeddings
from neuralucb_jax.networks.last_layer import LastLayer, find_last_layer
from neuralucb_jax.networks.mlp import MLP, NTKMLP, in_order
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
        return self._over_folds(jax.vmap(functools.partial(self._apply, params)), params, contexts)

    def predict(self, params: Any, contexts: Any, heads: Array) -> Array:
        """Returns f: [rows, arms]."""
        outputs = self.outputs(params, contexts)
        if heads.shape[1] == self.num_outputs:
            return outputs
        # A mask and a sum, because the gradient of a gather is a scatter, which is slow.
        return jnp.sum(jnp.where(heads == jnp.arange(self.num_outputs), outputs, 0), axis=1, keepdims=True)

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

        def by_definition(context: Any, head: Array) -> Array:
            gradient = jax.tree.leaves(self._gradient(params, context, head))
            columns = [gradient[i].reshape(-1, self.num_outputs)[:, head] for i in per_head]
            return jnp.concatenate(columns + [gradient[i].reshape(-1) for i in shared])

        def off_the_activations(context: Any, heads: Array) -> Array:
            """A dense head's gradient is 1 for its bias and its input for its weights, whichever head it is."""
            layers, vectors = params["params"], as_vectors(context, self.context.dtype)
            sown = self.network.apply({"params": layers}, vectors, mutable="inputs")[1]["inputs"]
            return after_one(sown[f"to {in_order(layers)[-1]}"][0][None])

        is_plain = self._is_layered and type(self.network) is MLP
        of_row = off_the_activations if is_plain else jax.vmap(by_definition, (None, 0))
        vectors = self._over_folds(lambda rows: jax.vmap(of_row)(rows, heads), params, contexts)
        return Features.in_blocks(vectors * self._scale, heads, self.num_outputs)

    def heads_of(self, theta: Any) -> Array:
        """Returns each head's own weights [heads, n], which go with the vectors of `head_gradients`."""
        leaves, (per_head, shared, _) = jax.tree.leaves(theta), self.last_layer
        own = jnp.concatenate([leaves[i].reshape(-1, self.num_outputs) for i in per_head]).T / self._scale
        return jnp.pad(own, ((0, 0), (0, sum(leaves[i].size for i in shared))))

    def with_heads_moved(self, theta: Any, change: Array) -> Any:
        """Returns the θ whose `heads_of` is larger by `change`."""
        (leaves, structure), start = jax.tree.flatten(theta), 0
        for i in self.last_layer.per_head:
            columns = slice(start, start := start + leaves[i].size // self.num_outputs)
            leaves[i] += self._scale * change[:, columns].T.reshape(leaves[i].shape)
        return jax.tree.unflatten(structure, leaves)

    @functools.cached_property
    def last_layer(self) -> LastLayer:
        """The leaves of θ that form the final dense layers."""
        theta, context = self.theta(self.shapes), jax.eval_shape(self.context.zeros)

        def apply(theta: Any, others: tuple[Any, Any]) -> Array:
            rows = jax.tree.map(lambda x: x[None], others[1])
            context = jax.tree.map(lambda x: x[0], self._embedded(others[0], rows))
            return self._apply(self.with_theta(others[0], theta), context)

        return find_last_layer(apply, theta, (self.shapes, context), self.num_outputs)

    def _over_folds(self, function: Callable[[Any], Array], params: Any, contexts: Any) -> Array:
        """Averages over a value's two embeddings, whose own mean may lie where the network was never trained."""
        if not (self.has_tables and jax.tree.leaves(params[TABLES]) and categories_of(contexts)):
            return function(self._embedded(params, contexts))
        return (function(self._embedded(params, contexts, 0)) + function(self._embedded(params, contexts, 1))) / 2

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
