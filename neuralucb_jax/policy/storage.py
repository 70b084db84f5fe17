"""A policy's file: a checkpoint of its state and its vocabularies, whose header describes the rest in JSON."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core.discount import may_discount
from neuralucb_jax.checkpoints import archive
from neuralucb_jax.covariances import Covariance, Dual, Full, LastLayer
from neuralucb_jax.covariances.base import chooses_by_rows
from neuralucb_jax.learners.state import State
from neuralucb_jax.logs.arms import Arms, keyed
from neuralucb_jax.logs.encoder import Encoder
from neuralucb_jax.logs.fields import Bag, Number, Vector, Vocabulary
from neuralucb_jax.logs.values import digest_of, key_of, salted
from neuralucb_jax.policy import agents
from neuralucb_jax.policy.budget import repriced, with_budget
from neuralucb_jax.policy.costs import Costs, Recent
from neuralucb_jax.policy.prices import Curve
from neuralucb_jax.policy.snapshot import Snapshot, started
from neuralucb_jax.tables.words import TRUTHS
from neuralucb_jax.training.scaling import Scales

VERSION = 2
_NOT_IN_VERSION_1 = {"discount": 1.0, "sets_discount": True, "fingerprints": ()} | dict.fromkeys(
    ("ceiling", "default_reward", "costs")
)
_KINDS: dict[str, Any] = {"number": Number, "vector": Vector, "bag": Bag, "category": Vocabulary}


def check_can_serve(snapshot: Snapshot) -> None:
    """Refuses a policy that cannot be saved without its rows."""
    if chooses_by_rows(snapshot.state):
        raise ValueError(
            "A kernel or a dual Z chooses by the rows that it has seen, so they cannot be left out. Save the whole "
            "policy, or use another agent."
        )


def save(path: str | os.PathLike[str], snapshot: Snapshot, serving_only: bool = False) -> None:
    """Writes a policy."""
    arms, agent = snapshot.arms, None
    with contextlib.suppress(LookupError):
        agent = agents.spelled(snapshot.agent)
    if serving_only := bool(serving_only or snapshot.is_serving_only):
        check_can_serve(snapshot)
        costs = snapshot.costs and snapshot.costs._replace(
            state=_without_extremes(snapshot.costs.state), recent=Recent(*(x[:0] for x in snapshot.costs.recent))
        )
        snapshot = snapshot._replace(state=_without_extremes(snapshot.state), fingerprints=(), costs=costs)
    described = {
        "version": VERSION,
        "agent": agent,
        "epsilon": agents.epsilon_of(snapshot.agent),
        "logistic": agents.needs_unit_rewards(snapshot.agent),
        "discount": float(snapshot.agent.discount),
        "sets_discount": snapshot.sets_discount,
        "record": _spelled(snapshot.encoder),
        "arm": arms.encoder and _spelled(arms.encoder),
        "arms": list(arms.names.values()),
        "features": [arms.features.get(key) for key in arms.names],
        "dropped": sorted(arms.dropped),
        "roles": dict(snapshot.roles),
        "seed": snapshot.seed,
        "num_choices": snapshot.num_choices,
        "num_discarded": snapshot.num_discarded,
        "fingerprints": snapshot.fingerprints,
        "serving_only": serving_only,
        "ceiling": snapshot.ceiling,
        "default_reward": snapshot.default_reward,
        "costs": snapshot.costs and {name: getattr(snapshot.costs, name) for name in ("budget", "debt", "unpriced")},
    }
    archive.write(path, _arrays(snapshot), {"policy": described}, _left_out(described), is_private=not serving_only)


def load(
    path: str | os.PathLike[str],
    agent: Any = None,
    seed: int | None = None,
    variables: Any = None,
    epsilon: float | None = None,
) -> Snapshot:
    """Reads a policy. Without a `seed`, its choices are drawn afresh."""
    header, arrays = archive.read(path)
    if (saved := header.get("policy")) is None:
        raise ValueError(f"{path} holds an agent's state and no policy. Open it with neuralucb_jax.load.")
    if saved["version"] > VERSION:
        raise ValueError(
            f"{path} has the newer policy version {saved['version']}, and this release reads up to {VERSION}. "
            "Upgrade neuralucb_jax."
        )
    saved = _NOT_IN_VERSION_1 | saved
    encoder, arm_encoder = (
        saved[part] and _built(saved[part], {n: e.array for n, e in arrays.items() if n.startswith(part)}, part)
        for part in ("record", "arm")
    )
    names = keyed(saved["arms"])
    features = dict(zip(names, saved["features"], strict=True)) if arm_encoder else {}
    arms, is_given = Arms(names, frozenset(saved["dropped"]), arm_encoder, features), agent is not None
    agent = _agent_of(path, saved, agent, None if arm_encoder else len(names))
    agent = agent if epsilon is None else agents.exploring(agent, epsilon)
    blank = started(agent, encoder, arms, seed, saved["roles"], variables)
    if saved["costs"]:
        blank = blank._replace(costs=_costs_in(arrays, blank.with_costs().costs)._replace(**saved["costs"]))
    restored = archive.restore(path, header, arrays, _arrays(blank), _left_out(saved))
    state, costs = restored["state"], blank.costs and blank.costs._replace(state=restored["cost_state"])
    is_as_saved = saved["version"] > 1 and agent.discount == saved["discount"]
    loaded = blank._replace(
        costs=costs,
        state=_with_settings_of(blank.state, state) if is_given and saved["version"] > 1 else state,
        seed=saved["seed"] if seed is None else seed,
        is_serving_only=saved["serving_only"],
        sets_discount=saved["sets_discount"] and (is_as_saved or not may_discount(agent)),
        fingerprints=tuple((count, fingerprint) for count, fingerprint in saved["fingerprints"]),
        **{name: saved[name] for name in ("num_discarded", "num_choices", "ceiling", "default_reward")},
    )
    if not loaded.has_budget or agents.epsilon_of(agent) == saved["epsilon"]:
        return loaded
    return repriced(
        with_budget(loaded, saved["costs"]["budget"], is_checked=False)
    )  # its random choices cost otherwise


def _agent_of(path: str | os.PathLike[str], saved: dict[str, Any], given: Any, num_arms: int | None) -> Any:
    """Returns the saved agent, or the `given` one with what the policy chose for the settings that it leaves open."""
    if given is None and saved["agent"] is None:
        raise ValueError(f"The agent in {path} holds code of your own. Pass the same one to Policy.load, as agent=.")
    if given is None:
        return agents.built(saved["agent"])
    agent = agents.agent_for(given, num_arms, None, saved["logistic"], usual_epsilon=saved["epsilon"])
    return agent if may_discount(agent) else agent.replace(discount=saved["discount"])


def _with_settings_of(fresh: State, state: State) -> State:
    """Takes λ from a `fresh` state, since that setting enters at `init`. A Z that has absorbed the old one refuses."""

    def changed(z: Any, new: Any) -> Any:
        if z.regularization != new.regularization and isinstance(z, Full | Dual) and not isinstance(z, LastLayer):
            raise ValueError(
                f"This policy's Z was built with regularization={z.regularization:g}, which cannot become "
                f"{new.regularization:g}. Pass the saved value, or make a new policy."
            )
        return z.replace(regularization=new.regularization)

    both = state.covariance, fresh.covariance
    return state.replace(covariance=jax.tree.map(changed, *both, is_leaf=lambda node: isinstance(node, Covariance)))


def description_in(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Returns the header's entry for a saved policy, or None if the file is something else."""
    with contextlib.suppress(ValueError):
        return archive.read(path)[0].get("policy")
    return None


