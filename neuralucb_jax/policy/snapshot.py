"""A policy's immutable contents, and the pure functions that return changed copies of them."""

import functools
import reprlib
import secrets
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from neuralucb_jax._core.discount import may_discount
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents.guest import Guest
from neuralucb_jax.agents.playing import has_own_methods, observed
from neuralucb_jax.agents.state import State
from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.policy.agents import embeds, is_linear, needs_unit_rewards, takes_raw_inputs
from neuralucb_jax.policy.arms import OFFERED, Arms, as_name, keyed, new_arms
from neuralucb_jax.policy.costs import Costs
from neuralucb_jax.tables.encoder import Encoder, Packing, as_mapping
from neuralucb_jax.tables.fields import Field
from neuralucb_jax.tables.schema import FieldOptions, field_of_example, useful
from neuralucb_jax.tables.values import as_number, key_of
from neuralucb_jax.tables.words import as_names, flattened, listed, missing_words, spelling

UNIT_REWARDS = 'For other rewards, build the policy with `loss="squared"` (`--loss squared`).'


class Design(NamedTuple):
    """What only a first log decides. `Policy.from_logs` documents each."""

    arm_features: Any = None
    categorical: Any = None
    numeric: Any = None
    keep: Any = None
    missing: Any = None
    capacity: Any = None
    agent: Any = None
    loss: str | None = None
    epsilon: float | None = None
    seed: int | None = None
    variables: Any = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Picks them from a function's arguments."""
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})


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
    roles: Mapping[str, str | None]  # the columns of the first log that are no fields, by their roles
    num_discarded: int = 0
    num_choices: int = 0  # as of saving. `Policy` keeps the running count
    is_serving_only: bool = False
    sets_discount: bool = False  # from what predicts each log's newest rows best
    fingerprints: tuple[tuple[int, int], ...] = ()  # of the logs that it has learned, each after its number of rows
    ceiling: float | None = None  # if it minimises a loss, its agent's reward is this less the loss
    default_reward: float | None = None
    costs: Costs | None = None

    def turned(self, values: Any) -> Any:
        """Turns a log's outcomes into its agent's rewards, or back."""
        return values if self.ceiling is None else self.ceiling - values

    @property
    def has_budget(self) -> bool:
        """Whether its costs are limited."""
        return self.costs is not None and self.costs.budget is not None

    @property
    def example(self) -> tuple[np.ndarray, Any]:
        """A packed record and its context."""
        record, arm = (p and np.zeros((1, p.width + len(p.categories)), np.float32) for p in self.packings)
        return (packed := np.asarray(record)[0]), self.packings.context(packed, arm)

    def with_costs(self) -> Self:
        """Starts to keep costs, unless it does already."""
        (record, context), sizes = self.example, (len(self.arms.names), bool(self.arms.encoder))
        return self._replace(costs=self.costs or Costs.create(context, len(record), *sizes))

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
    return blank._replace(state=agent.init(jax.random.key(blank.seed), blank.example[1], variables=variables))


def field_options(agent: Any, design: Design) -> FieldOptions:
    """Collects the user's options and the agent's needs, from which the fields are chosen."""
    is_fresh = design.variables is None  # a pretrained network needs its numbers as they are, with no columns added
    asked = as_names(design.categorical), as_names(design.numeric), missing_words(design.missing), design.capacity
    return FieldOptions(*asked, is_fresh and not takes_raw_inputs(agent), is_fresh, embeds(agent), is_linear(agent))


def from_example(agent: Any, arms: Any, example: Any, design: Design) -> Snapshot:
    """Starts a policy from its arms and one record."""
    options, record = field_options(agent, design), flattened(as_mapping(example, "example"))
    fields, notes = useful({name: field_of_example(name, [value], options) for name, value in record.items()})
    described, names = None, []
    if isinstance(arms, Mapping):
        rows = [flattened(as_mapping(features, f"The arm {name!r}")) for name, features in arms.items()]
        names = list(dict.fromkeys(name for row in rows for name in row))
        described, more = useful(
            {name: field_of_example(name, [row.get(name) for row in rows], options) for name in names}
        )
        notes += more
    for option in ("categorical", "numeric"):
        if unknown := [name for name in getattr(options, option) if spelling([name], [*record, *names]) is None]:
            raise ValueError(
                f"{option} names {listed(unknown)}, but the fields are {listed([*record, *names]) or 'none'}."
            )
    if notes:
        warnings.warn(f"Among the example's fields: {'; '.join(notes)}.", stacklevel=3)
    encoder, arm_encoder = options.encoders(fields, described, len(arms))
    return started(agent, encoder, Arms({}, encoder=arm_encoder).adding(arms), design.seed, {}, design.variables)


def with_arms(snapshot: Snapshot, added: Any) -> Snapshot:
    """Adds arms."""
    arms = snapshot.arms.adding(new_arms(added))
    agent, state, count = snapshot.agent, snapshot.state, len(arms.names) - len(snapshot.arms.names)
    if count and not arms.encoder:
        agent, state = agent.add_arms(state, count)
    costs = snapshot.costs and snapshot.costs.with_arms(snapshot.arms.keys, arms.keys)
    return snapshot._replace(agent=agent, state=state, arms=arms, costs=costs)


def without_arms(snapshot: Snapshot, names: Any) -> Snapshot:
    """Drops arms."""
    keys = set(map(snapshot.arms.find, keyed(names).values()))
    agent, state, arms = snapshot.agent, snapshot.state, snapshot.arms.dropping(keys)
    if not arms.encoder:
        agent, state = agent.drop_arms(state, [i for key, i in snapshot.arms.actions.items() if key in keys])
    costs = snapshot.costs and snapshot.costs.with_arms(snapshot.arms.keys, arms.keys)
    return snapshot._replace(agent=agent, state=state, arms=arms, costs=costs)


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
    arms, name, reward = snapshot.arms, as_name(name), _checked_reward(snapshot, reward)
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


def _checked_reward(snapshot: Snapshot, reward: Any) -> float:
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
def _observe(agent: Any, state: State, packings: Packings, record: Any, arm: Any, action: Any, reward: Any) -> Any:
    new, is_due = observed(agent, state, packings.context(record, arm), action, reward)
    pairs = enumerate(zip(jax.tree.leaves(state), jax.tree.leaves(new), strict=True))
    return {index: leaf for index, (old, leaf) in pairs if leaf is not old}, is_due
