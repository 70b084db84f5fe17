"""A policy's immutable contents, and the pure functions that return changed copies of them."""

import reprlib
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from neuralucb_jax._core.discount import may_discount
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.guest import Guest
from neuralucb_jax.agents.state import State
from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.policy.agents import embeds, is_linear, needs_unit_rewards, takes_raw_inputs
from neuralucb_jax.policy.arms import Arms, as_name, keyed, new_arms
from neuralucb_jax.policy.encoder import Encoder, Packing, as_mapping
from neuralucb_jax.policy.fields import Field
from neuralucb_jax.policy.schema import Wishes, field_of_example
from neuralucb_jax.policy.values import as_number, key_of
from neuralucb_jax.tables.words import as_names, listed, missing_words, spelling

UNIT_REWARDS = 'For other rewards, build the policy with agent=Auto(loss="squared").'


class Packings(NamedTuple):
    """How a policy's contexts are packed. It is static in the compiled programs."""

    record: Packing
    arm: Packing | None

    def context(self, record: Any, arms: Any) -> Any:
        """Unpacks a record, and the arms on offer if they have features."""
        shared = self.record.context(record)
        return Candidates(shared, self.arm.context(arms)) if self.arm else shared


class Snapshot(NamedTuple):
    """A policy at one moment. Nothing in it is ever changed, so any number of threads may read it."""

    agent: Any
    state: State
    encoder: Encoder
    arms: Arms
    seed: int  # of its learning
    draws: int  # the seed of its choices, which is not saved
    roles: Mapping[str, str | None]  # the names of the action, reward, propensity and time columns in the first log
    num_discarded: int = 0
    num_choices: int = 0  # as of saving. `Policy` keeps the running count
    is_serving_only: bool = False
    sets_discount: bool = False  # from what predicts each log's newest rows best
    fingerprints: tuple[tuple[int, int], ...] = ()  # of the logs that it has learned, each after its number of rows

    @property
    def all_fields(self) -> list[Field]:
        """The fields of the records and of the arms."""
        return [*self.encoder.fields, *(self.arms.encoder.fields if self.arms.encoder else ())]

    def choosing_its_discount(self, may: bool) -> Self:
        """Leaves the discount to the logs, if it `may` and the agent has none."""
        return self._replace(sets_discount=may and not isinstance(self.agent, Guest) and not may_discount(self.agent))

    def with_discount(self, discount: float | None) -> Self:
        """Fixes the discount for good, if one is given."""
        if discount is None:
            return self
        if isinstance(self.agent, Guest):
            raise ValueError("An agent of your own keeps its own memory, so it takes no discount.")
        return self._replace(agent=self.agent.replace(discount=discount), sets_discount=False)

    @property
    def packings(self) -> Packings:
        """How its contexts are packed."""
        return Packings(self.encoder.packing, self.arms.encoder.packing if self.arms.encoder else None)

    def check_learns(self) -> None:
        """Raises if the policy cannot learn, because it was saved without its replay buffer."""
        if self.is_serving_only:
            raise ValueError("This policy was saved with serving_only=True, so it cannot learn. Load a whole one.")


def started(
    agent: Any, encoder: Encoder, arms: Arms, seed: int | None, roles: Mapping[str, str | None], variables: Any
) -> Snapshot:
    """Returns a policy that has learned nothing. Without a `seed`, its choices are drawn afresh."""
    draws = secrets.randbits(32) if seed is None else seed
    blank = Snapshot(agent, None, encoder, arms, seed or 0, draws, roles)  # type: ignore[arg-type]
    record, arm = (p and np.zeros((1, p.width + len(p.categories)), np.float32) for p in blank.packings)
    context = blank.packings.context(np.asarray(record)[0], arm)
    return blank._replace(state=agent.init(jax.random.key(blank.seed), context, variables=variables))


def wishes_for(agent: Any, categorical: Any, capacity: Any, missing: Any, variables: Any) -> Wishes:
    """Collects the user's options and the agent's needs, from which the fields are chosen."""
    is_fresh = variables is None  # a pretrained network needs its numbers as they are, with no columns added
    standardises = is_fresh and not takes_raw_inputs(agent)
    return Wishes(
        as_names(categorical), capacity, missing_words(missing), standardises, is_fresh, embeds(agent), is_linear(agent)
    )


