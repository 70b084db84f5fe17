"""`neuralucb fit`, which makes a policy from logs."""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from neuralucb_jax._core import sizes
from neuralucb_jax.agents.state import plays_of
from neuralucb_jax.cli import catalog, flags, report
from neuralucb_jax.cli.outputs import reserved
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.agents import exploration_of, needs_unit_rewards
from neuralucb_jax.policy.appraisal import appraise
from neuralucb_jax.policy.arms import IDENTITY
from neuralucb_jax.policy.caution import on_trial
from neuralucb_jax.policy.fields import Vocabulary
from neuralucb_jax.policy.lessons import Lesson, prepared, taught
from neuralucb_jax.policy.logs import first_log, later_log
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.policy.stream import Log
from neuralucb_jax.tables.words import listed, missing_words, spelling


def fit(
    logs: flags.Logs,
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The policy's file. By default that of --resume.")
    ] = None,
    resume: Annotated[Path | None, typer.Option(help="A policy that is to learn from these logs too.")] = None,
    action: flags.Action = None,
    reward: flags.Reward = None,
    propensity: flags.Propensity = None,
    arm_features: Annotated[list[str] | None, flags.columns("A column that describes the played arm.")] = None,
    drop: flags.Drop = None,
    categorical: flags.Categorical = None,
    missing: flags.Missing = None,
    capacity: Annotated[
        int | None,
        typer.Option(min=3, help="About how many values a text column can tell apart. By default twice the logs'."),
    ] = None,
    agent: Annotated[str | None, typer.Option(help=f"By default auto. From: {', '.join(catalog.AGENTS)}.")] = None,
    epsilon: Annotated[
        float | None, typer.Option(min=0, max=1, help="The share of choices made at random. By default 0.05.")
    ] = None,
    seed: flags.OtherSeed = None,
    keep: flags.Keep = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="When each round was played. By default a column of dates.")
    ] = None,
    discount: Annotated[
        float | None, typer.Option(help="What each row leaves of the older ones. By default chosen from the logs.")
    ] = None,
    drop_arm: Annotated[
        list[str] | None, typer.Option(metavar="ARM", help="An arm to take away. May be repeated.")
    ] = None,
    serving_out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a file for servers, which holds no row.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", metavar=" ", help="Replace a policy that is at --out.")] = False,
    again: Annotated[bool, typer.Option("--again", metavar=" ", help="Learn logs that were learned before.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Make a policy from logs, and say what it is worth.

    A trial policy is judged on some of the newest rows, and learns from the rest. The saved one learns from them all.
    """
    if (out := out or resume) is None:
        raise ValueError("Say where the policy goes, as in --out policy.npz.")
    named = {"action": action, "reward": reward, "propensity": propensity, "time": time}
    design: dict[str, Any] = {"arm_features": arm_features, "categorical": categorical, "missing": missing or None}
    design |= {"capacity": capacity, "agent": agent and catalog.AGENTS[catalog.agent_name(agent)]}
    _spare_memory(Path(logs))
    opened = (
        _resumed(resume, logs, named, drop, design, epsilon, seed)
        if resume
        else first_log(logs, named, drop=drop, keep=keep, **design, epsilon=epsilon, seed=seed)
    )
    with reserved(out, serving_out, logs, resume, force):
        _say(f"Reading {Path(logs).name}")
        with opened as (log, before, notes):
            times = [f"times in {log.time.name!r}"] if log.time else []
            _say(f"Found {'; '.join([str(log.roles), *times, *_described(before), *log.source.notes, *notes])}.")
            if serving_out:
                storage.check_can_serve(before)
            lesson = prepared(before.with_discount(discount), log, again, drop_arm or [])
        results = _learn(lesson, before, out, serving_out)
    print(json.dumps(results, indent=2) if as_json else report.fit_summary(results))
    _say(f"Wrote {out}" + f" and {serving_out}" * bool(serving_out))


def _learn(lesson: Lesson, before: Snapshot, out: Path, serving_out: Path | None) -> dict[str, Any]:
    """Judges a trial policy, learns and saves the real one, and returns what to report."""
    _say("Judging a trial policy on held-out rows")
    appraisal, (snapshot, rounds, _, order, notes) = appraise(lesson), lesson
    _say("Learning from all the rows")
    snapshot = taught(snapshot, rounds, order, _say)
    storage.save(out, snapshot)
    if serving_out:
        storage.save(serving_out, snapshot, serving_only=True)
    arms = list(snapshot.arms.names.values())
    are_rare = [False] * len(arms) if snapshot.arms.encoder else on_trial(plays_of(snapshot.state)).tolist()
    return {
        "rows": len(rounds.rewards),
        "learned": len(order),
        "discarded": snapshot.num_discarded - before.num_discarded,
        "arms": arms,
        "on_trial": list(itertools.compress(arms, are_rare)),
        "fields": [field.name for field in snapshot.encoder.fields],
        "loss": "logistic" if needs_unit_rewards(snapshot.agent) else "squared",
        "discount": snapshot.agent.discount,
        "exploration": exploration_of(snapshot.agent),
        "notes": notes,
        **report.source_of_propensities(rounds.propensities is not None),
        "held_out": appraisal and report.held_out(appraisal),
    }


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _spare_memory(logs: Path) -> None:
    """For a long log, asks for XLA's older code generator, which compiles in half the memory."""
    if jax.__version__.startswith("0.10.") and logs.is_file() and logs.stat().st_size > sizes.LONG_LOG_BYTES:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}".strip()


@contextlib.contextmanager
def _resumed(
    path: Path, logs: str, named: Any, drop: Any, design: dict[str, Any], epsilon: float | None, seed: int | None
) -> Iterator[tuple[Log, Snapshot, list[str]]]:
    snapshot = storage.load(path, seed=seed, epsilon=epsilon)
    if differing := _differing(snapshot, **design):
        raise ValueError(
            f"{path} was not built with this {' and '.join(differing)}, and --resume cannot change that. Leave it out, "
            "or fit a new policy."
        )
    with later_log(logs, named, snapshot, drop) as log:
        yield log, snapshot, []


def _differing(snapshot: Snapshot, arm_features: Any, categorical: Any, missing: Any, capacity: Any, agent: Any) -> Any:
    """Lists the flags that contradict a saved policy. Repeating the flags that it was built with is allowed."""
    fields, shared = snapshot.all_fields, [field.name for field in snapshot.encoder.fields]
    quantities = [field.name for field in fields if not isinstance(field, Vocabulary)]
    differs = {
        "--arm-features": arm_features and (not snapshot.arms.encoder or spelling(arm_features, shared)),
        "--categorical": spelling(categorical or [], quantities),
        "--missing": missing and missing_words(missing) != snapshot.encoder.missing,
        "--capacity": capacity and any(f.capacity != capacity for f in fields if isinstance(f, Vocabulary)),
        "--agent": agent and not _could_be(agent(2), snapshot.agent),
    }
    return [flag for flag, does in differs.items() if does]


def _could_be(named: Any, saved: Any) -> bool:
    """Says whether `fit` could have made the saved agent from the named one, to which it may add the logistic loss."""
    kinds = {(type(agent), type(agent.rule), agent.exploration == 0) for agent in (named, saved)}
    return len(kinds) == 1 and needs_unit_rewards(named) <= needs_unit_rewards(saved)


def _described(snapshot: Snapshot) -> Iterator[str]:
    for whose, encoder in {"": snapshot.encoder, "the arms' ": snapshot.arms.encoder}.items():
        fields = [field for field in encoder.fields if field.name != IDENTITY] if encoder else []
        for kind, is_text in {"numbers": False, "categories": True}.items():
            if names := [field.name for field in fields if isinstance(field, Vocabulary) == is_text]:
                yield f"{whose}{kind} in {listed(names, 10)}"
