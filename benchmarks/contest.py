"""Times one kind of work for each name on stdin, so that `speed` can have two versions of the library take turns.

It uses only public names, and so runs on the last release too.
"""

import functools
import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import neuralucb_jax as nj

KEY, ROUNDS = jax.random.key(0), 1000


@jax.jit
def bare_linucb(contexts, rewards):
    """LinUCB as anyone would write it in a scan, without checks, ties or propensities."""

    def step(carry, row):
        (inverses, targets), (x, paid) = carry, row
        u = inverses @ x
        arm = jnp.argmax(jnp.sum(u * targets, axis=1) + jnp.sqrt(u @ x))
        inverses = inverses.at[arm].add(-jnp.outer(u[arm], u[arm]) / (1 + u[arm] @ x))
        return (inverses, targets.at[arm].add(paid[arm] * x)), 1 - paid[arm]

    arms, size = rewards.shape[1], contexts.shape[1]
    return jax.lax.scan(step, (jnp.tile(jnp.eye(size), (arms, 1, 1)), jnp.zeros((arms, size))), (contexts, rewards))[1]


def works(contexts, labels):
    """Returns each function, which gives a run's regret or None, with the rounds that it plays."""
    env, agent, rewards = nj.envs.Classification(contexts, labels, 7), nj.NeuralUCB(7), np.eye(7, dtype="f")[labels]
    auto, first, long = nj.Auto(7), jax.jit(lambda x: x[0]), jax.device_put((contexts, rewards))

    def seeds(agent, count=16):
        return nj.simulate(KEY, agent, env, ROUNDS, count).regret.sum() / count

    def calls(function):
        for context in contexts[:ROUNDS]:
            float(function(context))

    def loop():
        """The README's, which starts from a new state."""
        state, regret = auto.init(KEY, contexts[0]), 0
        for t, context in enumerate(contexts[:ROUNDS]):
            action = auto.select(jax.random.key(t), state, context).action
            reward = float(action == labels[t])
            state, regret = auto.update(state, context, action, reward), regret + 1 - reward
        return regret

    def selecting(agent):
        first_state = functools.cache(lambda: agent.init(KEY, contexts[0]))
        return lambda: calls(lambda context: agent.select(KEY, first_state(), context).action), ROUNDS

    def rollout(agent):
        return lambda: nj.rollout(KEY, agent, env, 10 * ROUNDS)[1].regret.sum(), 10 * ROUNDS

    return {
        "neural rollout": rollout(agent),
        "auto rollout": rollout(auto),
        "neural": (lambda: seeds(agent), 16 * ROUNDS),
        "discount": (lambda: seeds(agent.replace(discount=0.999)), 16 * ROUNDS),
        "auto": (lambda: seeds(auto), 16 * ROUNDS),
        "linear": (lambda: nj.rollout(KEY, nj.LinUCB(7), env, len(labels))[1].regret.sum(), len(labels)),
        "linear seeds": (lambda: seeds(nj.LinUCB(7), 64), 64 * ROUNDS),
        "bare": (lambda: bare_linucb(*long).sum(), len(labels)),
        "select": selecting(agent),
        "auto select": selecting(auto),
        "empty": (lambda: calls(first), ROUNDS),
        "loop": (loop, ROUNDS),
    }


def serve(works):
    """Times the work that each line on stdin names, on the rounds in the file that the command names."""
    with np.load(sys.argv[1]) as rounds:
        known = works(rounds["contexts"], rounds["labels"])
    for line in sys.stdin:
        (work, count), began = known[line.strip()], time.perf_counter()
        regret = work()
        found = {} if regret is None else {"regret": float(regret)}
        seconds = time.perf_counter() - began
        print(json.dumps(found | {"round": seconds / count, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    serve(works)
