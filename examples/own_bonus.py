"""A bonus of your own: a second network learns it from the first one's gradients, as in EE-Net (Ban et al. 2022)."""

import jax
import jax.numpy as jnp
import optax

import neuralucb_jax as nj

EXPLORER = nj.networks.MLP((32,))


class LearnedBonus(nj.bonuses.Bonus):
    learning_rate: float = 0.003

    def init(self, key, example):
        params = EXPLORER.init(key, jnp.zeros(example.size))
        return params, optax.adam(self.learning_rate).init(params)

    def width(self, state, features, confidence):
        g = features.flat()
        directions = g / (1e-6 + jnp.linalg.norm(g, axis=-1, keepdims=True))
        return jax.nn.softplus(jax.vmap(jax.vmap(lambda x: EXPLORER.apply(state[0], x)[0]))(directions))

    def update(self, state, features, error):
        def loss(params):  # the target is how far the reward exceeded the first network's mean
            return (self.width((params,), features, None)[0, 0] - jax.nn.relu(error)) ** 2

        steps, optimizer_state = optax.adam(self.learning_rate).update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], steps), optimizer_state


def main(num_rounds=2000):
    learned = nj.NeuralUCB(bonus=LearnedBonus(), exploration=1.0)
    agents = {"EE-Net": learned, "uniform": nj.LinUCB(rule=nj.rules.UCB(epsilon=1))}
    return nj.compare(jax.random.key(0), agents, {"square": nj.envs.Synthetic("square")}, num_rounds, num_seeds=2)


if __name__ == "__main__":
    print(main())
