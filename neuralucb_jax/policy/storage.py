"""A policy's file: a checkpoint of its state and its vocabularies, whose header describes the rest in JSON."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuralucb_jax._core.discount import may_discount
from neuralucb_jax.checkpoints import archive
from neuralucb_jax.checkpoints.contents import Entry
from neuralucb_jax.logs.arms import Arms, keyed
from neuralucb_jax.logs.encoder import Encoder
from neuralucb_jax.logs.fields import Bag, Moment, Number, Vector, Vocabulary
from neuralucb_jax.logs.learned import Learned, Sketch
from neuralucb_jax.logs.values import digest_of, key_of, salted
from neuralucb_jax.policy import agents
from neuralucb_jax.policy.budget import repriced, with_budget
from neuralucb_jax.policy.costs import Costs, Recent
from neuralucb_jax.policy.prices import Curve
from neuralucb_jax.policy.replacing import settings_in_state, with_saved_state
from neuralucb_jax.policy.servers import for_servers
from neuralucb_jax.policy.snapshot import Snapshot, started
from neuralucb_jax.tables.words import TRUTHS

VERSION = 3
_NOT_IN_VERSION_1 = {"discount": 1.0, "sets_discount": True, "fingerprints": ()} | dict.fromkeys(
    ("ceiling", "default_reward", "costs")
)
_KINDS: dict[str, Any] = {"number": Number, "vector": Vector, "time": Moment, "bag": Bag, "category": Vocabulary}


def save(path: str | os.PathLike[str], snapshot: Snapshot, serving_only: bool = False) -> None:
    """Writes a policy."""
    arms, agent = snapshot.arms, None
    with contextlib.suppress(LookupError):
        agent = agents.spelled(snapshot.agent)
    if serving_only := bool(serving_only or snapshot.is_serving_only):
        snapshot = for_servers(snapshot)
    learned = snapshot.learned
    described = {
        "version": VERSION,
        "agent": agent,
        "in_state": settings_in_state(snapshot.agent),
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
        "fingerprints": learned.fingerprints,
        "sketched": {name: sketch.num_rows for name, sketch in learned.sketches.items()},
        "salt": learned.salt,
        "waited": [learned.until, learned.newest],
        "serving_only": serving_only,
        "ceiling": snapshot.ceiling,
        "options": dict(snapshot.options),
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
    options = {"default_reward": saved["default_reward"], "combine": "last", "as_of_0_3": True}
    saved = {"sketched": {}, "salt": 0, "waited": [None, None], "options": options} | saved  # these came with version 3
    encoder, arm_encoder = (
        saved[part] and _built(saved[part], {n: e.array for n, e in arrays.items() if n.startswith(part)}, part)
        for part in ("record", "arm")
    )
    names = keyed(saved["arms"])
    features = dict(zip(names, saved["features"], strict=True)) if arm_encoder else {}
    arms, is_given = Arms(names, frozenset(saved["dropped"]), arm_encoder, features), agent is not None
    agent = _agent_of(path, saved, agent, None if arm_encoder else len(names))
    agent = agent if epsilon is None else agents.exploring(agent, epsilon)
    sketches = {name: Sketch(arrays[f"sketches/{name}"].array, count) for name, count in saved["sketched"].items()}
    learned = Learned(tuple(map(tuple, saved["fingerprints"])), sketches, saved["salt"], *saved["waited"])
    blank = started(agent, encoder, arms, seed, saved["roles"], variables)._replace(learned=learned)
    if saved["costs"]:
        blank = blank._replace(costs=_costs_in(arrays, blank.with_costs().costs)._replace(**saved["costs"]))
    restored = archive.restore(path, header, arrays, _arrays(blank), _left_out(saved))
    state, costs = restored["state"], blank.costs and blank.costs._replace(state=restored["cost_state"])
    if is_given:
        former = saved.get("in_state", saved["agent"] and settings_in_state(agents.built(saved["agent"])))
        state = with_saved_state(blank, state, former, has_rows=not saved["serving_only"])
    is_as_saved = saved["version"] > 1 and agent.discount == saved["discount"]
    loaded = blank._replace(
        costs=costs,
        state=state,
        seed=saved["seed"] if seed is None else seed,
        is_serving_only=saved["serving_only"],
        sets_discount=saved["sets_discount"] and (is_as_saved or not may_discount(agent)),
        **{name: saved[name] for name in ("num_discarded", "num_choices", "ceiling", "options")},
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


def description_in(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Returns the header's entry for a saved policy, or None if the file is something else."""
    with contextlib.suppress(ValueError):
        return archive.read(path)[0].get("policy")
    return None


def _left_out(saved: dict[str, Any]) -> Callable[[str], bool]:
    """Returns what marks the arrays that a file lacks. An optimiser's state holds the gradients of the last rows."""
    parts = ["/replay/", *["/trainer/"] * (saved["version"] > 1)] * saved["serving_only"]
    return lambda name: name.startswith(("state/", "cost_state/")) and any(part in name for part in parts)


def _arrays(snapshot: Snapshot) -> dict[str, Any]:
    tree: dict[str, Any] = {"state": snapshot.state}
    tree["sketches"] = {name: sketch.hashes for name, sketch in snapshot.learned.sketches.items()}
    for part, encoder in {"record": snapshot.encoder, "arm": snapshot.arms.encoder}.items():
        fields = enumerate(encoder.fields if encoder else ())
        tree[part] = {str(i): np.fromiter(f.digests, np.uint64) for i, f in fields if isinstance(f, Vocabulary)}
    if costs := snapshot.costs:
        tree["cost_state"] = costs.state
        tree["costs"] = {"totals": costs.totals, "factors": costs.factors, "errors": costs.errors}
        tree["costs"] |= {"recent": costs.recent._asdict(), "curve": vars(costs.curve)}
    return tree


def _costs_in(arrays: dict[str, Any], fresh: Any) -> Costs:
    def read(prefix: str, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {name: arrays[f"costs/{prefix}{name}"].array for name in names}

    # Up to version 2, a curve knew nothing of the single arms, and no errors were kept.
    curve = Curve.empty(len(fresh.factors), *read("curve/", ("prices", "costs")).values())
    for name, array in {"errors": fresh.errors, **{f"curve/{k}": x for k, x in vars(curve).items()}}.items():
        arrays.setdefault(f"costs/{name}", Entry.of(array))
    parts = {"recent": Recent(**read("recent/", Recent._fields)), "curve": Curve(**read("curve/", list(vars(curve))))}
    return fresh._replace(**read("", ("totals", "factors", "errors")), **parts)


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
