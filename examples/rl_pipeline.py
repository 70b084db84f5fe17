"""A bandit picks each episode's temperature for a Q-learner that plays 64 games of tic-tac-toe at once.

Games, learner and bandit share one jitted scan, vmapped over seeds. It needs the "examples" extra, for pgx.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import pgx

import neuralucb_jax as nj

NUM_GAMES = 64
TEMPERATURES = jnp.array([0.01, 0.03, 0.1, 0.3, 1.0, 3.0])
env = pgx.make("tic_tac_toe")
q_network, optimizer = nj.networks.MLP((64,), num_outputs=9), optax.adam(3e-3)


class Episode(NamedTuple):
    game: Any  # with the learner, player 0, to move
    context: jax.Array  # the opening position
    arm: jax.Array


def where(condition, new, old):
    return jax.tree.map(jax.vmap(lambda c, a, b: jnp.where(c, a, b)), jax.tree.map(lambda _: condition, new), new, old)


def opponent_moves(key, game):
    moved = env.step(game, jax.random.categorical(key, jnp.log(game.legal_action_mask)))
    return jax.tree.map(lambda a, b: jnp.where((game.current_player == 1) & ~game.terminated, a, b), moved, game)


def new_episodes(key, bandit, state, wanted):
    game_keys, move_keys = jax.random.split(key, (2, NUM_GAMES))
    games = jax.vmap(opponent_moves)(move_keys, jax.vmap(env.init)(game_keys))
    contexts = games.observation.reshape(NUM_GAMES, -1)
    mask = jnp.broadcast_to(wanted[:, None], (NUM_GAMES, len(TEMPERATURES)))  # so that no unused pick counts
    return Episode(games, contexts, bandit.select_batch(jax.random.fold_in(key, 1), state, contexts, mask).action)


def q_values(params, game):
    return jnp.where(game.legal_action_mask, q_network.apply(params, game.observation.astype(float)), -1e9)


def play_a_move(key, params, game, temperature):
    """Returns the squared error of one step of Q-learning, with the next position and the reward."""
    own_key, opponent_key = jax.random.split(key)
    q = q_values(params, game)
    move = jax.random.categorical(own_key, q / temperature)
    after = opponent_moves(opponent_key, env.step(game, move))
    target = jnp.where(after.terminated, after.rewards[0], q_values(params, after).max())
    return (q[move] - jax.lax.stop_gradient(target)) ** 2, (after, after.rewards[0])


def train(key, bandit, num_steps):
    """Returns, for each step, the summed returns of the episodes that ended, and their number."""

    def step(carry, key):
        params, optimizer_state, state, episodes = carry
        move_key, reset_key = jax.random.split(key)

        def loss(params):
            keys, temperatures = jax.random.split(move_key, NUM_GAMES), TEMPERATURES[episodes.arm]
            errors, outcome = jax.vmap(play_a_move, (0, None, 0, 0))(keys, params, episodes.game, temperatures)
            return errors.mean(), outcome

        slope, (games, returns) = jax.grad(loss, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(slope, optimizer_state)
        done = games.terminated
        state = bandit.update_batch(state, episodes.context, episodes.arm, returns, valid=done)
        episodes = where(done, new_episodes(reset_key, bandit, state, done), episodes._replace(game=games))
        return (optax.apply_updates(params, updates), optimizer_state, state, episodes), (returns.sum(), done.sum())

    keys = jax.random.split(key, 4)
    params, state = q_network.init(keys[0], jnp.zeros(18)), bandit.init(keys[1], jnp.zeros(18))
    start = params, optimizer.init(params), state, new_episodes(keys[2], bandit, state, jnp.ones(NUM_GAMES, bool))
    return jax.lax.scan(step, start, jax.random.split(keys[3], num_steps))[1]


def main(num_steps=1000, num_seeds=8):
    run = jax.jit(jax.vmap(lambda key, bandit: train(key, bandit, num_steps), (0, None)))
    # The learner improves, so old returns mislead: the discount fades them.
    bandit = nj.NeuralUCB(len(TEMPERATURES), network=nj.networks.MLP((16,)), discount=0.999)
    results = {}
    for name, chooser in (("NeuralUCB", bandit), ("uniform", bandit.replace(rule=nj.rules.UCB(epsilon=1)))):
        returns, episodes = run(jax.random.split(jax.random.key(0), num_seeds), chooser)
        means = returns.sum(axis=1) / episodes.sum(axis=1)
        results[name] = means.mean()
        print(f"{name}: mean return {means.mean():.3f} ± {means.std(ddof=1) / num_seeds**0.5:.3f}")
    return results


if __name__ == "__main__":
    main()
