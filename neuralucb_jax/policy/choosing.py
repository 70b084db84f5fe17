"""Chooses arms for records, and says why."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.settings import check_count
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.logs.arms import OFFERED, Name, entries_of
from neuralucb_jax.logs.encoder import Packings, as_mapping
from neuralucb_jax.logs.values import key_of
from neuralucb_jax.offline.chunks import chunks
from neuralucb_jax.policy.new_arms import NewArmLimit
from neuralucb_jax.policy.prices import Scores
from neuralucb_jax.policy.scoring import Offer, offer_of, scores_of
from neuralucb_jax.policy.snapshot import Snapshot
from neuralucb_jax.tables.words import flattened, spelling


class Choice(NamedTuple):
    """What a policy played. Keep it until the reward comes; it survives a trip through JSON, as a list or a dict.

    Attributes:
        arm: the arm's name.
        propensity: the probability that this arm had. Log it, so that later policies can be evaluated.
        record: the fields of the record that the policy uses.
        features: the arm's own features, if arms have any.
    """

    arm: Name
    propensity: float
    record: dict[str, Any]
    features: dict[str, Any] | None = None


def choose(snapshot: Snapshot, count: Callable[[], int], record: Any, offered: Any, size: int = 1) -> list[Choice]:
    """Chooses `size` different arms in turn. `count` returns a serial number, once the request has been checked."""
    record, packed, offer = _request(snapshot, record, offered)
    mask, choices = offer.mask.copy(), []
    check_slate(snapshot, size, int(mask.sum()))
    if snapshot.costs and (keys := np.array(offer.keys)[mask[: len(offer.keys)]].tolist()) != snapshot.arms.keys:
        record[OFFERED] = keys  # what a budget allows depends on the arms on offer
    for _ in range(size):
        seeds = np.array(_seeds(snapshot, count(), packed), np.uint32)
        if snapshot.has_budget:
            decision = _drawn(scores_of(snapshot, packed[None], mask[None, : len(offer.keys)], offer), seeds[None])[0]
        else:
            decision = _select(snapshot.agent, snapshot.state, snapshot.packings, offer.packed, mask, seeds, packed)
        action, propensity = np.asarray(decision).tolist()
        key, mask = offer.keys[int(action)], mask & (np.arange(len(mask)) != action)
        features = offer.features.get(key)
        choices.append(Choice(offer.names[key], propensity, dict(record), None if features is None else dict(features)))
    return choices


def choose_all(snapshot: Snapshot, count: int, packed: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places of the arms, and the propensities, that `choose` would give for packed records in turn."""
    seeds = np.array([_seeds(snapshot, count + index, row) for index, row in enumerate(packed)], np.uint32)
    if snapshot.has_budget:
        decisions = _drawn(scores_of(snapshot, packed, masks), seeds)
    else:
        offer = offer_of(snapshot.arms)
        common = snapshot.agent, snapshot.state, snapshot.packings, offer.packed
        pieces = chunks(packed, offer.padded(masks), seeds, size=sizes.ROWS_IN_CHUNK)
        decisions = np.concatenate([_select_all(*common, *piece[:3]) for piece in pieces])[: len(packed)]
    return decisions[:, 0].astype(int), decisions[:, 1]


def check_slate(snapshot: Snapshot, size: int, num_offered: int) -> None:
    """Refuses a number of arms that cannot be chosen together."""
    if check_count("The number of choices", size) > num_offered:
        raise ValueError(f"{size} different arms cannot be chosen from the {num_offered} on offer.")
    if size > 1 and snapshot.has_budget:
        raise ValueError("A budget is for one choice in each request, so a slate would break it. Lift it first.")


def explained(snapshot: Snapshot, record: Any, offered: Any) -> dict[Name, dict[str, float]]:
    """Returns the figures of each arm on offer."""
    _, packed, offer = _request(snapshot, record, offered)
    figures = figures_of(scores_of(snapshot, packed[None], offer.mask[None, : len(offer.keys)], offer))
    return {
        offer.names[offer.keys[action]]: {name: float(values[0, action]) for name, values in figures.items()}
        for action in np.flatnonzero(offer.mask).tolist()
    }


def figures_of(scores: Scores) -> dict[str, np.ndarray]:
    """Returns what a user is shown of the scores."""
    return {name: x for name in ("mean", "bonus", "probability", "cost") if (x := getattr(scores, name)) is not None}


def _request(snapshot: Snapshot, record: Any, offered: Any) -> tuple[dict[str, Any], np.ndarray, Offer]:
    """Checks a request. Unless they are given, the arms on offer are under the key that had them in the logs."""
    record = {} if record is None else as_mapping(record, "The record")
    if offered is None and (name := snapshot.roles.get("available")):
        flat = flattened(record)
        listed = entries_of(flat.get(spelling([name], flat) or ""), snapshot.arms.names)
        offered = [arm for arm in listed if key_of(arm) in snapshot.arms.names] if listed else None
    cleaned, offer = snapshot.encoder.clean(record), offer_of(snapshot.arms, offered)
    if snapshot.has_budget and (new := [offer.names[key] for key in offer.keys if key not in snapshot.arms.names]):
        raise ValueError(f"A budget is spread over the policy's own arms. Add {new[0]!r} with add_arms first.")
    return cleaned, snapshot.encoder.encode(cleaned), offer


def _seeds(snapshot: Snapshot, count: int, packed: np.ndarray) -> tuple[int, ...]:
    """Seeds a choice. The record's hash is included, so even servers with one seed do not explore in step."""
    return snapshot.draws, count % 2**32, zlib.crc32(packed.tobytes())


def _drawn(scores: Scores, seeds: np.ndarray) -> np.ndarray:
    """Returns [rows, 2], an action from each row's probabilities, and its propensity."""
    uniform = np.array([np.random.SeedSequence(each).generate_state(1) / 2**32 for each in seeds])
    sums = np.cumsum(scores.probability, axis=1)
    actions = np.sum(sums <= uniform * sums[:, -1:], axis=1)
    return np.stack([actions, np.minimum(scores.probability[np.arange(len(seeds)), actions], 1)], axis=1)


def _decide(agent: Any, state: Any, packings: Packings, arms: Any, mask: Any, seeds: Any, record: Any) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]), seeds[2])
    decision = NewArmLimit(agent).select(key, state, packings.context(record, arms), mask)
    return jnp.stack([decision.action.astype(jnp.float32), decision.propensity.astype(jnp.float32)])


_select = compiled(_decide, static_argnums=2)


@functools.partial(compiled, static_argnums=2)
def _select_all(agent: Any, state: Any, packings: Packings, arms: Any, records: Any, masks: Any, seeds: Any) -> Array:
    return lax.map(lambda row: _decide(agent, state, packings, arms, *row), (masks, seeds, records))
