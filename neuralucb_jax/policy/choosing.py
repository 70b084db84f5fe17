"""Chooses arms for records, and says why."""

import bisect
import functools
import itertools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.settings import check_count
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.logs.arms import OFFERED, Name
from neuralucb_jax.logs.encoder import Packings, as_mapping
from neuralucb_jax.logs.offers import Requests, described_in, entries_of
from neuralucb_jax.logs.values import digest_of, key_of
from neuralucb_jax.policy.new_arms import NewArmLimit, on_trial
from neuralucb_jax.policy.prices import Scores
from neuralucb_jax.policy.scoring import Offer, offer_of, over_requests, padded, scores_of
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


def choose(snapshot: Snapshot, count: Callable[[int], int], record: Any, offered: Any, size: int = 1) -> list[Choice]:
    """Chooses `size` different arms in turn. `count` reserves serial numbers, once the request has been checked."""
    record, packed, offer = _request(snapshot, record, offered)
    (arms, mask), choices = padded(offer.packed, offer.mask), []
    check_slate(snapshot, size, int(mask.sum()))
    if snapshot.costs and (keys := list(itertools.compress(offer.keys, offer.mask))) != snapshot.arms.keys:
        record[OFFERED] = keys  # what a budget allows depends on the arms on offer
    for number in range(first := count(size), first + size):
        seeds = np.array((snapshot.draws, number % 2**32, zlib.crc32(packed.data)), np.uint32)
        if snapshot.has_budget:
            decision: Any = _drawn(scores_of(snapshot, offer.request(snapshot.arms, packed)), seeds[None])[0]
        else:
            decision = _select(snapshot.agent, snapshot.state, snapshot.packings, arms, mask, seeds, packed)
        action, propensity = np.asarray(decision).tolist()
        key, mask = offer.keys[int(action)], mask & (np.arange(len(mask)) != action)
        features = offer.features.get(key)
        choices.append(Choice(offer.names[key], propensity, dict(record), None if features is None else dict(features)))
    return choices


def choose_all(snapshot: Snapshot, count: int, requests: Requests) -> tuple[np.ndarray, np.ndarray]:
    """Returns the slots of the arms, and the propensities, that `choose` would give for these requests in turn.

    A choice's seeds include its record's hash, so even servers with one seed do not explore in step.
    """
    hashes = list(map(zlib.crc32, np.ascontiguousarray(requests.records)))
    seeds = np.stack(np.broadcast_arrays(snapshot.draws, count + np.arange(len(hashes)), hashes), axis=1).astype(
        np.uint32
    )
    if snapshot.has_budget:
        decisions = np.array(_drawn(scores_of(snapshot, requests), seeds))
    else:
        has_trials = snapshot.arms.encoder or on_trial(np.asarray(snapshot.state.monitor.plays)).any()
        agent = NewArmLimit(snapshot.agent) if has_trials else snapshot.agent
        decisions = over_requests(functools.partial(_select_all, agent, snapshot.state), snapshot, requests, seeds)
    return decisions[:, 0].astype(int), decisions[:, 1]


def check_own_arms(snapshot: Snapshot, offered: Mapping[str, Name]) -> None:
    """Refuses to spread a budget over arms that the policy lacks."""
    arms = snapshot.arms
    if snapshot.has_budget and (
        new := [offered[key] for key in offered if key not in arms.names and key not in arms.dropped]
    ):
        raise ValueError(f"A budget is spread over the policy's own arms. Add {new[0]!r} with add_arms first.")


def offered_in(record: Mapping[Any, Any], name: str) -> Any:
    """Returns what a record has under the name of the column of the arms on offer, if anything."""
    fields = flattened(record, whole=[name])
    return fields.get(spelling([name], fields) or "")


def check_slate(snapshot: Snapshot, size: int, num_offered: int) -> None:
    """Refuses a number of arms that cannot be chosen together."""
    if check_count("The number of choices", size) > num_offered:
        raise ValueError(f"{size} different arms cannot be chosen from the {num_offered} on offer.")
    if size > 1 and snapshot.has_budget:
        raise ValueError("A budget is for one choice in each request, so a slate would break it. Lift it first.")


def explained(snapshot: Snapshot, record: Any, offered: Any) -> dict[Name, dict[str, float]]:
    """Returns the figures of each arm on offer."""
    _, packed, offer = _request(snapshot, record, offered)
    figures = figures_of(scores_of(snapshot, offer.request(snapshot.arms, packed)))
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
        cell = offered_in(record, name)
        if not snapshot.arms.encoder or (offered := described_in(cell)) is None:
            listed = entries_of(cell, snapshot.arms.names)
            offered = [arm for arm in listed if key_of(arm) in snapshot.arms.names] if listed else None
    cleaned, offer = snapshot.encoder.clean(record), offer_of(snapshot.arms, offered)
    check_own_arms(snapshot, offer.names)
    return cleaned, snapshot.encoder.encode(cleaned), offer


def _drawn(scores: Scores, seeds: np.ndarray) -> list[tuple[int, float]]:
    """Returns an action from each row's probabilities, and its propensity."""
    found = []
    for chances, row in zip(scores.probability.tolist(), seeds, strict=True):
        sums = list(itertools.accumulate(chances))
        action = bisect.bisect(sums, (digest_of(row.tobytes().hex()) >> 12) / 2**52 * sums[-1])
        found.append((action, min(chances[action], 1.0)))
    return found


def _decide(agent: Any, state: Any, packings: Packings, arms: Any, mask: Any, seeds: Any, record: Any) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]), seeds[2])
    decision = agent.select(key, state, packings.context(record, arms), mask)
    return jnp.stack([decision.action.astype(jnp.float32), decision.propensity.astype(jnp.float32)])


@functools.partial(compiled, static_argnums=2)
def _select(agent: Any, *request: Any) -> Array:
    return _decide(NewArmLimit(agent), *request)


@functools.partial(compiled, static_argnums=2)
def _select_all(
    agent: Any, state: Any, packings: Packings, arms: Any, records: Any, masks: Any, own: Any, seeds: Any
) -> Array:
    def one(row: Any) -> Array:
        return _decide(agent, state, packings, arms if own is None else row[0], *row[1:])

    return lax.map(one, (own, masks, seeds, records), batch_size=min(sizes.ROWS_SCORED, len(masks)))
