"""`neuralucb evaluate`, which judges a saved policy on logs, or compares agents on them."""

import enum
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from neuralucb_jax._core.settings import picked
from neuralucb_jax.cli import catalog, flags, page
from neuralucb_jax.cli.outputs import check_page, say
from neuralucb_jax.logs.roles import LogOptions
from neuralucb_jax.offline.evaluation import ESTIMATED
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.budget import with_budget
from neuralucb_jax.policy.opening import first_log, later_log
from neuralucb_jax.policy.snapshot import Design
from neuralucb_jax.reports import summaries
from neuralucb_jax.reports.decision import Tolerance
from neuralucb_jax.reports.results import agents_results
from neuralucb_jax.reports.trials import evaluated


class Gate(enum.StrEnum):
    """What a policy must be for the exit status 0."""

    BETTER = "better"
    NOT_WORSE = "not-worse"


def evaluate(
    logs: flags.Logs,
    policy: Annotated[Path | None, typer.Option(help="A saved policy to judge. It is not changed.")] = None,
    against: Annotated[Path | None, typer.Option(help="Another one. By default the logging policy.")] = None,
    gate: Annotated[
        Gate | None, typer.Option(help="Exit with the status 1 unless the policy is this, and within any budget.")
    ] = None,
    margin: Annotated[
        float | None, typer.Option(help="The share of the other's value that not-worse may lose. By default 0.05.")
    ] = None,
    looks: Annotated[
        int | None, typer.Option(min=1, help="How often at most not-worse tests this policy as the logs grow.")
    ] = None,
    budget: flags.Budget = None,
    html: flags.Html = None,
    agents: Annotated[str | None, typer.Option(help=f"Without --policy, the agents to compare. {flags.AGENTS}")] = None,
    action: flags.Action = None,
    reward: flags.Reward = None,
    propensity: flags.Propensity = None,
    minimize: flags.Minimize = None,
    default_reward: flags.DefaultReward = None,
    rewards: flags.Rewards = None,
    key: flags.Key = None,
    combine: flags.Combine = None,
    wait: flags.Wait = None,
    unit: flags.Unit = None,
    weight: flags.Weight = None,
    available: flags.Available = None,
    time: flags.Time = None,
    cost: flags.Cost = None,
    arm_features: flags.ArmFeatures = None,
    drop: flags.Drop = None,
    keep: flags.Keep = None,
    categorical: flags.Categorical = None,
    numeric: flags.Numeric = None,
    missing: flags.Missing = None,
    encoding: flags.Encoding = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
) -> None:
    """Say whether a saved policy is better than another, or estimate agents' mean rewards from logs.

    Without --policy, each agent is tried as fit tries a policy. For replay, it starts untrained and learns as it goes.
    """
    options, design = (
        picked(LogOptions, locals()),
        picked(Design, locals())._replace(missing=missing or None, agent=None),
    )
    others: dict[str, Any] = {
        "--against": against,
        "--gate": gate,
        "--budget": budget,
        "--margin": margin,
        "--looks": looks,
    }
    if policy:
        others = {"--agents": agents, "--arm-features": arm_features, "--categorical": categorical}
        others |= {"--numeric": numeric, "--missing": missing}
    if given := [flag for flag, value in others.items() if value not in (None, [])]:
        raise ValueError(f"{given[0]} {'has no effect on a saved policy' if policy else 'needs --policy'}.")
    check_page(html, [policy, against])
    if policy:
        tolerance = Tolerance(Tolerance().margin if margin is None else margin, looks or 1).checked()
        snapshots = [storage.load(path, seed=seed) for path in (policy, against) if path]
        snapshots[0] = snapshots[0] if budget is None else with_budget(snapshots[0], budget)
        with later_log(logs, options, *snapshots) as log:
            say(f"Found {log}.")
            results = evaluated(log, snapshots[0], snapshots[1] if against else None, tolerance)
        summary = summaries.of_policy(results, against.name if against else "the logging policy")
    else:
        named = {name: catalog.AGENTS[name](None) for name in catalog.agent_names(agents or flags.DEFAULT_AGENTS)}
        with first_log(logs, options, design) as log:
            outcomes = log.feedback(log.sample).rewards
            for name, agent in named.items():
                catalog.check_rewards(name, agent, np.abs(outcomes) if log.options.minimize else outcomes)
            results = agents_results(named, log, design, say)
        summary = summaries.of_agents(results)
    if "propensities" in results and as_json:
        say(ESTIMATED)
    print(json.dumps(results, indent=2) if as_json else summaries.as_text(summary))
    if html:
        page.write(html, f"{policy.name if policy else 'Agents'} on {Path(logs).name}", summary)
    if gate:
        is_good = results["not_worse"] if gate is Gate.NOT_WORSE else results["verdict"] == "better"
        passes = is_good and not results.get("over_budget")
        say(f"The policy {'passes' if passes else 'does not pass'} the gate {gate.value}.")
        raise typer.Exit(0 if passes else 1)
