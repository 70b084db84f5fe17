"""`neuralucb fit`, which makes a policy from logs."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from neuralucb_jax._core import sizes
from neuralucb_jax.cli import catalog, flags, report
from neuralucb_jax.policy import storage
from neuralucb_jax.policy.agents import exploration_of, exploring, needs_unit_rewards
from neuralucb_jax.policy.appraisal import appraise
from neuralucb_jax.policy.arms import IDENTITY
from neuralucb_jax.policy.fields import Vocabulary
from neuralucb_jax.policy.logs import all_fields, first_log, later_log, learned_all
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
    as_json: flags.Json = False,
) -> None:
    """Make a policy from logs, and say what it is worth.

    A trial policy learns from most of the rows and is judged on the rest. The saved one then learns from them all.
    """
    out, named = _checked_out(out or resume, logs), {"action": action, "reward": reward, "propensity": propensity}
    design: dict[str, Any] = {"arm_features": arm_features, "categorical": categorical, "missing": missing or None}
    design |= {"capacity": capacity, "agent": agent and catalog.AGENTS[catalog.agent_name(agent)]}
    _spare_memory(Path(logs))
    _say(f"Reading {Path(logs).name}")
    opened = (
        _resumed(resume, logs, named, drop, design, epsilon, seed)
        if resume
        else first_log(logs, named, drop=drop, **design, epsilon=epsilon, seed=seed or 0)
    )
    with opened as (log, snapshot, notes):
        _say(f"Found {'; '.join([str(log.roles), *_described(snapshot), *log.source.notes, *notes])}.")
        _say("Judging a trial policy on held-out rows")
        appraisal, counts = appraise(snapshot, log), [0]

        def progress(count: int) -> None:
            counts[0] += count
            _say(f"Learned from {counts[0]:,} rows, {min(counts[0] / max(log.source.num_rows, 1), 1):.0%} of the log")

        _say("Learning from all the rows")
        before, snapshot = snapshot, learned_all(snapshot, log, progress)
    if resume and (new := [name for key, name in snapshot.arms.names.items() if key not in before.arms.names]):
        _say(f"New arms are chosen often until more is known of them, so resume again soon: {listed(new, 10)}")
    storage.save(out, snapshot)
    results = {
        "rows": counts[0],
        "discarded": snapshot.num_discarded - before.num_discarded,
        "arms": list(snapshot.arms.names.values()),
        "fields": [field.name for field in snapshot.encoder.fields],
        "loss": "logistic" if needs_unit_rewards(snapshot.agent) else "squared",
        "exploration": exploration_of(snapshot.agent),
        **report.source_of_propensities(bool(log.roles.propensity)),
        "held_out": appraisal and report.held_out(appraisal),
    }
    print(json.dumps(results, indent=2) if as_json else report.fit_summary(results))
    _say(f"Wrote {out}")


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _spare_memory(logs: Path) -> None:
    """For a long log, asks for XLA's older code generator, which compiles in half the memory."""
    if jax.__version__.startswith("0.10.") and logs.is_file() and logs.stat().st_size > sizes.LONG_LOG_BYTES:
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}".strip()


def _checked_out(out: Path | None, logs: str) -> Path:
    """Refuses what would otherwise fail, or do harm, only after all the learning."""
    if out is None:
        raise ValueError("Say where the policy goes, as in --out policy.npz.")
    if not os.access(out.parent, os.W_OK) or not out.parent.is_dir():
        raise ValueError(f"Cannot write {out}: there is no folder {out.parent}, or it is read-only.")
    if out.resolve() == Path(logs).resolve():
        raise ValueError(f"The policy would replace its own logs, {out}. Give --out another name.")
    if out.is_file() and out.stat().st_size and not storage.holds_policy(out):
        raise ValueError(f"{out} is there already, and is no policy. Give --out another name.")
    return out


@contextlib.contextmanager
def _resumed(
    path: Path, logs: str, named: Any, drop: Any, design: dict[str, Any], epsilon: float | None, seed: int | None
) -> Iterator[tuple[Log, Snapshot, list[str]]]:
    snapshot = storage.load(path, seed=seed)
    if differing := _differing(snapshot, **design):
        raise ValueError(
            f"{path} was not built with this {' and '.join(differing)}, and --resume cannot change that. Leave it out, "
            "or fit a new policy."
        )
    if epsilon is not None:
        snapshot = snapshot._replace(agent=exploring(snapshot.agent, epsilon))
    with later_log(logs, named, snapshot, drop) as log:
        yield log, snapshot, []


def _differing(snapshot: Snapshot, arm_features: Any, categorical: Any, missing: Any, capacity: Any, agent: Any) -> Any:
    """Lists the flags that contradict a saved policy. Repeating the flags that it was built with is allowed."""
    fields, shared = all_fields(snapshot), [field.name for field in snapshot.encoder.fields]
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
