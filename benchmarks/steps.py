"""Counts what decides a program's speed on an accelerator, from its jaxpr, which needs no accelerator.

A GPU is slow at small steps that must run in turn, and it waits for the host at each test of a loop of unknown length.
"""

import jax
import numpy as np

import neuralucb_jax as nj

KEY, ROUNDS, ROWS = jax.random.key(0), 250, 4096


def counts(program):
    """Returns a jaxpr's turns of scans, operations and tests, if no loop of unknown length makes a turn."""
    total = np.zeros(3, int)
    for step in program.eqns:
        inner = [value for value in step.params.values() if hasattr(value, "eqns")]
        if step.params.get("branches_platforms"):  # the compiler keeps the last branch, unless it is for a CPU
            total += counts(step.params["branches"][-1])
        elif step.primitive.name in ("while", "cond"):
            total += (0, 1, 1)
        elif step.primitive.name == "scan":
            total += step.params["length"] * np.add(counts(inner[0]), (1, 0, 0))
        else:
            total += counts(inner[0]) if inner else (0, 1, 0)
    return total


def of_rollout(agent, env):
    """Counts one block of rounds."""
    program = jax.make_jaxpr(lambda env: nj.rollout(KEY, agent, env, ROUNDS))(env).eqns[-1]
    (blocks,) = (step for step in program.params["jaxpr"].eqns if step.primitive.name == "while")
    return counts(blocks.params["body_jaxpr"]) / ROUNDS


def of_batch(agent, env):
    def step(state, x):
        return agent.update_batch(state, x, agent.select_batch(KEY, state, x).action, x[:, 0])

    x = jax.ShapeDtypeStruct((ROWS, *env.features.shape[1:]), np.float32)
    return counts(jax.make_jaxpr(step)(jax.eval_shape(agent.init, KEY, env.features[0]), x)) / ROWS


def measure(env):
    """Yields each program's name with its figures."""
    agents = {name: getattr(nj, name)(env.num_arms) for name in ("LinUCB", "NeuralUCB", "Auto")}
    agents |= {f"{form} Z": nj.NeuralUCB(env.num_arms, covariance=form) for form in ("full", "dual")}
    for name, agent in agents.items():
        for work, count in {"a rollout": of_rollout, f"{ROWS:,} rows": of_batch}.items():
            names = "steps in turn a row", "operations a row", "host tests a row"
            yield f"{name}, {work}", dict(zip(names, count(agent, env).tolist(), strict=True))
