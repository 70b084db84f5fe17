"""Gives each arm's mean, bonus, cost and probability for many records."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.logs.arms import Arms, Name, as_list, keyed
from neuralucb_jax.logs.encoder import Packings
from neuralucb_jax.offline.chunks import chunks
from neuralucb_jax.policy import prices
from neuralucb_jax.policy.agents import epsilon_of
from neuralucb_jax.policy.new_arms import NewArmLimit
from neuralucb_jax.policy.prices import Scores
from neuralucb_jax.policy.snapshot import Snapshot

LEAST_RELATIVE_COST = 0.05  # of its arm's average, below which a regression's guess is not believed


class Offer(NamedTuple):
    """The arms on offer in one request. `keys[action]` is the key of the arm that an action stands for."""

    keys: Sequence[str]
    names: Mapping[str, Name]
    features: Mapping[str, dict[str, Any]]
    packed: np.ndarray | None
    mask: np.ndarray

    def padded(self, masks: np.ndarray) -> np.ndarray:
        """Turns masks over the `keys` into masks over the actions."""
        return np.pad(masks, ((0, 0), (0, len(self.mask) - len(self.keys))))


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
    # Padded to a power of two, so that offers of any size need only a few programs.
    places = np.arange(max(1 << (len(keys) - 1).bit_length(), sizes.FEWEST_OFFERED))
    return Offer(keys, names, features, packed[places % len(keys)], places < len(keys))


def scores_of(snapshot: Snapshot, records: np.ndarray, masks: np.ndarray, offer: Offer | None = None) -> Scores:
    """Scores packed records. `masks` [rows, arms] says which of the `offer`'s arms each may get, by default of all."""
    scores, costs = unpriced(snapshot, records, masks, offer := offer or offer_of(snapshot.arms)), snapshot.costs
    if costs is None:
        return scores
    factors = np.append(costs.factors, 1)[[snapshot.arms.actions.get(key, -1) for key in offer.keys]]
    scores = scores._replace(cost=scores.cost * factors)
    return scores if costs.budget is None else under(snapshot, scores, costs.allowed)


def under(snapshot: Snapshot, scores: Scores, allowed: float) -> Scores:
    """Returns the scores with the probabilities of another budget."""
    assert snapshot.costs is not None
    return scores._replace(
        probability=prices.within(scores, snapshot.costs.curve, allowed, epsilon_of(snapshot.agent) or 0)
    )


def unpriced(snapshot: Snapshot, records: np.ndarray, masks: np.ndarray, offer: Offer) -> Scores:
    """Does as `scores_of` does, without a budget, and with costs that lack their arms' factors."""
    size = 1 if len(records) == 1 else max(min(sizes.ROWS_IN_CHUNK, sizes.ARMS_SCORED // len(offer.mask)), 1)

    def over_rows(function: Any, agent: Any, state: Any) -> np.ndarray:
        pieces = chunks(records, offer.padded(masks), size=size)
        parts = [np.asarray(function(agent, state, snapshot.packings, offer.packed, *piece[:2])) for piece in pieces]
        return np.nan_to_num(np.concatenate(parts)[: len(records), ..., : len(offer.keys)])

    mean, bonus, probability, on_trial = np.moveaxis(over_rows(_scored, snapshot.agent, snapshot.state), 1, 0)
    careful = mean if snapshot.arms.encoder else np.where(on_trial > 0, -np.inf, mean + bonus)
    scores = Scores(snapshot.turned(mean), bonus, probability * masks, mean + bonus, careful, masks, on_trial > 0)
    if (costs := snapshot.costs) is None:
        return scores
    relative = np.where(costs.totals[0] > 0, over_rows(_means, costs.agent, costs.state), 1)
    return scores._replace(cost=np.maximum(relative, LEAST_RELATIVE_COST) * costs.units)


@functools.partial(compiled, static_argnums=2)
def _scored(agent: Any, state: Any, packings: Packings, arms: Any, records: Array, masks: Array) -> Array:
    def one(row: tuple[Array, Array]) -> Array:
        context, mask, limit = packings.context(row[0], arms), row[1], NewArmLimit(agent)
        decision = agent.select(jax.random.key(0), state, context, jnp.ones_like(mask))
        parts = decision.mean, decision.bonus, limit.probabilities(state, context, mask)
        return jnp.stack([*parts, limit.on_trial(state, context, mask)], dtype=jnp.float32)

    return lax.map(one, (records, masks), batch_size=min(sizes.ROWS_SCORED, len(masks)))


@functools.partial(compiled, static_argnums=2)
def _means(agent: Any, state: Any, packings: Packings, arms: Any, records: Array, masks: Array) -> Array:
    return jax.vmap(lambda record: agent.select(jax.random.key(0), state, packings.context(record, arms)).mean)(records)
