"""The paper's baseline that the library lacks, written against the public API alone."""

import jax
import jax.numpy as jnp
from flax import struct

import neuralucb_jax as nj


class GLMUCB(struct.PyTreeNode):
    """Plays the highest σ(xᵀw) + exploration · √(xᵀZ⁻¹x), and fits w by online Newton steps on the logistic loss.

    A `LinUCB` keeps Z. Fed √σ′·x and the working response of iterated least squares, a second one takes the steps.
    """

    exploration: float = 1.0
    regularization: float = 1.0
    num_arms: int | None = struct.field(pytree_node=False, default=None)

    @property
    def linear(self):
        return nj.LinUCB(self.num_arms, exploration=self.exploration, regularization=self.regularization)

    def init(self, key, context):
        return self.linear.init(key, context), self.linear.init(key, context)

    def select(self, key, state, context, mask=None):
        mean, bonus = (
            jax.nn.sigmoid(self.linear.select(key, state[0], context).mean),
            self.linear.select(key, state[1], context).bonus,
        )
        return _best(key, mean, bonus, mask)

    def update(self, state, context, action, reward):
        logit = self.linear.select(jax.random.key(0), state[0], context).mean[action]
        mean = jax.nn.sigmoid(logit)
        root = jnp.sqrt(jnp.maximum(mean * (1 - mean), 1e-2))
        fitted = self.linear.update(state[0], root * context, action, root * logit + (reward - mean) / root)
        return fitted, self.linear.update(state[1], context, action, reward)


def _best(key, mean, bonus, mask):
    scores = jnp.where(True if mask is None else mask, mean + bonus, -jnp.inf)
    best = scores == scores.max()
    return nj.Decision(jax.random.categorical(key, jnp.log(best)), mean, bonus, 1 / best.sum())
