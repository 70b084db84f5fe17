"""Chooses arms for records."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from neuralucb_jax._core import sizes
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.offline.chunks import chunks
from neuralucb_jax.policy.arms import Arms, Name, as_list, keyed
from neuralucb_jax.policy.caution import Cautious
from neuralucb_jax.policy.snapshot import Packings, Snapshot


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


class _Offer(NamedTuple):
    """The arms on offer in one request. `keys[action]` is the key of the arm that an action stands for."""

    keys: Sequence[str]
    names: Mapping[str, Name]
    features: Mapping[str, dict[str, Any]]
    packed: np.ndarray | None
    mask: np.ndarray | None


def choose(snapshot: Snapshot, count: Callable[[], int], record: Any, offered: Any) -> Choice:
    """Makes one choice. `count` returns its serial number, and is called only after the request has been checked."""
    record, offer = snapshot.encoder.clean(record), _offer(snapshot.arms, offered)
    packed = snapshot.encoder.encode(record)
    seeds = np.array(_seeds(snapshot, count(), packed), np.uint32)
    decision = _select(snapshot.agent, snapshot.state, snapshot.packings, offer.packed, offer.mask, seeds, packed)
    action, propensity = np.asarray(decision).tolist()
    key = offer.keys[int(action)]
    features = offer.features.get(key)
    return Choice(offer.names[key], propensity, record, None if features is None else dict(features))


def choose_all(snapshot: Snapshot, count: int, packed: np.ndarray) -> tuple[list[Name], np.ndarray]:
    """Returns the arms and the propensities that `choose` would give for packed records in turn."""
    offer = _offer(snapshot.arms, None)
    seeds = np.array([_seeds(snapshot, count + index, row) for index, row in enumerate(packed)], np.uint32)
    common = snapshot.agent, snapshot.state, snapshot.packings, offer.packed, offer.mask
    parts = [np.asarray(_select_all(*common, each, rows)) for rows, each, _ in chunks(packed, seeds)]
    actions, propensities = np.concatenate(parts)[: len(packed)].T
    return [offer.names[offer.keys[int(action)]] for action in actions], propensities


def _seeds(snapshot: Snapshot, count: int, packed: np.ndarray) -> tuple[int, ...]:
    """Seeds a choice. The record's hash is included, so even servers with one seed do not explore in step."""
    return snapshot.draws, count % 2**32, zlib.crc32(packed.tobytes())


def _offer(arms: Arms, offered: Any) -> _Offer:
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
        return _Offer(arms.keys, names, features, None, mask)
    if isinstance(offered, Mapping):
        packed = np.stack([arms.encode(names[key], features[key]) for key in keys])
    else:
        packed = arms.packed if offered is None else arms.packed[[arms.actions[key] for key in keys]]
    # Padded to a power of two, so that offers of any size need only a few programs.
    places = np.arange(max(1 << (len(keys) - 1).bit_length(), sizes.FEWEST_OFFERED))
    return _Offer(keys, names, features, packed[places % len(keys)], places < len(keys))


def _decide(agent: Any, state: Any, packings: Packings, arms: Any, mask: Any, seeds: Any, record: Any) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]), seeds[2])
    decision = Cautious(agent).select(key, state, packings.context(record, arms), mask)
    return jnp.stack([decision.action.astype(jnp.float32), decision.propensity.astype(jnp.float32)])


_select = compiled(_decide, static_argnums=2)


@functools.partial(compiled, static_argnums=2)
def _select_all(
    agent: Any, state: Any, packings: Packings, arms: Any, mask: Any, seeds: Array, records: Array
) -> Array:
    return lax.map(lambda row: _decide(agent, state, packings, arms, mask, *row), (seeds, records))
