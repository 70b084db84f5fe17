"""Times one kind of work for each name on stdin, so that `speed` can have two versions of the library take turns.

It uses only public names, and so runs on earlier releases too.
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


@jax.jit
def normal_equations(gram, contexts, rewards):
    """A ridge regression's batch update as anyone would write it: XᵀX and a Cholesky factor."""
    factor = jnp.linalg.cholesky(gram + jnp.matmul(contexts.T, contexts, precision="highest"))
    return jax.scipy.linalg.cho_solve((factor, True), rewards @ contexts)


@jax.jit
def sherman_morrison(inverse, gradients):
    """The rounds of a full Z as anyone would write them, without the network."""

    def step(inverse, g):
        products = jnp.matmul(g, inverse, precision="highest")
        variances = jnp.sum(products * g, axis=1)
        u = products[variances.argmax()]
        return inverse - jnp.outer(u, u / (1 + variances.max())), None

    return jax.lax.scan(step, inverse, gradients)[0]


@functools.partial(jax.jit, static_argnames=("size", "count"))
def in_batches(agent, contexts, rewards, size, count):
    """The README's loop for many environments. Returns the regret."""

    def step(state, key):
        rows = jax.random.randint(key, (size,), 0, len(contexts))
        actions = agent.select_batch(key, state, contexts[rows]).action
        paid = rewards[rows, actions]
        return agent.update_batch(state, contexts[rows], actions, paid), jnp.sum(1 - paid)

    return jax.lax.scan(step, agent.init(KEY, contexts[0]), jax.random.split(KEY, count))[1].sum()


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

    def rollout(agent, rounds=10 * ROUNDS, env=env):
        return lambda: nj.rollout(KEY, agent, env, rounds)[1].regret.sum(), rounds

    def batches(agent, size, rounds=16_384):
        return lambda: in_batches(agent, *long, size, rounds // size), rounds // size * size

    def repeated(function, arguments, rows, times=10):
        arguments = functools.cache(arguments)

        def work():
            for _ in range(times):
                jax.block_until_ready(function(*arguments()))

        return work, times * rows

    rng, linear, wide = np.random.default_rng(0), nj.LinUCB(), nj.networks.MLP((100,))
    x, r = jax.device_put((rng.normal(size=(1024, 256)).astype("f"), rng.normal(size=1024).astype("f")))
    columns = nj.envs.Classification(np.tile(contexts[:, :9], 6) + 0.1 * rng.normal(size=(len(labels), 54)), labels, 7)
    same = {"network": wide, "train_steps": 4}  # whose defaults have changed between releases
    large = nj.NeuralUCB(7, covariance="full", train_every=50, **same)  # 100 · 55 + 7 · 101 = 6,207 weights
    kinds = {
        "full": nj.NeuralUCB(7, covariance="full", **same),
        "dual": nj.NeuralUCB(7, covariance="dual", **same),
        "diagonal": nj.NeuralUCB(7, covariance="diagonal", **same),
        "paper": nj.NeuralUCB.paper(20, 2, num_arms=7, train_steps=20, train_every=50),
        "kernel": nj.KernelUCB(7),
        "ucb0": nj.NeuralUCB0(7),
        "ntk": nj.NTKUCB(7, **same),
        "thompson": nj.NeuralTS(7, **same),
        "ensemble": nj.Ensemble(7, **same),
        "blend": nj.Blend((nj.LinUCB(7), nj.NeuralUCB(7, **same))),
    }
    return {
        **{name: rollout(kind, 2 * ROUNDS) for name, kind in kinds.items()},
        **{f"{name} batches": batches(kind, 64, ROUNDS) for name, kind in kinds.items()},
        **{f"auto {size}": batches(auto, size) for size in (4, 32, 512)},
        **{f"auto {size} long": batches(auto, size, 8 * size) for size in (4_096, 40_960)},
        "large full": rollout(large, 200, columns),
        "sherman morrison": repeated(
            sherman_morrison, lambda: (jnp.eye(6_207), jax.random.normal(KEY, (20, 7, 6_207))), 20, times=1
        ),
        "linear block": repeated(
            linear.update_batch, lambda: (linear.init(KEY, x[:1]), x[:, None], jnp.zeros(1024, int), r), 1024
        ),
        "normal equations": repeated(normal_equations, lambda: (jnp.eye(256), x, r), 1024),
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
    print("ready", flush=True)
    for line in sys.stdin:
        (work, count), began = known[line.strip()], time.perf_counter()
        regret = work()
        found = {} if regret is None else {"regret": float(regret)}
        seconds = time.perf_counter() - began
        print(json.dumps(found | {"round": seconds / count, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    serve(works)
