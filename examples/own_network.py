"""Tells horizontal from vertical bars in 8 × 8 images with a Linen CNN, an NNX module and two plain functions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import neuralucb_jax as nj


class CNN(nn.Module):
    @nn.compact
    def __call__(self, image):  # one context: [8, 8, 1]
        return nn.Dense(2)(nn.relu(nn.Conv(8, (3, 3))(image)).mean(axis=(0, 1)))


class Perceptron(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(64, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, image):
        return self.head(nnx.relu(self.hidden(image.reshape(-1))))


def init(key, image):
    return {"hidden": jax.random.normal(key, (image.size, 32)) / 8, "head": jnp.zeros((32, 2))}


def apply(params, image):
    return jax.nn.relu(image.reshape(-1) @ params["hidden"]) @ params["head"]


def main(num_rounds=1000):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    images = rng.normal(0, 0.2, (2000, 8, 8)) + np.eye(8)[rng.integers(8, size=2000)][:, :, None]
    env = nj.envs.Classification(np.where(labels[:, None, None], images.mT, images)[..., None], labels)
    results = {}
    for name, network in (("Linen", CNN()), ("NNX", Perceptron), ("pair", (init, apply))):
        _, trace = nj.rollout(jax.random.key(0), nj.NeuralUCB(num_arms=2, network=network), env, num_rounds)
        results[name] = trace.rewards[num_rounds // 2 :].mean()
        print(f"{name}: {results[name]:.0%} right in the second half")
    return results


if __name__ == "__main__":
    main()
