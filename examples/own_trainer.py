"""A trainer of your own: Langevin Monte Carlo Thompson sampling (Xu, Zheng, Mazumdar and others, 2022).

Gradient steps with the right amount of noise draw θ from its posterior. Playing the best arm under that θ is then
Thompson sampling, and needs no bonus.
"""

import jax
import jax.numpy as jnp
import optax

import neuralucb_jax as nj


class Langevin(nj.Trainer):
    """θ ← θ − η ∇loss + √(2ηT/n) ξ, for normal noise ξ. The loss is a mean over n rows."""

    step_size: float = 0.1
    temperature: float = 0.01

    def init(self, key, theta):
        return jax.random.key_data(key)

    def run(self, state, theta, loss, data, steps):
        spread = jnp.sqrt(2 * self.step_size * self.temperature / data.size)

        def step(index, theta):
            slope = jax.grad(loss)(theta, data.batch(index))
            key = jax.random.fold_in(jax.random.wrap_key_data(state), data.step + index)
            noise = optax.tree.random_like(key, theta)
            return jax.tree.map(lambda x, g, xi: x - self.step_size * g + spread * xi, theta, slope, noise)

        return jax.lax.fori_loop(0, steps, step, theta), state


def langevin_ts(num_arms=None, **settings):
    """The agent plays the draw itself, so nothing may average the draws or move them toward the posterior's mode."""
    tuning = nj.Tuning(averaged_share=0, kalman=0, newton=0)
    return nj.NeuralUCB(num_arms, trainer=Langevin(), tuning=tuning, exploration=0, **{"train_steps": 20} | settings)


def main(num_rounds=2000):
    agents = {"LMC-TS": langevin_ts(), "uniform": nj.LinUCB(rule=nj.rules.UCB(epsilon=1))}
    sweep = {"LMC-TS": {"trainer.temperature": [0.001, 0.1]}}
    tasks = {"square": nj.envs.Synthetic("square")}
    return nj.compare(jax.random.key(0), agents, tasks, num_rounds, num_seeds=2, batch=10, sweep=sweep)


if __name__ == "__main__":
    print(main())
