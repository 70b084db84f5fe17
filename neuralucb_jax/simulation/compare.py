"""Named agents on named tasks, under the same seeds."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from neuralucb_jax._core.settings import check_count
from neuralucb_jax.simulation.comparison import Comparison
from neuralucb_jax.simulation.rollout import check_players
from neuralucb_jax.simulation.simulate import Runs, play, reporter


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
    """
    for what, named in {"agents": agents, "tasks": tasks}.items():
        if not isinstance(named, Mapping) or not named:
            raise ValueError(f'{what} must be a dict from names to {what}, such as {{"name": ...}}, and not empty.')
    variables = {} if variables is None else variables
    if unknown := set(variables) - set(agents):
        raise ValueError(f"variables must be a dict by the agents' names, but it has the key {unknown.pop()!r}.")
    lengths = num_rounds if isinstance(num_rounds, Mapping) else dict.fromkeys(tasks, num_rounds)
    lengths = {task: check_count(f"num_rounds for {task!r}", lengths.get(task)) for task in tasks}
    # A mistake in the last pair should not wait for all the others to be played.
    players = {(task, name): _players(agents[name], tasks[task], name, task) for task in tasks for name in agents}
    runs: dict[str, dict[str, Runs]] = {task: {} for task in tasks}
    with reporter(progress) as report:
        for done, ((task, name), pair) in enumerate(players.items()):

            def report_share(share: float, done: int = done) -> None:
                report((done + share) / len(players))

            options: Any = report_share, checkpoint, variables.get(name), keep_predictions, keep_states
            runs[task][name] = play(key, *pair, lengths[task], num_seeds, None, *options)

    def each(field: str) -> dict[str, dict[str, Any]]:
        return {task: {name: getattr(run, field) for name, run in row.items()} for task, row in runs.items()}

    return Comparison(
        each("trace"), each("states") if keep_states else None, each("predictions") if keep_predictions else None
    )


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
