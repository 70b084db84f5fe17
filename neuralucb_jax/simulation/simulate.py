"""Many seeds and settings at once."""

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core.discount import may_discount
from neuralucb_jax._core.machine import check_fits, host_memory, require
from neuralucb_jax._core.settings import check_count, check_key
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.agents.scan import Options
from neuralucb_jax.simulation import devices
from neuralucb_jax.simulation.resume import Journal
from neuralucb_jax.simulation.rollout import Predictions, Trace, batch_within, blank_outcome, check_players, first_state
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
    batch: int = 1,
) -> Trace:
    """Runs `rollout` for each of `jax.random.split(key, num_seeds)` and each point of a grid, on all devices and cores.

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
        batch: as for `rollout`, the rounds that are decided before any of their rewards come.

    Returns:
        A trace of NumPy arrays [*sweep, seeds, rounds].
    """
    with reporter(progress) as report:
        runs = play(key, agent, env, num_rounds, num_seeds, sweep, report, checkpoint, variables, batch)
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
    batch: int,
    records: bool = False,
    keeps_states: bool = False,
    subject: str = "The agent",
) -> Runs:
    """Does `simulate`, and may keep the predictions and the final states too. A warning names the `subject`."""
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
        options = Options(may_discount(agents), records, batch_within(batch, num_rounds))
        runs, failed = _play_all(seeds, agents, env, variables, runs, num_bytes(state), options, folder, report)
    if failed:
        problem = f"had trainings that diverged and were undone, in {failed:,} of {num_runs:,} runs"
        warnings.warn(f"{subject} {problem}. Lower its learning rate.", stacklevel=3)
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
    options: Options,
    folder: str | os.PathLike[str] | None,
    report: Callable[[float], None],
) -> tuple[Runs, int]:
    """Fills `runs`, a chunk of rounds at a time, and counts those in which a training diverged.

    One program plays a group of runs, and each thread has a group.
    """
    num_runs, num_rounds = runs.trace.actions.shape
    mesh = devices.mesh_for(num_runs)
    width = devices.group_width(mesh, num_runs, state_bytes)
    env, variables = devices.place(mesh, (env, variables), by_run=False)

    def group(first: int) -> tuple[Array, Any]:
        members = np.minimum(first + np.arange(width), num_runs - 1)  # a short group repeats its last run
        chosen = seeds[members % len(seeds)], jax.tree.map(lambda x: x[members // len(seeds)], agents)
        return devices.place(mesh, chosen, by_run=True)

    first, start, journal, zero = 0, 0, None, np.int32(0)
    while True:  # only the compiler knows what the temporaries take
        states = [devices.first_states(mesh, *(members := group(0)), env, variables)]
        playing = devices.play_chunk.lower(mesh, *members, states[0], env, zero, zero, options)
        if (fitting := devices.fitting_width(mesh, width, program := playing.compile())) == width:
            break
        width = fitting
    if folder is not None:
        starting = devices.first_states.lower(mesh, *members, env, variables)
        sizes_asked = np.array([num_rounds, runs.states is None])
        journal = Journal(folder, [starting, playing], (seeds, agents, env, variables, sizes_asked))
        if finished := journal.read_done(runs):
            return finished, 0
        if saved := journal.read_partial(states[0], runs):
            first, start, states, runs = *saved[:2], devices.place(mesh, saved[2], by_run=True), saved[3]

    def play_chunk(start: int, count: int, first: int, members: Any, states: Any) -> Any:
        """It only runs a compiled program, since a thread does not share its caller's settings of JAX."""
        states, chunk = program(*members, states, env, np.int32(start), np.int32(count))
        _fill(runs[:2], jax.tree.map(lambda x: x[:, :count], devices.gather(chunk)), first, slice(start, start + count))
        return states

    num_threads, failed = devices.num_threads(mesh, program), 0
    with ThreadPoolExecutor(num_threads) as pool:
        while firsts := range(first, num_runs, width)[: len(states) if start else num_threads]:
            groups, last = list(map(group, firsts)), min(firsts[-1] + width, num_runs)
            states += [devices.first_states(mesh, *members, env, variables) for members in groups[len(states) :]]
            while start < num_rounds:
                count = min(devices.chunk_size(options), num_rounds - start)
                each = functools.partial(play_chunk, start, count), firsts, groups, states
                states, start = list(pool.map(*each) if len(groups) > 1 else map(*each)), start + count
                if journal and journal.is_due:
                    journal.write_partial(first, start, states, runs)
                report((first + (last - first) * start / num_rounds) / num_runs)
            for place, own in zip(firsts, states, strict=True):
                if hasattr(own, "num_diverged"):
                    failed += int(np.count_nonzero(devices.gather(own.num_diverged)[: num_runs - place]))
                if runs.states is not None:
                    _fill(runs.states, devices.gather(devices.keys_as_data(own)), place, ...)
            first, start, states = last, 0, []
    if journal:
        journal.write_done(runs)
    return runs, failed


def _fill(results: Any, group: Any, first: int, rounds: Any) -> None:
    for whole, new in zip(jax.tree.leaves(results), jax.tree.leaves(group), strict=True):
        whole[first : first + len(new), rounds] = new[: len(whole) - first]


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
