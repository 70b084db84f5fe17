"""Each measurement of `speed`. It runs them one to a process, so that each has its own devices and peak memory."""

import json
import resource
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import neuralucb_jax as nj
from benchmarks import common
from neuralucb_jax.cli.catalog import task_for

KEY = jax.random.key(0)
PEER_ROUNDS = 2000


def timed_in_turn(functions, repeats):
    """Returns each function's best time, its first call's extra time, which is compilation, and its result.

    They take turns, so that a slow spell of the machine falls on all of them.
    """
    times, results = np.zeros((len(functions), 1 + repeats)), {}
    for repeat in range(1 + repeats):
        for index, function in enumerate(functions):
            began = time.perf_counter()
            results[index] = jax.block_until_ready(function())
            times[index, repeat] = time.perf_counter() - began
    return [(min(rest), max(first - min(rest), 0), results[index]) for index, (first, *rest) in enumerate(times)]


def timed(function, repeats=3):
    return timed_in_turn([function], repeats)[0]


def shuttle(folder):
    return task_for(nj.LinUCB(), common.dataset("shuttle", folder))


def rounds_of(env, count):
    """Returns the contexts and the labels that `rollout` meets under KEY."""
    drawn = jax.vmap(env.draw, (None, None, 0))(KEY, env.init(jax.random.split(KEY, 4)[1]), jnp.arange(count))
    return np.asarray(drawn.context), np.asarray(drawn.rewards.argmax(axis=1))


def run_of(agent, env, rounds, seeds, repeats=3):
    if seeds == 1:
        seconds, compiling, trace = timed(lambda: nj.rollout(KEY, agent, env, rounds)[1], repeats)
    else:
        seconds, compiling, trace = timed(lambda: nj.simulate(KEY, agent, env, rounds, seeds), repeats)
    return {"round": seconds / rounds / seeds, "compile": compiling, "regret": float(trace.regret.sum()) / seeds}


def peer_rounds(folder):
    contexts, labels = rounds_of(shuttle(folder), PEER_ROUNDS)
    return {"contexts": contexts.tolist(), "labels": labels.tolist(), "num_arms": 7}


def like_calvera(folder):
    """The same network, inputs, diagonal Z, bonus, batch size and steps."""
    agent = nj.NeuralUCB(network=nj.networks.MLP(activation=jax.nn.relu), covariance="diagonal")
    agent = agent.replace(exploration=0.01, regularization=1e-4)  # its bonus is √(λν gᵀZ⁻¹g)
    env = shuttle(folder).replace(per_arm=True)
    state = nj.rollout(KEY, agent, env, 100)[0]
    contexts = [np.kron(np.eye(7, dtype=np.float32), x) for x in rounds_of(shuttle(folder), 2000)[0]]
    seconds, compiling, _ = timed(lambda: [int(agent.select(KEY, state, x).action) for x in contexts])
    return {**run_of(agent, env, PEER_ROUNDS, 16), "select": seconds / len(contexts), "select compile": compiling}


def linear(folder):
    return run_of(nj.LinUCB(7), shuttle(folder), PEER_ROUNDS, 1, 10)


def product_rate():
    """Returns the floating-point operations per second of a large float32 matrix product."""
    a = jnp.ones((3072, 3072), jnp.float32)
    return 2 * len(a) ** 3 / timed(lambda: jnp.matmul(a, a, precision="highest"))[0]


def dual(folder):
    agent, env, rounds = nj.NeuralUCB(10, covariance="dual"), common.dataset("mnist", folder), 10_000
    run = jax.jit(lambda env: nj.rollout(KEY, agent, env, rounds)[1])
    began = time.perf_counter()
    run = run.lower(env).compile()
    compiled = time.perf_counter()
    regret = float(run(env).regret.sum())
    seconds, peak = time.perf_counter() - compiled, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    floor = 10 * rounds**3 / 3 / product_rate()
    peak *= 1 if sys.platform == "darwin" else 1024
    return {
        "round": seconds / rounds,
        "compile": compiled - began,
        "regret": regret,
        "floor": floor / rounds,
        "peak": peak,
    }


