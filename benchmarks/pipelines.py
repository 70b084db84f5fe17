"""What an RL loop asks of the defaults: novelty, returns that move for all arms, and continuous actions."""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import neuralucb_jax as nj
from neuralucb_jax._core.text import table

SIDE, SEEN, SHOWINGS = 8, 36, 40
ARMS, BATCHES, BATCH, PHASE = 6, 400, 32, 100
WIDTH, ROUNDS, LAST = 32.0, 1500, 200


class CNN(nn.Module):
    @nn.compact
    def __call__(self, image):
        return nn.Dense(1)(nn.relu(nn.Dense(32)(nn.relu(nn.Conv(8, (3, 3))(image)).reshape(-1))))


@jax.jit
def novelty(key, agent, brightness):
    """Returns the share of the pairs of a seen and an unseen image, each of one lit pixel, that are ranked right."""
    keys, zeros = jax.random.split(key, 3), jnp.zeros(SEEN, int)
    images = brightness * jax.random.permutation(keys[0], jnp.eye(SIDE**2)).reshape(-1, SIDE, SIDE, 1)

    def show(state, rows):
        return agent.update_batch(state, images[rows], zeros, zeros), None

    shown = jax.random.randint(keys[1], (SHOWINGS, SEEN), 0, SEEN)
    found = jax.vmap(agent.uncertainty, (None, 0))(jax.lax.scan(show, agent.init(keys[2], images[0]), shown)[0], images)
    return jnp.mean(found[SEEN:] > found[:SEEN].T)


@jax.jit
def best_share(key, agent, rise):
    """Returns how often the best arm is played, while it changes now and then and all returns `rise` over the run."""

    def step(state, t):
        keys = jax.random.split(jax.random.fold_in(key, t), 3)
        contexts = jax.random.normal(keys[0], (BATCH, 4))
        actions = agent.select_batch(keys[1], state, contexts).action
        is_best = actions == (t // PHASE + 3 * (contexts[:, 0] > 0)) % ARMS
        returns = is_best + rise * t / BATCHES + 0.5 * jax.random.normal(keys[2], (BATCH,))
        return agent.update_batch(state, contexts, actions, returns), jnp.mean(is_best)

    return jax.lax.scan(step, agent.init(key, jnp.zeros(4)), jnp.arange(BATCHES))[1].mean()


@jax.jit
def actions_in_a_box(key, agent, best):
    """Returns the actions under the reward −(a − best)² plus noise of 1, beside a useless context."""

    def step(state, key):
        keys = jax.random.split(key, 3)
        shared = jax.random.normal(keys[0], (2,))
        action = agent.select_continuous(keys[1], state, shared, 0.0, WIDTH).context
        reward = jax.random.normal(keys[2]) - (action[0] - best) ** 2
        return agent.update(state, nj.Candidates(shared, action[None]), 0, reward), action[0]

    state = agent.init(key, nj.Candidates(jnp.zeros(2), jnp.zeros((1, 1))))
    return jax.lax.scan(step, state, jax.random.split(key, ROUNDS))[1]


def over_seeds(function, count, *arguments):
    return np.array([function(key, *arguments) for key in jax.random.split(jax.random.key(0), count)])


def novelty_table(seeds=8):
    agents = {"the default": nj.NeuralUCB(1), "a small CNN": nj.NeuralUCB(1, network=CNN())}
    each = {name: functools.partial(over_seeds, novelty, seeds, agent) for name, agent in agents.items()}
    rows = [[name, *(f"{run(lit).min():.1%}" for lit in (0.01, 1.0, 255.0))] for name, run in each.items()]
    return table([f"network, worst of {seeds} seeds", "lit as 0.01", "as 1", "as 255"], rows)


def returns_table(seeds=8):
    agents = {name: getattr(nj, name)(ARMS, discount=0.999) for name in ("Auto", "NeuralUCB")}
    each = {name: functools.partial(over_seeds, best_share, seeds, agent) for name, agent in agents.items()}
    rows = [[name, *(f"{run(rise).mean():.1%}" for rise in (0.0, 20.0, -20.0))] for name, run in each.items()]
    return table([f"agent, mean of {seeds} seeds", "steady returns", "rising by 20", "falling by 20"], rows)


def continuous_table(seeds=32, places=(0.0, 5.0, 16.0, 27.0)):
    def misses(name, best):
        distances = np.abs(over_seeds(actions_in_a_box, seeds, getattr(nj, name)(), best)[:, -LAST:] - best).mean(
            axis=1
        )
        return f"{np.sum(distances > WIDTH / 10)} (median {np.median(distances):.2f})"

    rows = [[name, *(misses(name, best) for best in places)] for name in ("Auto", "NeuralUCB")]
    return table([f"agent, misses in {seeds} seeds", *(f"best at {best:g}" for best in places)], rows)


if __name__ == "__main__":
    parts = {"novelty": novelty_table, "returns": returns_table, "continuous": continuous_table}
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for part in flags.parse_args().parts:
        print(parts[part](), end="\n\n", flush=True)
