"""Teaches a policy one reward."""

import functools
import reprlib
from typing import Any, NamedTuple

import jax
import numpy as np

from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.base import Agent, has_own_methods
from neuralucb_jax.learners.state import State
from neuralucb_jax.logs.arms import OFFERED, as_name
from neuralucb_jax.logs.encoder import Packings, as_mapping
from neuralucb_jax.logs.values import as_number, key_of
from neuralucb_jax.policy.agents import needs_unit_rewards
from neuralucb_jax.policy.snapshot import Snapshot

UNIT_REWARDS = 'For other rewards, build the policy with `loss="squared"` (`--loss squared`).'


class Played(NamedTuple):
    """A choice, encoded."""

    record: np.ndarray
    features: Any  # [1, ...], or None
    action: int
    place: int  # among the policy's arms, or −1 for one that was only offered
    offered: Any  # the keys of the arms on offer, or None for all


def updated(snapshot: Snapshot, name: Any, record: Any, features: Any, reward: Any) -> tuple[Snapshot, Played | None]:
    """Learns from one reward, unless its arm has been dropped."""
    snapshot.check_learns()
    arms, name, reward = snapshot.arms, as_name(name), checked_reward(snapshot, reward)
    key = key_of(name) if arms.encoder and features is not None else arms.find(name)
    offered = as_mapping(record, "The choice's record").get(OFFERED)
    record = snapshot.encoder.clean(record, "The choice's record")
    if key in arms.dropped:
        return snapshot._replace(num_discarded=snapshot.num_discarded + 1), None
    encoder, place = snapshot.encoder.with_record(record), arms.actions.get(key, -1)
    played = Played(encoder.encode(record), None, place, place, offered)
    if arms.encoder:
        features = arms.features[key] if features is None else arms.clean(name, features)
        arms = arms.with_played(name, features)
        played = played._replace(features=arms.encode(name, features)[None], action=0)
    state = learn_one(snapshot.agent, snapshot.state, snapshot.packings, played, reward)
    return snapshot._replace(state=state, encoder=encoder, arms=arms), played


def checked_reward(snapshot: Snapshot, reward: Any) -> float:
    """Returns the reward for its agent, or refuses one that it cannot learn."""
    try:
        number = as_number(reward)
    except ValueError:
        number = None
    if number is None:
        raise ValueError(f"reward must be one finite number, but it is {reprlib.repr(reward)}.")
    if not 0 <= snapshot.turned(number) <= 1 and needs_unit_rewards(snapshot.agent):
        low, high = sorted(map(snapshot.turned, (0, 1)))
        raise ValueError(
            f"reward is {number:g}, but this policy's logistic loss takes from {low:g} to {high:g}. {UNIT_REWARDS}"
        )
    return snapshot.turned(number)


def learn_one(agent: Any, state: State, packings: Packings, played: Played, reward: float) -> State:
    """Does the agent's `update`. Between two trainings, what has not changed is not copied, such as tables of ids."""
    row = agent, state, packings, played.record, played.features, played.action, reward
    if has_own_methods(agent):
        new = _update(*row)
    else:
        changed, is_due = _observe(*row)
        leaves, structure = jax.tree.flatten(state)
        new = jax.tree.unflatten(structure, [changed.get(index, leaf) for index, leaf in enumerate(leaves)])
        new = agent.train(new) if np.asarray(is_due) else new
    if np.asarray(new.num_rejected) != np.asarray(state.num_rejected):
        raise ValueError("The reward or a number in the record is too large to learn from. Rescale it.")
    return new


@functools.partial(compiled, static_argnums=2)
def _update(agent: Any, state: State, packings: Packings, record: Any, arm: Any, action: Any, reward: Any) -> State:
    return agent.update(state, packings.context(record, arm), action, reward)


@functools.partial(compiled, static_argnums=2)
def _observe(agent: Agent, state: State, packings: Packings, record: Any, arm: Any, action: Any, reward: Any) -> Any:
    new = (player := agent.player(state)).observe_one(state, packings.context(record, arm), action, reward)
    is_due = bool(player.learner.period) and player.due(state, new, 1, has_all=False).times > 0
    pairs = enumerate(zip(jax.tree.leaves(state), jax.tree.leaves(new), strict=True))
    return {index: leaf for index, (old, leaf) in pairs if leaf is not old}, is_due