def from_example(agent: Any, arms: Any, example: Any, wishes: Wishes, seed: int | None, variables: Any) -> Snapshot:
    """Starts a policy from its arms and one record."""
    record = {str(name): value for name, value in as_mapping(example, "example").items()}
    fields = tuple(field_of_example(name, [value], wishes) for name, value in record.items())
    described = None
    if isinstance(arms, Mapping):
        rows = [as_mapping(features, f"The arm {name!r}") for name, features in arms.items()]
        names = dict.fromkeys(name for row in rows for name in row)
        described = [field_of_example(str(name), [row.get(name) for row in rows], wishes) for name in names]
    present = [field.name for field in (*fields, *(described or ()))]
    if unknown := [name for name in wishes.categorical if spelling([name], present) is None]:
        raise ValueError(f"categorical names {listed(unknown)}, but the fields are {listed(present) or 'none'}.")
    encoder, arm_encoder = wishes.encoders(fields, described, len(arms))
    return started(agent, encoder, Arms({}, encoder=arm_encoder).adding(arms), seed, {}, variables)


def with_arms(snapshot: Snapshot, added: Any) -> Snapshot:
    """Adds arms."""
    arms = snapshot.arms.adding(new_arms(added))
    agent, state, count = snapshot.agent, snapshot.state, len(arms.names) - len(snapshot.arms.names)
    if count and not arms.encoder:
        agent, state = agent.add_arms(state, count)
    return snapshot._replace(agent=agent, state=state, arms=arms)


def without_arms(snapshot: Snapshot, names: Any) -> Snapshot:
    """Drops arms."""
    keys = set(map(snapshot.arms.find, keyed(names).values()))
    agent, state, arms = snapshot.agent, snapshot.state, snapshot.arms.dropping(keys)
    if not arms.encoder:
        agent, state = agent.drop_arms(state, [i for key, i in snapshot.arms.actions.items() if key in keys])
    return snapshot._replace(agent=agent, state=state, arms=arms)


def updated(snapshot: Snapshot, name: Any, record: Any, features: Any, reward: Any) -> Snapshot:
    """Learns from one reward."""
    snapshot.check_learns()
    arms, name, reward = snapshot.arms, as_name(name), _checked_reward(snapshot.agent, reward)
    key = key_of(name) if arms.encoder and features is not None else arms.find(name)
    record = snapshot.encoder.clean(record, "The choice's record")
    if key in arms.dropped:
        return snapshot._replace(num_discarded=snapshot.num_discarded + 1)
    encoder, action, played = snapshot.encoder.with_record(record), arms.actions.get(key), None
    if arms.encoder:
        features = arms.features[key] if features is None else arms.clean(name, features)
        arms = arms.with_played(name, features)
        action, played = 0, arms.encode(name, features)[None]
    state = _update(snapshot.agent, snapshot.state, snapshot.packings, encoder.encode(record), played, action, reward)
    if np.asarray(state.num_rejected) != np.asarray(snapshot.state.num_rejected):
        raise ValueError("The reward or a number in the record is too large to learn from. Rescale it.")
    return snapshot._replace(state=state, encoder=encoder, arms=arms)


def _checked_reward(agent: Any, reward: Any) -> float:
    try:
        number = as_number(reward)
    except ValueError:
        number = None
    if number is None:
        raise ValueError(f"reward must be one finite number, but it is {reprlib.repr(reward)}.")
    if not 0 <= number <= 1 and needs_unit_rewards(agent):
        raise ValueError(f"reward is {number:g}, but this policy's logistic loss takes from 0 to 1. {UNIT_REWARDS}")
    return number


def _learn_one(agent: Any, state: State, packings: Packings, record: Any, arm: Any, action: Any, reward: Any) -> State:
    return agent.update(state, packings.context(record, arm), action, reward)


_update = compiled(_learn_one, static_argnums=2)
