"""Many seeds and settings at once."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.machine import require
from neuralucb_jax._core.settings import check_count, check_key
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.agents.blocks import may_discount
from neuralucb_jax.simulation import devices
from neuralucb_jax.simulation.resume import Journal
from neuralucb_jax.simulation.rollout import Trace, blank_trace, check_players, first_state
from neuralucb_jax.simulation.sweep import stack_agents


def simulate(
    key: Array,
    agent: Any,
    env: Any,
    num_rounds: int,
    num_seeds: int = 1,
    *,
    sweep: Mapping[str, Any] | None = None,
    progress: bool | Callable[[float], None] = False,
    checkpoint: str | os.PathLike[str] | None = None,
    variables: Any = None,
) -> Trace:
    """Runs `rollout` for each of `jax.random.split(key, num_seeds)` and each point of a grid, on all devices.

    Args:
        key: the seed of the seeds.
        agent: any pytree with `init`, `select` and `update`.
        env: any pytree with `init` and `draw`.
        num_rounds: the rounds in each run.
        num_seeds: the runs at each point of the grid.
        sweep: values for numeric settings, such as {"exploration": [0.1, 1], "rule.epsilon": [0, 0.1]}.
        progress: True for a bar on stderr, which needs the "cli" extra,
            or a function to call with the share done, between chunks.
        checkpoint: a folder for the progress so far. The same call then goes on where it stopped.
        variables: a pretrained network's, for each run's `agent.init`.

    Returns:
        A trace of NumPy arrays [*sweep, seeds, rounds].
    """
    check_key(key)
    check_players(agent, env)
    check_count("num_rounds", num_rounds, most=2**31 - 1)
    with jax.set_mesh(None), _reporter(progress) as report:  # it has a mesh of its own, over all devices
        key, agent, env, variables = devices.off_mesh((key, agent, env, variables))
        seeds = jax.random.split(key, check_count("num_seeds", num_seeds))
        agents, grid = stack_agents(agent, sweep or {})
        shape, blank = (math.prod(grid) * num_seeds, num_rounds), jax.eval_shape(blank_trace, key, env)
        trace = jax.tree.map(lambda x: np.zeros(shape, x.dtype), blank)
        state_bytes = num_bytes(jax.eval_shape(first_state, key, agent, env, variables))
        trace = _play_all(seeds, agents, env, variables, trace, state_bytes, checkpoint, report)
    return jax.tree.map(lambda x: x.reshape(*grid, num_seeds, num_rounds), trace)


def _play_all(
    seeds: Array,
    agents: Any,
    env: Any,
    variables: Any,
    trace: Trace,
    state_bytes: int,
    folder: str | os.PathLike[str] | None,
    report: Callable[[float], None],
) -> Trace:
    """Fills `trace` [runs, rounds], a batch of runs at a time and a chunk of rounds at a time."""
    (num_runs, num_rounds), mesh = trace.actions.shape, devices.all_devices()
    width = devices.batch_width(mesh, num_runs, state_bytes)
    env, variables = devices.place(mesh, (env, variables), by_run=False)

    def batch(first: int) -> tuple[Array, Any]:
        runs = np.minimum(first + np.arange(width), num_runs - 1)  # a short batch repeats its last run
        chosen = seeds[runs % len(seeds)], jax.tree.map(lambda x: x[runs // len(seeds)], agents)
        return devices.place(mesh, chosen, by_run=True)

    first, start, states, journal, discounts = 0, 0, None, None, may_discount(agents)
    if folder is not None:
        runs = batch(0)
        states = devices.first_states(mesh, *runs, env, variables)
        starting = devices.first_states.lower(mesh, *runs, env, variables)
        playing = devices.play_chunk.lower(mesh, *runs, states, env, np.int32(0), np.int32(0), discounts)
        journal = Journal(folder, [starting, playing], (seeds, agents, env, variables, np.int64(num_rounds)))
        if finished := journal.read("done", trace):
            return finished
        if saved := journal.read("partial", (np.zeros(2, np.int64), states, trace)):
            (first, start), states, trace = map(int, saved[0]), devices.place(mesh, saved[1], by_run=True), saved[2]
    while first < num_runs:
        runs, real = batch(first), min(width, num_runs - first)
        states = devices.first_states(mesh, *runs, env, variables) if states is None else states
        while start < num_rounds:
            count = min(sizes.ROUNDS_IN_CHUNK, num_rounds - start)
            states, chunk = devices.play_chunk(mesh, *runs, states, env, np.int32(start), np.int32(count), discounts)
            for whole, new in zip(trace, devices.gather(chunk), strict=True):
                whole[first : first + real, start : start + count] = new[:real, :count]
            start += count
            if journal and journal.is_due:
                journal.write("partial", (np.array([first, start], np.int64), states, trace))
            report((first + real * start / num_rounds) / num_runs)
        first, start, states = first + width, 0, None
    if journal:
        journal.write("done", trace)
        journal.keep_only("done")
    return trace


@contextlib.contextmanager
def _reporter(progress: bool | Callable[[float], None]) -> Iterator[Callable[[float], None]]:
    if progress is not True:
        yield progress or (lambda share: None)
        return
    console = require("rich.console", "cli").Console(stderr=True)
    with require("rich.progress", "cli").Progress(console=console, transient=True) as bar:
        task = bar.add_task("Simulating", total=1)
        yield lambda share: bar.update(task, completed=share)
