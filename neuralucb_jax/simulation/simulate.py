"""Many seeds and settings at once."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.discount import may_discount
from neuralucb_jax._core.machine import check_fits, host_memory, require
from neuralucb_jax._core.settings import check_count, check_key
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.simulation import devices
from neuralucb_jax.simulation.resume import Journal
from neuralucb_jax.simulation.rollout import Options, Predictions, Trace, blank_outcome, check_players, first_state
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
    with reporter(progress) as report:
        runs = play(key, agent, env, num_rounds, num_seeds, sweep, report, checkpoint, variables)
    return runs.trace


class Runs(NamedTuple):
    """NumPy arrays whose first axes are over the runs."""

    trace: Trace
    predictions: Predictions | None
    states: Any


def play(
    key: Array,
    agent: Any,
    env: Any,
    num_rounds: int,
    num_seeds: int,
    sweep: Mapping[str, Any] | None,
    report: Callable[[float], None],
    folder: str | os.PathLike[str] | None,
    variables: Any,
    records: bool = False,
    keeps_states: bool = False,
) -> Runs:
    """Does `simulate`, and may keep the predictions and the final states too."""
    check_key(key)
    check_players(agent, env)
    check_count("num_rounds", num_rounds, most=2**31 - 1)
    with jax.set_mesh(None):  # it has a mesh of its own, over all devices
        key, agent, env, variables = devices.off_mesh((key, agent, env, variables))
        seeds = jax.random.split(key, check_count("num_seeds", num_seeds))
        agents, grid = stack_agents(agent, sweep or {})
        state = jax.eval_shape(first_state, key, agent, env, variables)
        outcome = jax.eval_shape(lambda key, env: blank_outcome(key, env, records), key, env)
        num_runs, kept = (
            math.prod(grid) * num_seeds,
            jax.eval_shape(devices.keys_as_data, state) if keeps_states else None,
        )
        size = num_runs * (num_rounds * num_bytes(outcome) + num_bytes(kept))
        check_fits(size, "The results need {size}", "Ask for fewer seeds or rounds in one call.", host_memory())
        trace, predictions = _zeros(outcome, num_runs, num_rounds)
        runs = Runs(trace, predictions, _zeros(kept, num_runs))
        runs = _play_all(seeds, agents, env, variables, runs, num_bytes(state), folder, report)
    runs = jax.tree.map(lambda x: x.reshape(*grid, num_seeds, *x.shape[1:]), runs)
    return runs._replace(states=devices.data_as_keys(runs.states, state)) if keeps_states else runs


def _zeros(tree: Any, *leading: int) -> Any:
    return jax.tree.map(lambda x: np.zeros((*leading, *x.shape), x.dtype), tree)


def _play_all(
    seeds: Array,
    agents: Any,
    env: Any,
    variables: Any,
    runs: Runs,
    state_bytes: int,
    folder: str | os.PathLike[str] | None,
    report: Callable[[float], None],
) -> Runs:
    """Fills `runs`, a batch of them at a time and a chunk of rounds at a time."""
    num_runs, num_rounds = runs.trace.actions.shape
    mesh = devices.mesh_for(num_runs)
    width = devices.batch_width(mesh, num_runs, state_bytes)
    env, variables = devices.place(mesh, (env, variables), by_run=False)

    def batch(first: int) -> tuple[Array, Any]:
        members = np.minimum(first + np.arange(width), num_runs - 1)  # a short batch repeats its last run
        chosen = seeds[members % len(seeds)], jax.tree.map(lambda x: x[members // len(seeds)], agents)
        return devices.place(mesh, chosen, by_run=True)

    first, start, journal, zero = 0, 0, None, np.int32(0)
    options = Options(may_discount(agents), runs.predictions is not None)
    while True:  # only the compiler knows what the temporaries take
        members = batch(0)
        states = devices.first_states(mesh, *members, env, variables)
        playing = devices.play_chunk.lower(mesh, *members, states, env, zero, zero, options)
        if (fitting := devices.fitting_width(mesh, width, playing.compile())) == width:
            break
        width = fitting
    if folder is not None:
        starting = devices.first_states.lower(mesh, *members, env, variables)
        sizes_asked = np.array([num_rounds, runs.states is None])
        journal = Journal(folder, [starting, playing], (seeds, agents, env, variables, sizes_asked))
        if finished := journal.read("done", runs):
            return finished
        if saved := journal.read("partial", (np.zeros(2, np.int64), states, runs)):
            (first, start), states, runs = map(int, saved[0]), devices.place(mesh, saved[1], by_run=True), saved[2]
    while first < num_runs:
        members, real = batch(first), min(width, num_runs - first)
        states = devices.first_states(mesh, *members, env, variables) if states is None else states
        while start < num_rounds:
            count = min(sizes.ROUNDS_IN_CHUNK, num_rounds - start)
            states, chunk = devices.play_chunk(mesh, *members, states, env, np.int32(start), np.int32(count), options)
            for whole, new in zip(jax.tree.leaves(runs[:2]), jax.tree.leaves(devices.gather(chunk)), strict=True):
                whole[first : first + real, start : start + count] = new[:real, :count]
            start += count
            if journal and journal.is_due:
                journal.write("partial", (np.array([first, start], np.int64), states, runs))
            report((first + real * start / num_rounds) / num_runs)
        if runs.states is not None:
            final = jax.tree.leaves(devices.gather(devices.keys_as_data(states)))
            for whole, new in zip(jax.tree.leaves(runs.states), final, strict=True):
                whole[first : first + real] = new[:real]
        first, start, states = first + width, 0, None
    if journal:
        journal.write("done", runs)
        journal.keep_only("done")
    return runs


@contextlib.contextmanager
def reporter(progress: bool | Callable[[float], None]) -> Iterator[Callable[[float], None]]:
    """Gives the function that is told the share done."""
    if progress is not True:
        yield progress or (lambda share: None)
        return
    console = require("rich.console", "cli").Console(stderr=True)
    with require("rich.progress", "cli").Progress(console=console, transient=True) as bar:
        task = bar.add_task("Simulating", total=1)
        yield lambda share: bar.update(task, completed=share)
