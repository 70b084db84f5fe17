"""PPO in a sparse maze that it sees as pixels, with an agent's uncertainty as its intrinsic reward.

The goal lies at the end of a winding corridor, which a random walk almost never reaches. The bandit has one arm and
every reward that it is shown is 0, so its uncertainty only says how new an image is. Maze, PPO and bandit share one
jitted scan, vmapped over seeds.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import neuralucb_jax as nj

MAZE = """
.........
########.
.........
.########
.........
########.
.........
"""
WALLS = np.array([[cell == "#" for cell in line] for line in MAZE.split()])
MOVES, GOAL = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]]), np.array([6, 0])
NUM_ENVS, STEPS = 16, 64  # in each iteration, every environment plays one episode
DISCOUNT, TRACE, CLIP, ENTROPY, EPOCHS = 0.97, 0.9, 0.2, 0.02, 8
network, optimizer = nj.networks.MLP((64, 64), jnp.tanh, num_outputs=len(MOVES) + 1), optax.adam(3e-3)


def image(place):
    return jnp.asarray(WALLS, float).at[place[0], place[1]].set(4)


def moved(place, action):
    after = jnp.clip(place + jnp.asarray(MOVES)[action], 0, np.array(WALLS.shape) - 1)
    return jnp.where(jnp.asarray(WALLS)[after[0], after[1]], place, after)


def logits_and_value(params, pixels):
    outputs = network.apply(params, pixels - WALLS)
    return jax.nn.log_softmax(outputs[:-1]), outputs[-1]


def episode(key, params):
    def step(place, key):
        logits, value = logits_and_value(params, image(place))
        after = moved(place, action := jax.random.categorical(key, logits))
        return after, (image(place), action, logits[action], value, image(after), jnp.all(after == GOAL))

    return jax.lax.scan(step, jnp.zeros(2, int), jax.random.split(key, STEPS))[1]


def advantages(rewards, values):
    def step(later, error):
        return (now := error + DISCOUNT * TRACE * later), now

    errors = rewards + DISCOUNT * jnp.append(values[1:], values[-1]) - values
    return jax.lax.scan(step, 0.0, errors, reverse=True)[1]


def loss(params, pixels, action, old_logit, advantage, target):
    logits, value = logits_and_value(params, pixels)
    ratio = jnp.exp(logits[action] - old_logit)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return (value - target) ** 2 / 2 - gain + ENTROPY * jnp.vdot(jnp.exp(logits), logits)


def train(key, bandit, num_iterations):
    """Returns the share of each iteration's episodes that reached the goal. Without a `bandit` it is PPO alone."""

    def iteration(carry, key):
        params, optimizer_state, state = carry
        played = jax.vmap(episode, (0, None))(jax.random.split(key, NUM_ENVS), params)
        pixels, actions, logits, values, after, reached = played
        rewards, seen = 1.0 * reached, after.reshape(-1, *WALLS.shape)
        if bandit:
            novelty = jax.vmap(bandit.uncertainty, (None, 0))(state, seen).reshape(rewards.shape)
            rewards += 0.1 * (novelty - novelty.mean()) / (novelty.std() + 1e-6)
            state = bandit.update_batch(state, seen, jnp.zeros(len(seen), int), jnp.zeros(len(seen)))
        gains = jax.vmap(advantages)(rewards, values)
        batch = pixels, actions, logits, (gains - gains.mean()) / (gains.std() + 1e-6), gains + values

        def epoch(learner, _):
            slope = jax.grad(lambda params: jax.vmap(jax.vmap(functools.partial(loss, params)))(*batch).mean())
            updates, optimizer_state = optimizer.update(slope(learner[0]), learner[1])
            return (optax.apply_updates(learner[0], updates), optimizer_state), None

        return (*jax.lax.scan(epoch, (params, optimizer_state), length=EPOCHS)[0], state), reached.any(axis=1).mean()

    keys, first = jax.random.split(key, 3), image(jnp.zeros(2, int))
    params, state = network.init(keys[0], first), bandit and bandit.init(keys[1], first)
    start = params, optimizer.init(params), state
    return jax.lax.scan(iteration, start, jax.random.split(keys[2], num_iterations))[1]


def main(num_iterations=100, num_seeds=8):
    run = jax.jit(jax.vmap(lambda key, bandit: train(key, bandit, num_iterations), (0, None)))
    keys, found = jax.random.split(jax.random.key(0), num_seeds), {}
    # There is no reward to learn, so the bandit's network needs no gradient steps.
    for name, bandit in {"PPO with the bonus": nj.NeuralUCB(1, train_steps=0), "PPO alone": None}.items():
        program, began = run.lower(keys, bandit).compile(), time.perf_counter()
        shares = np.asarray(program(keys, bandit))
        found[name], seconds = int(shares.any(axis=1).sum()), time.perf_counter() - began
        print(
            f"{name}: {found[name]} of {num_seeds} seeds found the goal, and {shares[:, -10:].mean():.0%} of the last "
            f"episodes reached it, in {seconds:.1f} s."
        )
    return found


if __name__ == "__main__":
    main()
