"""A policy's file: a checkpoint of its state and its vocabularies, whose header describes the rest in JSON."""

import contextlib
import dataclasses
import os
from typing import Any

import numpy as np

from neuralucb_jax.checkpoints import archive
from neuralucb_jax.covariances.base import chooses_by_rows
from neuralucb_jax.policy import agents
from neuralucb_jax.policy.arms import Arms, keyed
from neuralucb_jax.policy.encoder import Encoder
from neuralucb_jax.policy.fields import Number, Vector, Vocabulary
from neuralucb_jax.policy.snapshot import Snapshot, started

VERSION = 1
_KINDS: dict[str, Any] = {"number": Number, "vector": Vector, "category": Vocabulary}


def save(path: str | os.PathLike[str], snapshot: Snapshot, serving_only: bool = False) -> None:
    """Writes a policy."""
    arms, agent, tree = snapshot.arms, None, _arrays(snapshot)
    with contextlib.suppress(LookupError):
        agent = agents.spelled(snapshot.agent)
    serving_only = bool(serving_only or snapshot.is_serving_only)
    if serving_only and chooses_by_rows(snapshot.state):
        raise ValueError(
            "A kernel or a dual Z chooses by the rows that it has seen, so they cannot be left out. Save the whole "
            "policy, or use another agent."
        )
    described = {
        "version": VERSION,
        "agent": agent,
        "epsilon": agents.epsilon_of(snapshot.agent),
        "explorations": agents.explorations(snapshot.agent),
        "logistic": agents.needs_unit_rewards(snapshot.agent),
        "record": _spelled(snapshot.encoder),
        "arm": arms.encoder and _spelled(arms.encoder),
        "arms": list(arms.names.values()),
        "features": [arms.features.get(key) for key in arms.names],
        "dropped": sorted(arms.dropped),
        "roles": dict(snapshot.roles),
        "seed": snapshot.seed,
        "num_choices": snapshot.num_choices,
        "num_discarded": snapshot.num_discarded,
        "serving_only": serving_only,
    }
    archive.write(path, tree, {"policy": described}, lambda name: serving_only and _holds_rows(name))


def load(path: str | os.PathLike[str], agent: Any = None, seed: int | None = None, variables: Any = None) -> Snapshot:
    """Reads a policy. A `seed` replaces the saved one."""
    header, arrays = archive.read(path)
    if (saved := header.get("policy")) is None:
        raise ValueError(f"{path} holds an agent's state and no policy. Open it with neuralucb_jax.load.")
    if saved["version"] > VERSION:
        raise ValueError(
            f"{path} has the newer policy version {saved['version']}, and this release reads up to {VERSION}. "
            "Upgrade neuralucb_jax."
        )
    encoder, arm_encoder = (
        saved[part] and _built(saved[part], {n: e.array for n, e in arrays.items() if n.startswith(part)}, part)
        for part in ("record", "arm")
    )
    names = keyed(saved["arms"])
    features = dict(zip(names, saved["features"], strict=True)) if arm_encoder else {}
    if agent is None and saved["agent"] is None:
        raise ValueError(f"The agent in {path} holds code of your own. Pass the same one to Policy.load, as agent=.")
    if agent is None:
        agent = agents.built(saved["agent"])
    else:
        agent = agents.agent_for(agent, None if arm_encoder else len(names), saved["epsilon"], saved["logistic"])
        agent = agents.with_explorations(agent, saved["explorations"])
    arms = Arms(names, frozenset(saved["dropped"]), arm_encoder, features)
    blank = started(agent, encoder, arms, saved["seed"] if seed is None else seed, saved["roles"], variables)
    tree = archive.restore(
        path, header, arrays, _arrays(blank), lambda name: saved["serving_only"] and _holds_rows(name)
    )
    counts = {name: saved[name] for name in ("num_discarded", "num_choices")}
    return blank._replace(state=tree["state"], is_serving_only=saved["serving_only"], **counts)


def holds_policy(path: str | os.PathLike[str]) -> bool:
    """Says whether a file is a saved policy."""
    with contextlib.suppress(ValueError):
        return "policy" in archive.read(path)[0]
    return False


def _holds_rows(name: str) -> bool:
    return name.startswith("state/") and "/replay/" in name


def _arrays(snapshot: Snapshot) -> dict[str, Any]:
    tree: dict[str, Any] = {"state": snapshot.state}
    for part, encoder in {"record": snapshot.encoder, "arm": snapshot.arms.encoder}.items():
        fields = enumerate(encoder.fields if encoder else ())
        tree[part] = {str(i): np.fromiter(f.rows, np.uint64) for i, f in fields if isinstance(f, Vocabulary)}
    return tree


def _spelled(encoder: Encoder) -> dict[str, Any]:
    kinds = {kind: name for name, kind in _KINDS.items()}
    fields = [
        {"kind": kinds[type(field)]} | {f.name: getattr(field, f.name) for f in dataclasses.fields(field) if f.repr}
        for field in encoder.fields
    ]
    return {
        "fields": fields,
        "missing": sorted(encoder.missing),
        "mark": encoder.mark,
        "intercept": encoder.has_intercept,
    }


def _built(saved: dict[str, Any], arrays: dict[str, np.ndarray], part: str) -> Encoder:
    fields = []
    for index, spelled in enumerate(saved["fields"]):
        settings = {name: value for name, value in spelled.items() if name != "kind"}
        if spelled["kind"] == "category":
            settings["rows"] = {digest: row for row, digest in enumerate(arrays[f"{part}/{index}"].tolist(), 1)}
        fields.append(_KINDS[spelled["kind"]](**settings))
    return Encoder(tuple(fields), frozenset(saved["missing"]), saved["mark"], saved["intercept"])
