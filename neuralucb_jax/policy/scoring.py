"""Gives each arm's mean, bonus, cost and probability for many requests."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import take
from neuralucb_jax.logs.arms import Arms, Name, as_list, keyed
from neuralucb_jax.logs.encoder import Packings
from neuralucb_jax.logs.offers import Requests, num_slots
from neuralucb_jax.offline.chunks import chunks
from neuralucb_jax.policy import prices
from neuralucb_jax.policy.agents import epsilon_of
from neuralucb_jax.policy.new_arms import NewArmLimit
from neuralucb_jax.policy.prices import Scores
from neuralucb_jax.policy.snapshot import Snapshot

LEAST_RELATIVE_COST = 0.05  # of its arm's average, below which a regression's guess is not believed


class Offer(NamedTuple):
    """The arms on offer in one request. `keys[slot]` is the key of the arm in a slot."""

    keys: list[str]
    names: Mapping[str, Name]
    features: Mapping[str, dict[str, Any]]
    packed: np.ndarray | None
    mask: np.ndarray

    def request(self, arms: Arms, record: np.ndarray) -> Requests:
        """Joins it with a packed record."""
        if self.packed is None:
            return Requests(record[None], self.mask[None])
        places = np.array([[arms.actions.get(key, -1) for key in self.keys]])
        return Requests(record[None], self.mask[None], self.packed[None], places)


def offer_of(arms: Arms, offered: Any = None) -> Offer:
    """Checks the names of the arms on offer, or a dict of their features. None offers all."""
    names, features = arms.names, arms.features
    if isinstance(offered, Mapping):
        names = keyed(offered)
        features = {key: arms.clean(names[key], each) for key, each in zip(names, offered.values(), strict=True)}
    keys = arms.keys if offered is None else names if isinstance(offered, Mapping) else map(arms.find, as_list(offered))
    if offered is not None:  # an arm may have been dropped a moment ago, by another thread
        keys = [key for key in dict.fromkeys(keys) if key not in arms.dropped]
    if not (keys := list(keys)):
        raise ValueError("No arm is on offer. Give at least one that has not been dropped.")
    if arms.encoder is None:
        mask = np.full(len(names), offered is None)
        if offered is not None:
            mask[[arms.actions[key] for key in keys]] = True
        return Offer(arms.keys, names, features, None, mask)
    if isinstance(offered, Mapping):
        packed = np.stack([arms.encode(names[key], features[key]) for key in keys])
    else:
        packed = arms.packed if offered is None else arms.packed[[arms.actions[key] for key in keys]]
    return Offer(keys, names, features, packed, np.ones(len(keys), bool))


def padded(packed: Any, masks: np.ndarray) -> tuple[Any, np.ndarray]:
    """Pads the slots of arms with features, given those [..., slots, ·] and their masks [..., slots]."""
    if packed is None:
        return None, masks
    slots = np.arange(num_slots(count := masks.shape[-1]))
    return packed[..., slots % count, :], masks[..., slots % count] & (slots < count)


def over_requests(function: Callable[..., Any], snapshot: Snapshot, requests: Requests, *others: Any) -> np.ndarray:
    """Calls `function(packings, shared features, records, masks, own features, *others)` on pieces of one shape."""
    records, masks, own = requests[:3]
    shared = snapshot.arms.packed if snapshot.arms.encoder and own is None else None
    (shared, wide), (own, slots) = padded(shared, masks), padded(own, masks)
    masks = wide if own is None else slots
    common = snapshot.packings, shared
    if len(records) == 1:
        return np.asarray(function(*common, records, masks, own, *others))
    pieces = chunks(
        records, masks, own, *others, size=max(min(sizes.ROWS_IN_CHUNK, sizes.ARMS_SCORED // masks.shape[1]), 1)
    )
    return np.concatenate([function(*common, *piece[:-1]) for piece in pieces])[: len(records)]


def scores_of(snapshot: Snapshot, requests: Requests) -> Scores:
    """Scores each slot."""
    scores, costs = unpriced(snapshot, requests), snapshot.costs
    if costs is None:
        return scores
    scores = scores._replace(cost=scores.cost * np.where(scores.arms < 0, 1, costs.factors[scores.arms]))
    return scores if costs.budget is None else under(snapshot, scores, costs.allowed)


def under(snapshot: Snapshot, scores: Scores, allowed: float) -> Scores:
    """Returns the scores with the probabilities of another budget."""
    assert snapshot.costs is not None
    chances = prices.within(scores, snapshot.costs.curve, allowed, epsilon_of(snapshot.agent) or 0)
    return scores._replace(probability=chances)


def unpriced(snapshot: Snapshot, requests: Requests) -> Scores:
    """Does as `scores_of` does, without a budget, and with costs that lack their arms' factors."""
    models = snapshot.agent, snapshot.state, *(snapshot.costs[:2] if snapshot.costs else (None, None))
    found = over_requests(functools.partial(_scored, models), snapshot, requests)[
        ..., : requests.masks.shape[1]
    ].swapaxes(0, 1)
    mean, bonus, probability, on_trial = found[:4]
    careful, masks = mean if snapshot.arms.encoder else np.where(on_trial > 0, -np.inf, mean + bonus), requests.masks
    scores = Scores(
        snapshot.turned(mean), bonus, probability * masks, mean + bonus, careful, masks, on_trial > 0, requests.arms
    )
    if (costs := snapshot.costs) is None:
        return scores
    relative = np.where(costs.totals[0] > 0, found[4], 1)
    return scores._replace(cost=np.maximum(relative, LEAST_RELATIVE_COST) * costs.units)


@functools.partial(compiled, static_argnums=1)
def _scored(models: Any, packings: Packings, arms: Any, records: Array, masks: Array, own: Any) -> Array:
    agent, state, cost_agent, cost_state = models

    def one(row: tuple[Array, Array, Any]) -> Array:
        context, mask, limit = packings.context(row[0], arms if own is None else row[2]), row[1], NewArmLimit(agent)
        decision = agent.select(jax.random.key(0), state, context, jnp.ones_like(mask))
        parts = [
            decision.mean,
            decision.bonus,
            limit.probabilities(state, context, mask),
            limit.on_trial(state, context, mask),
        ]
        parts += [cost_agent.select(jax.random.key(0), cost_state, context).mean] if cost_agent else []
        return jnp.nan_to_num(jnp.stack(parts, dtype=jnp.float32))

    if len(masks) == 1:  # in a batch, both sides of a branch would run
        return one(take((records, masks, own), 0))[None]
    return lax.map(one, (records, masks, own), batch_size=min(sizes.ROWS_SCORED, len(masks)))
