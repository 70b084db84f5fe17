"""Uses an agent's uncertainty as the exploration bonus of Q-learning, in a task with a single distant reward.

In Deep Sea, a diver sinks one row at each step, and drifts left or right. Only the bottom right
corner pays, each step to the right costs a little, and which action means right differs from cell to cell. Random play
finds the reward once in 2^size episodes. The agent sees a cell as a `Category`, or as a one-hot array.
"""

import jax
import jax.numpy as jnp

import neuralucb_jax as nj


def run(key, agent, cell, size, num_episodes, epsilon):
    """Returns whether each episode reached the reward. Without an `agent` there is no bonus."""
    sea_key, agent_key, play_key = jax.random.split(key, 3)
    rights, cells = jax.random.randint(sea_key, (size, size), 0, 2), cell(jnp.arange(size * size))

    def episode(carry, key):
        q, state = carry
        bonuses = 0.1 * jax.vmap(agent.uncertainty, (None, 0))(state, cells).reshape(q.shape) if agent else 0 * q

        def step(column, inputs):
            row, (coin, *noise) = inputs
            noise = jnp.array(noise)
            action = jnp.argmax(jnp.where(coin < epsilon, noise, q[row, column] + bonuses[row, column] + 1e-6 * noise))
            is_right = action == rights[row, column]
            after = jnp.where(is_right, column + 1, jnp.maximum(column - 1, 0))
            return after, (row, column, action, (after == size) - 0.01 / size * is_right, after)

        def learn(q, transition):
            row, column, action, reward, after = transition
            future = jnp.where(row + 1 < size, jnp.max(q[row + 1, after] + bonuses[row + 1, after]), 0)
            return q.at[row, column, action].set(reward + future), None

        end, path = jax.lax.scan(step, 0, (jnp.arange(size), jax.random.uniform(key, (size, 3))))
        rows, columns, actions, rewards, _ = path
        state = agent and agent.update_batch(state, cell(rows * size + columns), actions, rewards)
        return (jax.lax.scan(learn, q, path, reverse=True)[0], state), end == size

    start = jnp.zeros((size, size, 2)), agent and agent.init(agent_key, cell(0))
    return jax.lax.scan(episode, start, jax.random.split(play_key, num_episodes))[1]


def main(size=12, num_episodes=500, num_seeds=8):
    keys, shares = jax.random.split(jax.random.key(0), num_seeds), {}
    category, one_hot = lambda index: nj.Category(index, size**2), lambda index: jax.nn.one_hot(index, size**2)
    play = jax.jit(jax.vmap(run, (0, *[None] * 5)), static_argnums=(2, 3, 4))
    ways = [("category", nj.NeuralUCB(2), category, 0.0), ("one-hot", nj.NeuralUCB(2), one_hot, 0.0)]
    ways += [(f"ε = {epsilon}", None, one_hot, epsilon) for epsilon in (0.1, 0.5, 1.0)]
    for name, agent, cell, epsilon in ways:
        reached = play(keys, agent, cell, size, num_episodes, epsilon)
        shares[name] = float(reached[:, -100:].mean())
        found = int(reached.any(axis=1).sum())
        print(f"{name}: {found} of {num_seeds} seeds found it, and {shares[name]:.0%} of the last 100 episodes did.")
    return shares


if __name__ == "__main__":
    main()
