"""A mixture of agents, each weighted by how well it predicted rewards before it learned from them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from neuralucb_jax.agents.base import Agent, has_own, has_own_methods
from neuralucb_jax.agents.user import UserAgent, as_pytree
from neuralucb_jax.learners.mixture import Mixture


class Blend(Agent):
    """Mixes the means and the bonuses of several agents, and favours those that predict the rewards best.

    All members learn from every reward, and a row that one rejects is rejected by all. Each is judged by its squared
    errors on rewards that it had not yet learned from, over about the last third of the rounds. The blend's own `rule`
    decides. Its `exploration`, `regularization` and `discount` multiply the members', and a `radius` replaces theirs.
    Its state's `params` is the tuple of the members', and its `gamma` is 1, since each member has its own.

    Args:
        members: agents with the same `num_arms`, whose settings a sweep reaches as "members.0.exploration". Networks
            must have the same `train_every`. One of your own needs `init`, `select` and `update`. The blend reads the
            mean and the bonus of its `select`, and leaves its regularisation and its memory to it.
    """

    algorithm = "Blend"
    _may_train = True

    members: Sequence[Any]
    num_arms: int | None = dataclasses.field(default=None, init=False, metadata={"pytree_node": False})

    def __post_init__(self) -> None:
        if not isinstance(self.members, tuple | list) or not self.members:
            raise ValueError(f"members must be a tuple of agents, but it is {self.members!r}.")
        arms = {getattr(member, "num_arms", None) for member in self.members if not _is_users(member)}
        arms |= {getattr(member, "num_arms", None) for member in self.members} - {None}
        if len(arms) > 1:
            raise ValueError(f"The members must all have the same num_arms, but there are {arms}.")
        self._set("members", tuple(as_pytree("A member", member) for member in self.members))
        self._set("num_arms", arms.pop() if arms else None)
        if len(schedules := {member.assemble().period for member in self._agents} - {0}) > 1:
            raise ValueError(f"The members train together, so they need the same train_every, but it is {schedules}.")
        super().__post_init__()

    def assemble(self) -> Mixture:
        members = (
            member.replace(
                regularization=self.regularization * member.regularization,
                discount=self.discount * member.discount,
                radius=self.radius or member.radius,
            )
            for member in self._agents
        )
        return Mixture(tuple(member.assemble() for member in members), self.exploration, self.discount)

    def in_dtype(self, dtype: Any) -> Self:
        for member in self._agents:
            member.in_dtype(dtype)
        return super().in_dtype(dtype)

    def with_num_arms(self, num_arms: int) -> Self:
        return self.replace(members=[member.with_num_arms(num_arms) for member in self._agents])

    def static_settings(self) -> dict[str, str]:
        each = enumerate(member.static_settings() for member in self._agents)
        members = {f"members.{index}.{name}": value for index, own in each for name, value in own.items()}
        return super().static_settings() | {"members": "sequence"} | members

    @property
    def _agents(self) -> list[Agent]:
        return [UserAgent(self.num_arms, agent=member) if _is_users(member) else member for member in self.members]


def _is_users(member: Any) -> bool:
    return not isinstance(member, UserAgent) and (has_own_methods(member) or has_own(member, "init"))
