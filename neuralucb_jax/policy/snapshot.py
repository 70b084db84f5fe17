"""A policy's immutable contents, and the pure functions that return changed copies of them."""

import secrets
import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from neuralucb_jax._core.discount import may_discount
from neuralucb_jax.agents.user import UserAgent
from neuralucb_jax.learners.state import State
from neuralucb_jax.logs.arms import Arms, keyed, new_arms
from neuralucb_jax.logs.encoder import Encoder, Packings, as_mapping
from neuralucb_jax.logs.fields import Field
from neuralucb_jax.logs.learned import Learned
from neuralucb_jax.logs.schema import FieldOptions, field_of_example, useful
from neuralucb_jax.policy.agents import embeds, is_linear, takes_raw_inputs
from neuralucb_jax.policy.costs import Costs
from neuralucb_jax.tables.words import as_names, flattened, fold, listed, missing_words, spelling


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
    learned: Learned = Learned()
    ceiling: float | None = None  # if it minimises a loss, its agent's reward is this less the loss
    options: Mapping[str, Any] = MappingProxyType({})  # the `default_reward`, `combine` and `wait` of its last log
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

    @property
    def reading(self) -> dict[str, Any]:
        """What a reader must know of it, where a file could be read in several ways."""
        kinds = {field.name: type(field).__name__ for field in self.all_fields}
        arms = {fold(str(name)) for name in self.arms.names.values()}
        return {"fields": kinds, "arms": arms, "as_of_0_3": bool(self.options.get("as_of_0_3"))}

    def choosing_its_discount(self, may: bool) -> Self:
        """Leaves the discount to the logs, if it `may` and the agent has none."""
        return self._replace(
            sets_discount=may and not isinstance(self.agent, UserAgent) and not may_discount(self.agent)
        )

    def with_discount(self, discount: float | None) -> Self:
        """Fixes the discount for good, if one is given."""
        if discount is None:
            return self
        if isinstance(self.agent, UserAgent):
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
    return FieldOptions(
        *asked,
        is_fresh and not takes_raw_inputs(agent),
        is_fresh,
        embeds(agent),
        is_linear(agent),
        True,
        as_names(design.keep),
    )


def from_example(agent: Any, arms: Any, example: Any, design: Design) -> Snapshot:
    """Starts a policy from its arms and one record."""
    options = field_options(agent, design)
    record = flattened(as_mapping(example, "example"), whole=options.categorical, parses=True)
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
    if costs := snapshot.costs:
        changed = [arms.actions[key] for key, old in snapshot.arms.features.items() if arms.features[key] != old]
        costs = costs.with_arms(snapshot.arms.keys, arms.keys).forgetting(changed)
    return snapshot._replace(agent=agent, state=state, arms=arms, costs=costs)


def without_arms(snapshot: Snapshot, names: Any) -> Snapshot:
    """Drops arms."""
    keys = set(map(snapshot.arms.find, keyed(names).values()))
    agent, state, arms = snapshot.agent, snapshot.state, snapshot.arms.dropping(keys)
    if not arms.encoder:
        agent, state = agent.drop_arms(state, [i for key, i in snapshot.arms.actions.items() if key in keys])
    costs = snapshot.costs and snapshot.costs.with_arms(snapshot.arms.keys, arms.keys)
    return snapshot._replace(agent=agent, state=state, arms=arms, costs=costs)
