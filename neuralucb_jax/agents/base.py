"""The public methods of every agent. Each checks its input, and hands the agent's parts to `rounds`."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core import tuning
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.discount import AnyDiscount, Discount, NoDiscount
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.meshes import varying
from neuralucb_jax._core.settings import Settings, check_count, check_key, describe, is_static, static
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import cast_floats
from neuralucb_jax.agents import inputs, rounds
from neuralucb_jax.agents.blending import Mixture
from neuralucb_jax.agents.posterior import Posterior
from neuralucb_jax.agents.single import MeanAndWidth
from neuralucb_jax.agents.state import Decision, Signature, State, signature_of, with_signature
from neuralucb_jax.contexts.layouts import Layout, PerArm, Shared
from neuralucb_jax.contexts.structure import Structure, num_rows
from neuralucb_jax.networks import MLP
from neuralucb_jax.networks.model import check_has_own_heads
from neuralucb_jax.rules import UCB
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.rules.rules import sampler_for

A = TypeVar("A", bound="Agent")


class Agent(Settings):
    """The base of the library's agents: an immutable pytree of settings, whose methods are pure and jitted.

    With `num_arms`, the arms share one context [features]. Without it, each has its own: [arms, features], or
    `Candidates`. In place of an array, a context may be any pytree of arrays and `Category` leaves.

    Args:
        num_arms: the number of arms that share a context, or None for a context per arm.
        exploration: the bonus's multiplier. 0 is greedy.
        regularization: λ in Z = λI + Σ g gᵀ. It enters the state at `init`.
        radius: a `ConfidenceRadius` for the theory's γ_t, or None for γ = 1. `NeuralUCB` scales either by the
            rewards, under `normalize`.
        rule: turns means and widths into scores. See `neuralucb_jax.rules`.
        discount: below 1, each observation fades the older ones by this factor. λI never fades.
    """

    num_arms: int | None = static(default=None)
    _: dataclasses.KW_ONLY
    exploration: float = 1.0
    regularization: float = 1.0
    radius: ConfidenceRadius | None = None
    rule: Any = UCB()
    discount: float = 1.0

    def __post_init__(self) -> None:
        if self.num_arms is not None:
            self._count("num_arms")
        self._number("exploration", "[0, inf)")
        self._number("regularization", "[1e-30, 1e30]")
        self._number("discount", "(0, 1]")
        if not isinstance(self.radius, ConfidenceRadius | None):
            raise ValueError(f"radius must be None or a ConfidenceRadius, but it is {self.radius!r}.")
        if isinstance(self.rule, type) or not callable(self.rule):
            raise ValueError(f"rule must be an instance such as rules.Thompson(), but it is {self.rule!r}.")
        if jax.tree_util.all_leaves([self.rule]):
            self._set("rule", jax.tree_util.Partial(self.rule))

    @functools.partial(compiled, keep_unused=True)  # an unused argument may still say which mesh the state is on
    def init(self, key: Array, context: Any, *, variables: Any = None) -> State:
        """Returns the state before any data. Only the structure and the dtype of the example `context` are read.

        `variables` are a pretrained network's, as Linen's `init` or `nnx.state` gives them. Training starts from them,
        and its penalty pulls back toward them. A blend gives them to each member that has a network.
        """
        check_key(key)
        row = inputs.example_context(context, layout_of(self))
        posterior = assemble(_in_dtype(self, row.dtype)).posterior
        if variables is not None and not posterior.has_network:
            raise ValueError(f"{type(self).__name__} has no network, so it takes no variables.")
        return posterior.init(key, _signature(self, row), row.dtype, variables)

    @compiled
    def select(self, key: Array, state: State, context: Any, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm. `mask` [arms] is True where one may be played, and `key` breaks ties."""
        check_key(key)
        parts, estimates = self._estimate(state, context, mask)
        passed = jnp.int32(-1), *parts.posterior.in_reward_units(*estimates[:2]), jnp.zeros_like(state.gamma)
        # In a branch of its own, the choice's many tiny steps run in turn. Handing them to other threads would cost a
        # CPU more than the whole network does.
        return lax.cond(
            jnp.any(estimates.allowed),
            lambda: varying(rounds.decide(parts, parts.sampler.draw(key, len(estimates.mean)), estimates)),
            lambda: varying(Decision(*passed)),
        )

    @compiled
    def probabilities(self, state: State, context: Any, mask: ArrayLike | None = None) -> Array:
        """Returns the probability with which `select` plays each arm: [arms]."""
        parts, estimates = self._estimate(state, context, mask)
        return parts.sampler.probabilities(estimates)

    @compiled
    def select_batch(self, key: Array, state: State, contexts: Any, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm for each of `contexts` [batch, ...], with `mask` [batch, arms] or [arms].

        Each pick lowers the uncertainty that later picks see, so a batch spreads over the arms. Every field of the
        decision gains a batch axis, and a propensity is conditional on the picks before it.
        """
        check_key(key)
        parts, contexts = self._prepare(state, contexts, batched=True)
        masks = inputs.as_mask("mask", mask, (num_rows(contexts), parts.layout.num_arms(contexts)))
        noise = rounds.draw_noise(parts, jax.random.split(key, num_rows(contexts)), masks.shape[1])
        return rounds.pick(parts, noise, state, rounds.predict(parts, state, contexts), masks)

    @functools.partial(compiled, static_argnames="k")
    def select_top(self, key: Array, state: State, context: Any, k: int, mask: ArrayLike | None = None) -> Decision:
        """Chooses `k` different arms, each counted into a scratch Z before the next, so that the slate is varied.

        Every field of the decision gains an axis of `k`. Places for which no arm is left get the action −1.
        """
        check_key(key)
        parts, contexts = self._prepare(state, context, batched=False)
        masks = inputs.as_mask("mask", mask, (parts.layout.num_arms(contexts),))[None]
        noise = rounds.draw_noise(parts, jax.random.split(key, check_count("k", k)), masks.shape[1])
        return rounds.pick(parts, noise, state, rounds.predict(parts, state, contexts), masks)

    @compiled
    def gradients(self, state: State, context: Any) -> Array:
        """Returns each arm's vector g, exactly as it would enter Z: [arms, n]."""
        parts, contexts = self._prepare(state, context, batched=False)
        return parts.posterior.vectors(rounds.predict(parts, state, contexts))[0]

    @compiled
    def observe(self, state: State, context: Any, action: ArrayLike, reward: ArrayLike) -> State:
        """Records one reward, without training. Bad feedback only adds 1 to `num_rejected`."""
        parts, contexts = self._prepare(state, context, batched=False)
        actions, rewards = inputs.as_feedback(action, reward, (), state.gamma.dtype)
        return rounds.observe(parts, state, contexts, actions, rewards, jnp.ones(1, bool))

    @compiled
    def observe_batch(
        self, state: State, contexts: Any, actions: ArrayLike, rewards: ArrayLike, valid: ArrayLike | None = None
    ) -> State:
        """Records many rewards, in order, all at the current θ. Rows where `valid` [batch] is False are skipped."""
        parts, contexts = self._prepare(state, contexts, batched=True)
        actions, rewards = inputs.as_feedback(actions, rewards, (num_rows(contexts),), state.gamma.dtype)
        return rounds.observe(parts, state, contexts, actions, rewards, inputs.as_mask("valid", valid, actions.shape))

    def train(self, state: State, num_steps: ArrayLike | None = None) -> State:
        """Trains a network for `num_steps`, by default its `train_steps`. A closed-form model needs no training.

        A training that diverges is undone and counted.
        """
        return _train(self, state, num_steps) if self._is_trained() else state

    @compiled
    def update(self, state: State, context: Any, action: ArrayLike, reward: ArrayLike) -> State:
        """Does `observe`, then `train` if a training is due."""
        return self._train_if_due(state, self.observe(state, context, action, reward), 1)

    @compiled
    def update_batch(
        self, state: State, contexts: Any, actions: ArrayLike, rewards: ArrayLike, valid: ArrayLike | None = None
    ) -> State:
        """Does `observe_batch`, then the trainings that fell due, up to 32 of them."""
        observed = self.observe_batch(state, contexts, actions, rewards, valid)
        return self._train_if_due(state, observed, tuning.MOST_TRAININGS)

    def add_arms(self, state: State, count: int = 1) -> tuple[Self, State]:
        """Returns an agent and a state with `count` more arms, which come last.

        The other arms' means and bonuses do not move. A new arm starts at their average, with the prior's width. This
        changes shapes, so call it outside `jit`, and give `load` a `like` with the new number of arms.
        """
        arms = _fixed_arms(self)
        return _with_arms(self, state, ArmChange(arms, tuple(range(arms)), check_count("count", count, least=0)))

    def drop_arms(self, state: State, arms: Sequence[int]) -> tuple[Self, State]:
        """Returns an agent and a state without these `arms`, as `add_arms` does. The others keep their order.

        That renumbers them, so while rewards are still on their way, use a mask instead.
        """
        before = _fixed_arms(self)
        dropped = {check_count("An arm", arm, least=0, most=before - 1) for arm in np.ravel(arms).tolist()}
        if len(dropped) == before:
            raise ValueError(f"That would drop all {before} arms. Add the new ones first.")
        return _with_arms(self, state, ArmChange(before, tuple(sorted(set(range(before)) - dropped)), 0))

    def _prepare(self, state: State, contexts: Any, batched: bool) -> tuple[rounds.Parts, Any]:
        parts = assemble(checked(self, state))
        return parts, inputs.as_contexts(contexts, state, parts.layout, batched)

    def _estimate(self, state: State, context: Any, mask: Any) -> tuple[rounds.Parts, rounds.Estimates]:
        parts, contexts = self._prepare(state, context, batched=False)
        mask = inputs.as_mask("mask", mask, (parts.layout.num_arms(contexts),))
        return parts, rounds.estimate(parts, state, rounds.predict(parts, state, contexts), mask)

    def _is_trained(self) -> bool:
        return is_built_in(self) and _needs_training(jax.tree.structure(self))

    def _train_if_due(self, before: State, state: State, most: int) -> State:
        # A subclass without trainings may have a state of its own, which must not be looked into.
        return rounds.train_if_due(assemble(checked(self, state)), before, state, most) if self._is_trained() else state


class Design(NamedTuple):
    """What sets one kind of agent apart."""

    name: str  # which its states carry. A preset or a user's subclass has its parent's, and so shares its states
    mean: Any = None
    optimization_error: Any = None
    members: Sequence[Agent] = ()  # of a blend, which has no mean of its own


@functools.singledispatch
def design(agent: Agent, discount: AnyDiscount) -> Design:
    """Builds the mean or the members that an agent's settings describe. Each kind of agent registers a function."""
    raise NotImplementedError("Agent is only a base. Use one of its subclasses, such as NeuralUCB.")


def assemble(agent: Agent, discounts: bool = True) -> rounds.Parts:
    """Returns an agent's parts. Unless it `discounts`, its discount must be 1."""
    posterior = _posterior(agent, discounts, agent.regularization, agent.discount, agent.radius)
    # Past the jitted `train`, a loop could not see that the replay buffer and Z stay as they are, and would copy them.
    train = agent.train if overrides(agent, "train") else posterior.train
    return rounds.Parts(layout_of(agent), posterior, sampler_for(agent.rule), lambda state: train(state, None))


def _posterior(agent: Agent, discounts: bool, regularization: Any, rate: Any, radius: Any) -> Posterior:
    """Takes the settings that a blend passes on to its members apart from the agent."""
    discount = Discount(jnp.asarray(rate)) if discounts else NoDiscount()
    _, mean, error, members = design(agent, discount)
    if not members:
        return MeanAndWidth(mean, agent.exploration, regularization, radius, discount, error)
    own = ((m, discounts, regularization * m.regularization, rate * m.discount, radius or m.radius) for m in members)
    return Mixture(tuple(itertools.starmap(_posterior, own)), layout_of(agent).num_heads, agent.exploration, discount)


def layout_of(agent: Agent) -> Layout:
    """Returns how the agent's contexts are laid out."""
    return Shared(agent.num_arms) if agent.num_arms else PerArm()


def is_built_in(agent: Any) -> bool:
    """Says whether this is one of the library's agents, or a subclass of one."""
    return design.dispatch(type(agent)) is not design.dispatch(object)


def overrides(agent: Any, *methods: str, unless: str = "") -> bool:
    """Says whether an agent has its own version of any of these methods. None of the library's has.

    `unless` names a shortcut to the same result, such as `probabilities` for `select`. If that is defined beside the
    override, or in a subclass of its class, it knows of the override, and the answer is False.
    """
    for kind in type(agent).__mro__:
        if kind is Agent or unless in vars(kind):
            break
        if not vars(kind).keys().isdisjoint(methods):
            return True
    return False


def placeholder(structure: Any) -> Any:
    """Returns an agent of this pytree structure, with 1 for each of its numbers."""
    return jax.tree.unflatten(structure, [1.0] * structure.num_leaves)


def checked(agent: A, state: State) -> A:
    """Checks that the state is this agent's, and returns the agent in the state's dtype."""
    inputs.check_state(state, _static_settings(agent))
    return _in_dtype(agent, state.gamma.dtype)


def _in_dtype(agent: A, dtype: Any) -> A:
    inputs.check_scalars(agent)
    for member in _given_members(agent):
        _in_dtype(member, dtype)
    return cast_floats(agent, dtype)


def _signature(agent: Agent, row: Structure) -> Signature:
    settings = tuple(_static_settings(agent).items())
    return Signature(dataclasses.replace(row, dtype=None), settings, jax.tree.structure(agent))


def _static_settings(agent: Agent) -> dict[str, str]:
    settings = {"agent": design(agent, NoDiscount()).name}
    for field in filter(is_static, dataclasses.fields(agent)):
        settings |= describe(field.name, getattr(agent, field.name))
    for index, member in enumerate(_given_members(agent)):
        settings |= {"members": "sequence"} | {f"members.{index}.{k}": v for k, v in _static_settings(member).items()}
    return settings


def _given_members(agent: Agent) -> Sequence[Agent]:
    """Returns the members that a user chose. Those that the library chooses are no settings, and may change."""
    members = design(agent, NoDiscount()).members
    return members if members is getattr(agent, "members", None) else ()


def _fixed_arms(agent: Agent) -> int:
    if agent.num_arms is None:
        raise ValueError("This agent has no num_arms, so its arms are those of each context. Just pass others.")
    return agent.num_arms


def _with_arms(agent: A, state: State, change: ArmChange) -> tuple[A, State]:
    def changed(agent: A) -> A:
        check_has_own_heads(getattr(agent, "network", MLP()))
        members = tuple(map(changed, _given_members(agent)))  # type: ignore[arg-type]
        return agent.replace(members=members) if members else agent.replace(num_arms=change.after)

    checked(agent, state)
    if change.after == change.before:
        return agent, state
    new = changed(agent)
    return new, _changed_state(agent, new, state, change)


@functools.partial(compiled, static_argnames="change")
def _changed_state(agent: Agent, new: Agent, state: State, change: ArmChange) -> State:
    dtype, signature = state.gamma.dtype, _signature(new, signature_of(state).context)
    old, posterior = (assemble(_in_dtype(one, dtype)).posterior for one in (agent, new))
    like = posterior.init(jax.random.key(0), signature, dtype, None)
    return with_signature(old.with_arms(state, posterior, like, change), signature)


@functools.lru_cache
def _needs_training(structure: Any) -> bool:
    return assemble(placeholder(structure), discounts=False).posterior.is_trained


@compiled
def _train(agent: Agent, state: State, num_steps: ArrayLike | None) -> State:
    posterior = assemble(checked(agent, state)).posterior
    if num_steps is not None and (jnp.ndim(num_steps) or not jnp.issubdtype(jnp.result_type(num_steps), jnp.integer)):
        raise ValueError(f"num_steps must be one whole number, but it is {jax.typeof(num_steps)}.")
    wanted = jnp.bool(True) if num_steps is None else jnp.asarray(num_steps) > 0
    return repeat(wanted & (state.num_observations > 0), lambda _, state: posterior.train(state, num_steps), state)
