"""Several copies of a network, each with a θ of its own, as one model."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax.covariances.features import Features
from neuralucb_jax.networks.last_layer import LastLayer
from neuralucb_jax.networks.model import Model


@dataclasses.dataclass(frozen=True)
class Committee(Model):
    """Predicts the mean of its members. Each leaf of θ has a first axis over them, and frozen variables are shared."""

    member: Model
    size: int

    @classmethod
    def of(cls, member: Model, size: int) -> Self:
        """Returns `size` copies of a model."""
        return cls(*(getattr(member, field.name) for field in dataclasses.fields(member)), member, size)  # type: ignore[call-arg]

    def init(self, key: Array, variables: Any = None) -> Any:
        """Draws each member. Members that start from the same `variables` differ in their last layers alone."""
        drawn = jax.lax.map(self.member.init, jax.random.split(key, self.size))
        if variables is None:
            return self.with_theta(jax.tree.map(lambda x: x[0], drawn), self.theta(drawn))
        params = self.member.init(key, variables)
        leaves, structure = jax.tree.flatten(self.theta(params))
        noises = (x - x.mean(axis=0) for x in jax.tree.leaves(self.theta(drawn)))
        varied = self.last_layer.per_head or range(len(leaves))
        stacked = [
            leaf + (index in varied) * noise for index, (leaf, noise) in enumerate(zip(leaves, noises, strict=True))
        ]
        return self.with_theta(params, jax.tree.unflatten(structure, stacked))

    def outputs(self, params: Any, contexts: Any) -> Array:
        return jnp.mean(self._each(self.member.outputs, params, contexts), axis=0)

    def gradients(self, params: Any, contexts: Any, heads: Array) -> Features:
        """Returns the members' predictions less their mean, scaled so that the vector's length is their spread."""
        predictions = jnp.moveaxis(self._each(self.member.predict, params, contexts, heads), 0, -1)
        return Features.whole((predictions - predictions.mean(axis=-1, keepdims=True)) / (self.size - 1) ** 0.5)

    @functools.cached_property
    def last_layer(self) -> LastLayer:
        return self.member.last_layer

    def _each(self, function: Any, params: Any, *arguments: Any) -> Array:
        return jax.vmap(lambda own: function(self.with_theta(params, own), *arguments))(self.theta(params))