def _left_out(saved: dict[str, Any]) -> Callable[[str], bool]:
    """Returns what marks the arrays that a file lacks. An optimiser's state holds the gradients of the last rows."""
    parts = ["/replay/", *["/trainer/"] * (saved["version"] > 1)] * saved["serving_only"]
    return lambda name: name.startswith(("state/", "cost_state/")) and any(part in name for part in parts)


def _without_extremes(state: State) -> State:
    def is_scales(node: Any) -> bool:
        return isinstance(node, Scales)

    return jax.tree.map(lambda node: node.without_extremes() if is_scales(node) else node, state, is_leaf=is_scales)


def _arrays(snapshot: Snapshot) -> dict[str, Any]:
    tree: dict[str, Any] = {"state": snapshot.state}
    for part, encoder in {"record": snapshot.encoder, "arm": snapshot.arms.encoder}.items():
        fields = enumerate(encoder.fields if encoder else ())
        tree[part] = {str(i): np.fromiter(f.digests, np.uint64) for i, f in fields if isinstance(f, Vocabulary)}
    if costs := snapshot.costs:
        tree["cost_state"] = costs.state
        tree["costs"] = {"totals": costs.totals, "factors": costs.factors}
        tree["costs"] |= {"recent": costs.recent._asdict(), "curve": costs.curve._asdict()}
    return tree


def _costs_in(arrays: dict[str, Any], fresh: Any) -> Costs:
    def read(prefix: str, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {name: arrays[f"costs/{prefix}{name}"].array for name in names}

    parts = {"recent": Recent(**read("recent/", Recent._fields)), "curve": Curve(**read("curve/", Curve._fields))}
    return fresh._replace(**read("", ("totals", "factors")), **parts)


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
            digests = arrays[f"{part}/{index}"].tolist()
            if "salt" not in settings:  # version 1
                settings["salt"] = secrets.token_hex(16)
                truths = {digest_of(word): digest_of(key_of(digit)) for word, digit in TRUTHS.items()}
                truths = {old: new for old, new in truths.items() if new not in digests}
                digests = [salted(truths.get(digest, digest), settings["salt"]) for digest in digests]
            settings |= {"rows": {digest: row for row, digest in enumerate(digests, 1)}, "size": len(digests)}
        fields.append(_KINDS[spelled["kind"]](**settings))
    return Encoder(tuple(fields), frozenset(saved["missing"]), saved["mark"], saved["intercept"])
