"""`neuralucb evaluate`, which compares agents on logs."""

import functools
import json
import sys
from typing import Any

import jax

import neuralucb_jax as nj
from neuralucb_jax._core.text import warnings_of
from neuralucb_jax.cli import catalog, flags, report
from neuralucb_jax.offline.estimators import mean_of
from neuralucb_jax.offline.evaluation import ESTIMATED, METHODS, Evaluation
from neuralucb_jax.tables.datasets import Logs, read_logs


def evaluate(
    logs: flags.Logs,
    action: flags.Action = None,
    reward: flags.Reward = None,
    propensity: flags.Propensity = None,
    agents: flags.Agents = flags.DEFAULT_AGENTS,
    seed: flags.Seed = 0,
    drop: flags.Drop = None,
    keep: flags.Keep = None,
    categorical: flags.Categorical = None,
    missing: flags.Missing = None,
    as_json: flags.Json = False,
) -> None:
    """Estimate the agents' mean reward from another policy's logs.

    For replay, an agent starts untrained and learns over all the rows. For the other methods, it is warm-started on the first half and held fixed on the second.
    """  # noqa: E501
    names = catalog.agent_names(agents)
    named = {"action": action, "reward": reward, "propensity": propensity}
    data = read_logs(logs, named, drop or [], categorical or [], missing or None, keep or [])
    print(data.summary, file=sys.stderr)
    paid = data.rewards[len(data.rewards) // 2 :]  # the rows on which the fixed agents are judged
    results = {
        "rows": len(data.actions),
        "arms": int(data.actions.max()) + 1,
        "features": data.contexts.shape[1],
        **report.source_of_propensities(data.propensities is not None),
        "logged": report.numbers(nj.offline.Estimate(*mean_of(paid), len(paid))),
        "agents": {name: _estimates(name, data, jax.random.key(seed)) for name in names},
    }
    if data.propensities is None and as_json:
        print(ESTIMATED, file=sys.stderr)
    print(json.dumps(results, indent=2) if as_json else report.estimate_table(results))


def _estimates(name: str, data: Logs, key: jax.Array) -> dict[str, Any]:
    agent, half = catalog.AGENTS[name](int(data.actions.max()) + 1), len(data.actions) // 2
    catalog.check_rewards(name, agent, data.rewards)
    columns = catalog.features_for(agent, data.contexts), data.actions, data.rewards, data.propensities
    cold = agent.init(key, columns[0][0])
    warm = nj.offline.warm_start(agent, cold, *(column[:half] for column in columns[:3]))
    contexts, actions, rewards, propensities = jax.tree.map(lambda column: column[half:], columns)
    fixed = Evaluation(agent, warm, contexts, actions, rewards, propensities, key=key)
    learning = Evaluation(agent, cold, *columns, key=key)
    with warnings_of(name, functools.partial(print, file=sys.stderr)):
        return {m: report.numbers((learning if m == "replay" else fixed).estimate(m)) for m in METHODS}
