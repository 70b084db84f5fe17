"""Agents that are mixtures of others."""

import dataclasses
from collections.abc import Iterator, Sequence

from neuralucb_jax._core import tuning
from neuralucb_jax._core.discount import AnyDiscount, NoDiscount
from neuralucb_jax._core.settings import check_choice, static
from neuralucb_jax.agents.base import Agent, overrides
from neuralucb_jax.agents.designs import Design, design, is_built_in, layout_of
from neuralucb_jax.agents.neural import NeuralUCB
from neuralucb_jax.means.base import TrainedMean
from neuralucb_jax.means.evidence import EvidenceRidge
from neuralucb_jax.means.losses import LOSSES


class Blend(Agent):
    """Mixes the means and the bonuses of several agents, and favours those that predict the rewards best.

    All members learn from every reward, and a row that one rejects is rejected by all. Each is judged by its squared
    errors on rewards that it had not yet learned from, over about the last third of the rounds. The blend's own `rule`
    decides. Its `exploration`, `regularization` and `discount` multiply the members', and a `radius` replaces theirs.
    Its state's `params` is the tuple of the members', and its `gamma` is 1, since each member has its own.

    Args:
        members: agents of this library, all with the same `num_arms`. Networks must have the same `train_every`.
            A sweep reaches their settings as "members.0.exploration".
    """

    members: Sequence[Agent]
    num_arms: int | None = dataclasses.field(default=None, init=False, metadata={"pytree_node": False})

    def __post_init__(self) -> None:
        members = self.members if isinstance(self.members, tuple | list) else ()
        if not members or not all(map(is_built_in, members)):
            raise ValueError(f"members must be a tuple of this library's agents, but it is {self.members!r}.")
        if any(overrides(member, "init", "select", "observe", "train", "update") for member in members):
            raise ValueError("A blend does not call its members' methods, so it cannot take one that overrides them.")
        arms = {member.num_arms for member in members}
        if len(arms) > 1:
            raise ValueError(f"The members must all have the same num_arms, but there are {arms}.")
        if len(schedules := set(_schedules(members))) > 1:
            raise ValueError(f"The members train together, so they need the same train_every, but it is {schedules}.")
        self._set("members", tuple(members))
        self._set("num_arms", arms.pop())
        super().__post_init__()


def _schedules(agents: Sequence[Agent]) -> Iterator[int]:
    for agent in agents:
        _, mean, _, members = design(agent, NoDiscount())
        yield from [mean.train_every] if isinstance(mean, TrainedMean) else _schedules(members)


class Auto(Agent, kw_only=True):
    """The agent to use when nothing is known: a blend of a ridge regression and `NeuralUCB`, for raw inputs.

    The regression sets its own λ, and becomes each arm's average where the context says nothing. So `Auto` behaves
    like an A/B test's bandit, like a linear one or like a network, whichever the rewards bear out. The settings of
    `Agent` act as they do in a `Blend`.

    Args:
        loss: the network's: "squared" for any real reward, or "logistic" for rewards from 0 to 1.
    """

    loss: str = static(default="squared")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("loss", self.loss, LOSSES)


class SelfTuningRidge(Agent, kw_only=True):
    """The linear member of `Auto`."""

    exploration: float = tuning.EVIDENCE_EXPLORATION


@design.register
def _blend(agent: Blend, discount: AnyDiscount) -> Design:
    return Design("Blend", members=agent.members)


@design.register
def _auto(agent: Auto, discount: AnyDiscount) -> Design:
    network = NeuralUCB(agent.num_arms, loss=agent.loss)
    network = network.replace(exploration=tuning.BLENDED_EXPLORATION[agent.loss] * network.exploration)
    return Design("Auto", members=(SelfTuningRidge(agent.num_arms), network))


@design.register
def _ridge(agent: SelfTuningRidge, discount: AnyDiscount) -> Design:
    return Design("SelfTuningRidge", EvidenceRidge(layout_of(agent).num_heads, discount))
