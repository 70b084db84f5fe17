"""Fine-tunes a new head on a frozen, pretrained encoder, and compares it with the same network learned from scratch."""

import flax.linen as nn
import jax
import numpy as np
import optax

import neuralucb_jax as nj

INPUTS, CONCEPTS, ARMS = 40, 4, 3


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(CONCEPTS)(nn.relu(nn.Dense(64)(x)))


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(ARMS, name="head")(Encoder(name="encoder")(x))


def pretrain(key, inputs, concepts):
    """Stands in for loading a model: ordinary supervised training of the encoder."""
    optimizer = optax.adam(0.01)

    def step(carry, _):
        variables, optimizer_state = carry
        slope = jax.grad(lambda v: optax.l2_loss(Encoder().apply(v, inputs), concepts).mean())(variables)
        updates, optimizer_state = optimizer.update(slope, optimizer_state)
        return (optax.apply_updates(variables, updates), optimizer_state), None

    variables = Encoder().init(key, inputs[0])
    return jax.lax.scan(step, (variables, optimizer.init(variables)), length=300)[0][0]["params"]


def main(num_rounds=1000):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    inputs = rng.normal(size=(10_000, INPUTS)).astype("f")
    concepts = np.abs(inputs @ rng.normal(size=(INPUTS, CONCEPTS)) / INPUTS**0.5) - 0.8
    variables = Network().init(key, inputs[0])
    variables["params"]["encoder"] = pretrain(key, inputs[:8000], concepts[:8000])

    expected = concepts[8000:] @ rng.normal(size=(CONCEPTS, ARMS)) / 2
    env = nj.envs.Table(inputs[8000:], expected, rng.normal(expected, 0.3))
    # The encoder expects its inputs as they are, so they must not be standardised.
    agent = nj.NeuralUCB(num_arms=ARMS, network=Network(), trainable=["head"], normalize=False)
    fresh = nj.NeuralUCB(num_arms=ARMS, network=Network())
    regrets = {
        "frozen encoder": nj.rollout(key, agent, env, num_rounds, variables=variables)[1].regret.sum(),
        "from scratch": nj.rollout(key, fresh, env, num_rounds)[1].regret.sum(),
    }
    for name, regret in regrets.items():
        print(f"{name}: a regret of {regret:.0f}")
    return regrets


if __name__ == "__main__":
    main()