def updates(folder):
    contexts, labels = rounds_of(shuttle(folder), 1000)

    def stepping(agent, stacked):
        update = jax.jit(jax.vmap(agent.update, (0, None, None, None)) if stacked else agent.update, donate_argnums=0)
        init = jax.vmap(agent.init, (0, None)) if stacked else agent.init
        states = [init(jax.random.split(KEY, 8) if stacked else KEY, contexts[0])]

        def run():
            for context, label in zip(contexts, labels, strict=True):
                states[0] = update(states[0], context, label, 1.0)
            return states[0]

        return run

    small, large = (nj.NeuralUCB(7, buffer_size=size) for size in (1000, 500_000))
    runs = {"one": stepping(small, False), "stacked": stepping(small, True), "large": stepping(large, False)}
    return {
        name: {"round": seconds / len(labels) / (8 if name == "stacked" else 1), "compile": compiling}
        for name, (seconds, compiling, _) in zip(runs, timed_in_turn(runs.values(), 5), strict=True)
    }


def contexts(folder):
    rng, agent = np.random.default_rng(0), nj.NeuralUCB()
    offer = nj.Candidates(rng.normal(size=384).astype("f"), rng.normal(size=(500, 16)).astype("f"))
    tiled = np.c_[np.tile(offer.shared, (500, 1)), offer.arms]

    def selecting(context):
        state, context = agent.init(KEY, context), jax.device_put(context)
        return lambda: [int(agent.select(KEY, state, context).action) for _ in range(PEER_ROUNDS)]

    def playing(size):
        ids = rng.choice(rng.choice(size, 200, replace=False), PEER_ROUNDS)
        env = nj.envs.Table(nj.Category(ids, size), np.eye(4)[ids % 4])
        return lambda: nj.rollout(KEY, nj.NeuralUCB(4), env, PEER_ROUNDS)[1]

    runs = {"candidates": selecting(offer), "tiled": selecting(tiled), "large": playing(50_000), "small": playing(500)}
    return {
        name: {"round": seconds / PEER_ROUNDS, "compile": compiling}
        for name, (seconds, compiling, _) in zip(runs, timed_in_turn(runs.values(), 5), strict=True)
    }


def wide(folder):
    def playing(kind, arms, columns):
        rng = np.random.default_rng(0)
        env = nj.envs.Table(rng.normal(size=(PEER_ROUNDS, columns)), rng.random((PEER_ROUNDS, arms)))
        return lambda: nj.rollout(KEY, getattr(nj, kind)(arms), env, PEER_ROUNDS)[1]

    def both(*shape):
        kinds = "Auto", "NeuralUCB"
        each = zip(kinds, timed_in_turn([playing(kind, *shape) for kind in kinds], 2), strict=True)
        return {kind: {"round": seconds / PEER_ROUNDS, "compile": compiling} for kind, (seconds, compiling, _) in each}

    return {f"{arms} arms and {columns} columns": both(arms, columns) for arms, columns in ((10, 784), (200, 768))}


def growth(folder):
    def run(rounds=2000, seeds=4, arms=4):
        return lambda: nj.simulate(KEY, nj.NeuralUCB(), nj.envs.Synthetic("square", num_arms=arms), rounds, seeds)

    runs = {"rounds": run(rounds=20_000), "seeds": run(seeds=40), "arms": run(arms=40)}
    # The base is played ten times over, since a short run can fit between slow spells and a long one cannot.
    base, *timings = timed_in_turn([lambda: [run()() for _ in range(10)], *runs.values()], 3)
    return {name: 10 * seconds / base[0] for name, (seconds, _, _) in zip(runs, timings, strict=True)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]) if len(sys.argv) > 2 else None)))
