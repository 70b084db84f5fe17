"""A form of Z of your own: a low-rank sketch by Frequent Directions (Liberty 2013), with Z ≈ λI + SᵀS."""

import jax
import jax.numpy as jnp
from flax import struct

import neuralucb_jax as nj


class Sketch(nj.covariances.Covariance):
    rank: int = struct.field(pytree_node=False, default=16)
    rows: jax.Array = None  # S: [rank, p]. Its rows are orthogonal

    def init(self, example):
        return self.replace(rows=jnp.zeros((self.rank, example.size), example.dtype))

    def variance(self, features):
        g, lengths = features.flat(), jnp.sum(self.rows**2, axis=1)
        explained = jnp.sum((g @ self.rows.T) ** 2 / (self.regularization + lengths), axis=-1)  # by Woodbury's identity
        return jnp.maximum(jnp.sum(g**2, axis=-1) - explained, 0) / self.regularization

    def add(self, features):
        rows = jnp.concatenate([self.rows, features.flat()[0]])
        squares, directions = jnp.linalg.eigh(rows @ rows.T)  # in rising order, so the first is the one to give up
        shrinking = jnp.sqrt(jnp.clip(1 - squares[0] / jnp.maximum(squares[1:], 1e-30), 0, 1))
        return self.replace(rows=shrinking[:, None] * (directions[:, 1:].T @ rows))

    def faded(self, kept):
        return self.replace(rows=jnp.sqrt(kept) * self.rows)


def main(num_rounds=2000):
    sketched = nj.NeuralUCB(covariance=Sketch(), exploration=0.03)
    agents = {"sketch": sketched, "uniform": nj.LinUCB(rule=nj.rules.UCB(epsilon=1))}
    return nj.compare(jax.random.key(0), agents, {"square": nj.envs.Synthetic("square")}, num_rounds, num_seeds=2)


if __name__ == "__main__":
    print(main())
