"""`neuralucb fit`, which makes a policy from logs."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import pyarrow as pa
import typer

from neuralucb_jax._core import sizes
from neuralucb_jax._core.settings import picked
from neuralucb_jax.cli import catalog, flags, page
from neuralucb_jax.cli.outputs import check_page, reserved, say
from neuralucb_jax.logs.arms import names_in_log
from neuralucb_jax.logs.fields import Bag, Number, Vector, Vocabulary
from neuralucb_jax.logs.roles import LogOptions
from neuralucb_jax.logs.schema import described
from neuralucb_jax.logs.stream import Log
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.agents import needs_unit_rewards
from neuralucb_jax.policy.budget import with_budget
from neuralucb_jax.policy.fit import fitted
from neuralucb_jax.policy.opening import first_log, later_log, untrained
from neuralucb_jax.policy.preparing import prepared
from neuralucb_jax.policy.servers import check_can_serve
from neuralucb_jax.policy.snapshot import Design, Snapshot
from neuralucb_jax.reports import summaries
from neuralucb_jax.reports.results import fit_results
from neuralucb_jax.tables.several import files_in
from neuralucb_jax.tables.words import missing_words, spelling


def fit(
    logs: flags.Logs,
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The policy's file. By default that of --resume.")
    ] = None,
    resume: Annotated[Path | None, typer.Option(help="A policy that is to learn from these logs too.")] = None,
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
    budget: flags.Budget = None,
    arm_features: flags.ArmFeatures = None,
    drop: flags.Drop = None,
    keep: flags.Keep = None,
    categorical: flags.Categorical = None,
    numeric: flags.Numeric = None,
    missing: flags.Missing = None,
    encoding: flags.Encoding = None,
    capacity: Annotated[
        int | None,
        typer.Option(min=3, help="About how many values a text column can tell apart. By default twice the logs'."),
    ] = None,
    agent: Annotated[str | None, typer.Option(help=f"By default auto. From: {', '.join(catalog.AGENTS)}.")] = None,
    loss: Annotated[
        str | None, typer.Option(help="squared or logistic. By default logistic if all rewards are 0 or 1.")
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(min=0, max=1, help="The share of choices made at random. By default 0.05.")
    ] = None,
    discount: Annotated[
        float | None, typer.Option(help="What each row leaves of the older ones. By default chosen from the logs.")
    ] = None,
    add_arm: Annotated[
        list[str] | None, typer.Option(metavar="ARM", help="An arm to add, though the logs lack it. May be repeated.")
    ] = None,
    drop_arm: Annotated[
        list[str] | None, typer.Option(metavar="ARM", help="An arm to take away. May be repeated.")
    ] = None,
    seed: flags.OtherSeed = None,
    serving_out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a file for servers, which holds no row.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", metavar=" ", help="Replace a policy that is at --out.")] = False,
    again: Annotated[bool, typer.Option("--again", metavar=" ", help="Learn logs that were learned before.")] = False,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Make a policy from logs, and say what it is worth.

    A trial policy is judged on some of the newest rows, and learns from the rest. The saved one learns from them all.
    """
    if (out := out or resume) is None:
        raise ValueError("Say where the policy goes, as in --out policy.npz.")
    options, design = picked(LogOptions, locals()), picked(Design, locals())
    design = design._replace(missing=missing or None, agent=agent and catalog.AGENTS[catalog.agent_name(agent)])
    _spare_memory(logs)
    check_page(html, [out, serving_out, resume])
    with reserved(out, serving_out, logs, resume, force):
        say(f"Reading {Path(logs).name}")
        with _opened(logs, options, design, resume) as (log, before, notes):
            arm_fields = before.arms.encoder.fields if before.arms.encoder else ()
            found = str(log), *described(before.encoder.fields), *described(arm_fields, "the arms' "), *notes
            say(f"Found {'; '.join(found)}.")
            if serving_out:
                check_can_serve(before)
            if add_arm and before.arms.encoder:
                raise ValueError(
                    "this policy's arms have features, so add one with `Policy.add_arms`, or offer it with them."
                )
            are_text = any(isinstance(name, str) for name in before.arms.names.values())
            added = [name.strip() for name in add_arm or []] if are_text else names_in_log(add_arm or [])
            plan = prepared(before.with_discount(discount), log, again, drop_arm or [], budget, added)
        del log  # its sample is large
        pa.default_memory_pool().release_unused()
        say("Learning from all the rows")
        snapshot = fitted(plan, say)
        snapshot = snapshot if budget is None else with_budget(snapshot, budget)
        say("Judging a trial policy on held-out rows")
        results = fit_results(plan, before, snapshot)
        storage.save(out, snapshot)
        if serving_out:
            storage.save(serving_out, snapshot, serving_only=True)
    print(json.dumps(results, indent=2) if as_json else summaries.as_text(summaries.of_fit(results)))
    if html:
        page.write(html, f"The policy from {Path(logs).name}", summaries.of_fit(results))
    say(f"Wrote {' and '.join(map(str, filter(None, (out, serving_out, html))))}")


def _spare_memory(logs: str) -> None:
    """For a long log, asks for XLA's older code generator, which compiles in half the memory."""
    if jax.__version__.startswith("0.10.") and sum(p.stat().st_size for p in files_in(logs)) > sizes.LONG_LOG_BYTES:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}".strip()


@contextlib.contextmanager
def _opened(
    logs: str, options: LogOptions, design: Design, resume: Path | None
) -> Iterator[tuple[Log, Snapshot, list[str]]]:
    if resume is None:
        with first_log(logs, options, design) as log:
            yield log, *untrained(log, design)
        return
    snapshot = storage.load(resume, seed=design.seed, epsilon=design.epsilon)
    snapshot.check_learns()
    if differing := _differing(snapshot, design):
        raise ValueError(
            f"{resume} was not built with this {' and '.join(differing)}, and --resume cannot change that. Leave it "
            "out, or fit a new policy."
        )
    with later_log(logs, options, snapshot) as log:
        yield log, snapshot, []


def _differing(snapshot: Snapshot, design: Design) -> list[str]:
    """Lists the flags that contradict a saved policy. Repeating the flags that it was built with is allowed."""
    fields, shared = snapshot.all_fields, [field.name for field in snapshot.encoder.fields]
    differs = {
        "--arm-features": design.arm_features and (not snapshot.arms.encoder or spelling(design.arm_features, shared)),
        "--categorical": spelling(design.categorical or [], [f.name for f in fields if isinstance(f, Number | Vector)]),
        "--numeric": spelling(design.numeric or [], [f.name for f in fields if isinstance(f, Vocabulary | Bag)]),
        "--missing": design.missing and missing_words(design.missing) != snapshot.encoder.missing,
        "--capacity": design.capacity
        and any(f.capacity != design.capacity for f in fields if isinstance(f, Vocabulary)),
        "--agent": design.agent and not _could_be(design.agent(2), snapshot.agent),
        "--loss": design.loss and design.loss != ("logistic" if needs_unit_rewards(snapshot.agent) else "squared"),
    }
    return [flag for flag, does in differs.items() if does]


def _could_be(named: Any, saved: Any) -> bool:
    """Says whether `fit` could have made the saved agent from the named one, to which it may add the logistic loss."""
    kinds = {(type(agent), type(agent.rule), agent.exploration == 0) for agent in (named, saved)}
    return len(kinds) == 1 and needs_unit_rewards(named) <= needs_unit_rewards(saved)
