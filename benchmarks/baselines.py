"""Two of the paper's baselines, written against the public API alone."""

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


class Bootstrap(struct.PyTreeNode):
    """Follows one of several agents at random, each of which sees an observation with some probability."""

    member: nj.Agent
    share: float = 0.8
    size: int = struct.field(pytree_node=False, default=10)
    train_every: int = struct.field(pytree_node=False, default=50)

    def init(self, key, context):
        keys = jax.random.split(key, self.size + 1)
        return keys[0], jnp.int32(0), jax.vmap(self.member.init, (0, None))(keys[1:], context)

    def select(self, key, state, context, mask=None):
        means = jax.vmap(lambda member: self.member.select(key, member, context).mean)(state[2])
        mean = jax.random.choice(jax.random.fold_in(key, 1), means)
        return _best(key, mean, jnp.zeros_like(mean), mask)

    def update(self, state, context, action, reward):
        key, count, members = state
        seen = jax.random.bernoulli(jax.random.fold_in(key, count), self.share, (self.size, 1))
        row = context[None], action[None], reward[None]
        members = jax.vmap(lambda member, valid: self.member.observe_batch(member, *row, valid))(members, seen)
        # One clock for all, so that they train together. The step uses i, so that it stays inside a loop of 0 turns.
        train = jax.vmap(self.member.train, (0, None))
        due, steps = ((count + 1) % self.train_every == 0).astype(int), self.member.train_steps
        params = jax.lax.fori_loop(0, due, lambda i, _: train(members, steps + i).params, members.params)
        return key, count + 1, members.replace(params=params)


def _best(key, mean, bonus, mask):
    scores = jnp.where(True if mask is None else mask, mean + bonus, -jnp.inf)
    best = scores == scores.max()
    return nj.Decision(jax.random.categorical(key, jnp.log(best)), mean, bonus, 1 / best.sum())
