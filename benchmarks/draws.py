"""Plays a suite of tasks that are given as arrays. It uses only public names, so that it runs on another release too.

A suite is a Python file with `SUITE`, a dict from each name to a function, whether the loss is logistic, and the fewest
seeds that say anything. The function takes a seed, and returns the contexts, the expected rewards and the rewards.
"""

import functools
import json
import runpy
import sys

import jax
import numpy as np

import neuralucb_jax as nj


@functools.cache
def suite_in(path):
    return runpy.run_path(str(path))["SUITE"]


@functools.partial(jax.jit, static_argnames="batch")
def in_batches(key, agent, contexts, rewards, batch):
    """Returns the arms that the batch methods play, for as many whole batches as there are."""

    def step(state, drawn):
        key, contexts, rewards = drawn
        actions = agent.select_batch(key, state, contexts).action
        return agent.update_batch(state, contexts, actions, rewards[np.arange(batch), actions]), actions

    count, (first, rest) = len(rewards) // batch, jax.random.split(key)
    drawn = jax.tree.map(lambda x: x[: count * batch].reshape(count, batch, *x.shape[1:]), (contexts, rewards))
    state = agent.init(first, jax.tree.map(lambda x: x[0], contexts))
    return jax.lax.scan(step, state, (jax.random.split(rest, count), *drawn))[1].ravel()


def regrets(path, task, kind, batch, seeds, change=lambda agent: agent):
    """Returns the regret under each seed, in percent of uniform play's."""
    draw, is_logistic, _ = suite_in(path)[task]
    found = []
    for seed in seeds:
        contexts, expected, rewards = draw(seed)
        env, key = nj.envs.Table(contexts, expected, rewards, shuffle=False), jax.random.key(seed)
        has_arm_rows = isinstance(contexts, nj.Candidates) or getattr(contexts, "ndim", 2) == 3
        agent = getattr(nj, kind)(None if has_arm_rows else env.num_arms, loss="logistic" if is_logistic else "squared")
        if batch == 1:
            actions = nj.rollout(key, change(agent), env, len(rewards))[1].actions
        else:
            actions = in_batches(key, change(agent), env.contexts, env.rewards, batch)
        expected = expected[: len(actions)]
        best, played = expected.max(axis=1), expected[np.arange(len(actions)), np.asarray(actions)]
        found.append(float(100 * np.sum(best - played) / np.sum(best - expected.mean(axis=1))))
    return found


if __name__ == "__main__":
    print(json.dumps(regrets(*sys.argv[1:4], int(sys.argv[4]), map(int, sys.argv[5:]))))
