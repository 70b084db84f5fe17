"""Named agents on named tasks, under the same seeds."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from neuralucb_jax._core.settings import check_count, check_key
from neuralucb_jax.simulation.comparison import Comparison
from neuralucb_jax.simulation.rollout import check_players
from neuralucb_jax.simulation.simulate import Runs, play, reporter
from neuralucb_jax.simulation.sweep import at_point, grid_points

TUNING_SEEDS = 2**31 - 1  # folded into the key. `split` gives no reported seed this number


def compare(
    key: Array,
    agents: Mapping[str, Any],
    tasks: Mapping[str, Any],
    num_rounds: int | Mapping[str, int],
    num_seeds: int = 8,
    *,
    keep_states: bool = False,
    keep_predictions: bool = False,
    progress: bool | Callable[[float], None] = False,
    checkpoint: str | os.PathLike[str] | None = None,
    variables: Mapping[str, Any] | None = None,
    batch: int = 1,
    sweep: Mapping[str, Mapping[str, Any]] | None = None,
) -> Comparison:
    """Runs `simulate` for each agent on each task, so that all agents meet the same rounds.

    Each pair is a program of its own, so the agents may differ in anything, such as a network's width.

    Args:
        key: the seed of the seeds.
        agents: by name. In place of an agent, give a function from the environment to one, since tasks differ in their
            arms. Where the context has a row for each arm, the agent must have no `num_arms`. The function may also
            return a tuple of the agent and that environment with other contexts. A name may hold mathematics between
            dollar signs, for the plots and the LaTeX table.
        tasks: environments by name.
        num_rounds: the rounds in each run, or those of each task by name.
        num_seeds: the runs of each agent on each task.
        keep_states: keeps each run's final state.
        keep_predictions: keeps every arm's mean and bonus in every round.
        progress: as for `simulate`.
        checkpoint: a folder for the progress so far. A later call goes on where this one stopped, and does not repeat
            the pairs that it finds finished there.
        variables: a pretrained network's, under the name of each agent that starts from them.
        batch: as for `rollout`, the rounds that are decided before any of their rewards come.
        sweep: a grid as `simulate` takes it, under the name of each agent to tune. On each task the point with the
            least regret over `num_seeds` other seeds is chosen, so the reported regret is not flattered by the choice.
    """
    check_key(key)
    for what, named in {"agents": agents, "tasks": tasks}.items():
        if not isinstance(named, Mapping) or not named:
            raise ValueError(f'{what} must be a dict from names to {what}, such as {{"name": ...}}, and not empty.')
    variables, sweep = variables or {}, sweep or {}
    for what, given in {"variables": variables, "sweep": sweep}.items():
        if unknown := set(given) - set(agents):
            raise ValueError(f"{what} must be a dict by the agents' names, but it has the key {unknown.pop()!r}.")
    lengths = num_rounds if isinstance(num_rounds, Mapping) else dict.fromkeys(tasks, num_rounds)
    lengths = {task: check_count(f"num_rounds for {task!r}", lengths.get(task)) for task in tasks}
    # A mistake in the last pair should not wait for all the others to be played.
    players = {(task, name): _players(agents[name], tasks[task], name, task) for task in tasks for name in agents}
    for (_, name), (agent, _) in players.items():
        for point in grid_points(sweep.get(name, {})):
            at_point(agent, point)
    runs: dict[str, dict[str, Runs]] = {task: {} for task in tasks}
    chosen: dict[str, dict[str, dict[str, Any]]] = {task: {} for task in tasks}
    done, total = 0, len(tasks) * (len(agents) + len(sweep))
    with reporter(progress) as report:

        def played(key: Array, agent: Any, env: Any, task: str, name: str, grid: Any = None) -> Runs:
            nonlocal done
            options = lambda share: report((done + share) / total), checkpoint, variables.get(name), batch
            keeps = (keep_predictions, keep_states) if grid is None else (False, False)
            subject = f"On {task!r}, {'the grid of ' * bool(grid)}{name!r}"
            found, done = play(key, agent, env, lengths[task], num_seeds, grid, *options, *keeps, subject), done + 1
            return found

        for (task, name), (agent, env) in players.items():
            if name in sweep:
                tried = played(jax.random.fold_in(key, TUNING_SEEDS), agent, env, task, name, sweep[name])
                regrets = np.nan_to_num(tried.trace.regret.sum(axis=(-2, -1), dtype=float), nan=np.inf)
                chosen[task][name] = grid_points(sweep[name])[np.argmin(regrets)]
                agent = at_point(agent, chosen[task][name])
            runs[task][name] = played(key, agent, env, task, name)

    def each(field: str) -> dict[str, dict[str, Any]]:
        return {task: {name: getattr(run, field) for name, run in row.items()} for task, row in runs.items()}

    kept = each("states") if keep_states else None, each("predictions") if keep_predictions else None
    return Comparison(each("trace"), *kept, chosen if sweep else None)


def _players(agent: Any, env: Any, name: str, task: str) -> tuple[Any, Any]:
    if isinstance(agent, type):
        raise ValueError(
            f"The agent {name!r} is a class. Pass an instance, or lambda env: {agent.__name__}(env.num_arms)."
        )
    built = agent(env) if callable(agent) and not hasattr(agent, "select") else agent
    agent, env = built if type(built) is tuple else (built, env)
    try:
        check_players(agent, env)
    except ValueError as error:
        raise ValueError(f"{name!r} cannot play {task!r}. {error}") from error
    return agent, env
