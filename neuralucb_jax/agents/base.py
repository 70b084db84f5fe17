"""The public methods of every agent. Each checks its input, and hands the agent's parts to `rounds`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core import tuning
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.meshes import varying
from neuralucb_jax._core.settings import Settings, check_count, check_key, static
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents import continuous, diagnosis, inputs, rounds
from neuralucb_jax.agents.changing import fixed_arms, with_arms
from neuralucb_jax.agents.derivatives import differentiable
from neuralucb_jax.agents.designs import (
    checked,
    in_dtype,
    is_built_in,
    layout_of,
    placeholder,
    posterior_of,
    signature_for,
)
from neuralucb_jax.agents.monitor import Monitor
from neuralucb_jax.agents.state import Decision, Point, State, with_monitor
from neuralucb_jax.contexts.structure import num_rows
from neuralucb_jax.rules import UCB
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.rules.rules import sampler_for
from neuralucb_jax.rules.samplers import allowed_arms


class Agent(Settings):
    """The base of the library's agents: an immutable pytree of settings, whose methods are pure and jitted.

    With `num_arms`, the arms share one context [features]. Without it, each has its own: [arms, features], or
    `Candidates`. In place of an array, a context may be any pytree of arrays and `Category` leaves.

    An agent predicts each arm's mean reward with a model whose weights are θ. An arm's width, or bonus, is
    exploration · γ · √(gᵀZ⁻¹g). There, g is the gradient of its prediction with respect to θ, the matrix Z sums g gᵀ
    over the past observations, and the radius γ gives the width the reward's units.

    Args:
        num_arms: the number of arms that share a context, or None for a context per arm.
        exploration: the bonus's multiplier. 0 is greedy.
        regularization: λ in Z = λI + Σ g gᵀ. It enters the state at `init`.
        radius: a `ConfidenceRadius` gives the theory's γ_t, which a network with `normalize` scales by the rewards.
            With None, such a network sets γ from its errors on new rewards, and a ridge regression has γ = 1.
        rule: turns means and widths into a choice. See `neuralucb_jax.rules`.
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
        self._function("rule")

    @functools.partial(compiled, keep_unused=True)  # an unused argument may still say which mesh the state is on
    def init(self, key: Array, context: Any, *, variables: Any = None) -> State:
        """Returns the state before any data. Only the structure and the dtype of the example `context` are read.

        `variables` are a pretrained network's, as Linen's `init` or `nnx.state` gives them. Training starts from them,
        and its penalty pulls back toward them. A blend gives them to each member that has a network.
        """
        check_key(key)
        row = inputs.example_context(context, layout_of(self))
        posterior = assemble(in_dtype(self, row.dtype)).posterior
        if variables is not None and not posterior.has_network:
            raise ValueError(f"{type(self).__name__} has no network, so it takes no variables.")
        state = posterior.init(key, signature_for(self, row), row.dtype, variables)
        num_trained = sum(member.model.is_trained for member in posterior.models(state))
        return with_monitor(state, Monitor.create(row, self.num_arms, num_trained))

    @compiled
    def select(self, key: Array, state: State, context: Any, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm. `mask` [arms] is True where one may be played, and `key` breaks ties."""
        check_key(key)
        parts, estimates = self._estimate(state, context, mask)
        passed = jnp.int32(-1), *parts.posterior.in_reward_units(*estimates[:2]), jnp.zeros_like(state.gamma)
        # In a branch of its own, the choice's many tiny steps run in turn. Handing them to other threads would cost a
        # CPU more than the whole network does.
        return lax.cond(
            jnp.any(allowed_arms(estimates)),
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
        return rounds.pick_batch(parts, noise, state, contexts, masks)

    @functools.partial(compiled, static_argnames="k")
    def select_top(self, key: Array, state: State, context: Any, k: int, mask: ArrayLike | None = None) -> Decision:
        """Chooses `k` different arms, and lets each lower the uncertainty that later picks see, so they vary.

        Every field of the decision gains an axis of `k`. Places for which no arm is left get the action −1.
        """
        check_key(key)
        parts, contexts = self._prepare(state, context, batched=False)
        masks = inputs.as_mask("mask", mask, (parts.layout.num_arms(contexts),))[None]
        noise = rounds.draw_noise(parts, jax.random.split(key, check_count("k", k)), masks.shape[1])
        return rounds.pick(parts, noise, state, rounds.predict(parts, state, contexts), masks)

    def select_continuous(self, key: Array, state: State, shared: Any, low: ArrayLike, high: ArrayLike) -> Point:
        """Chooses the action in a box whose bound is highest, for the rules `UCB` and `EpsilonGreedy`.

        Make the state with `init(key, Candidates(shared, jnp.zeros((1, dimensions))))`, and learn from the point with
        `update(state, Candidates(shared, point.context[None]), 0, reward)`. `low` and `high` are numbers, or have an
        entry for each dimension. The search climbs from the best of many random points. With the probability
        `rule.epsilon`, the point is a uniform one instead.
        """
        continuous.check_order(low, high)
        return _select_continuous(self, key, state, shared, low, high)

    @compiled
    def uncertainty(self, state: State, context: Any) -> Array:
        """Returns each arm's √(gᵀZ⁻¹g): [arms]. It is the width without exploration · γ, so it has no units.

        It is differentiable with respect to the context. A blend gives the weighted mean of its members'.
        """

        def function(fixed: tuple[Agent, State], contexts: Any) -> Array:
            return rounds.uncertainty(assemble(fixed[0]), fixed[1], contexts)

        parts, contexts = self._prepare(state, context, batched=False)
        return differentiable(function, (checked(self, state), state), contexts, rounds.keeps_rows(parts, state))

    @compiled
    def diagnose(self, state: State) -> dict[str, Array]:
        """Says how well the agent predicts its last 256 rewards. Before the first, those figures are NaN.

        Returns:
            error: the root mean square error of predictions made without the row. A trained model's were made before
                it learned from the row, and a ridge regression leaves the row out.
            noise: σ, the part of that error which the uncertainty does not explain.
            coverage: the share of the newer half within mean ± 1.96 σ √(1 + gᵀZ⁻¹g), where σ comes from the rows
                before. It should be near 0.95, and it drops when the rewards change.
            penalty: the c with which c‖θ‖²/2 is added to the summed loss. A blend has one for each member.
            plays: [arms], the rewards that each arm has had, if the agent has `num_arms`.
            weights: [members], in a blend.
        """
        return diagnosis.diagnose(assemble(checked(self, state)), state)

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
        return rounds.observe(parts, state, contexts, actions, rewards, jnp.ones(1, bool))[0]

    @compiled
    def observe_batch(
        self, state: State, contexts: Any, actions: ArrayLike, rewards: ArrayLike, valid: ArrayLike | None = None
    ) -> State:
        """Records many rewards, in order, all at the current θ. Rows where `valid` [batch] is False are skipped."""
        parts, contexts = self._prepare(state, contexts, batched=True)
        actions, rewards = inputs.as_feedback(actions, rewards, (num_rows(contexts),), state.gamma.dtype)
        valid = inputs.as_mask("valid", valid, actions.shape)
        return rounds.observe(parts, state, contexts, actions, rewards, valid)[0]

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
        arms = fixed_arms(self)
        return with_arms(self, state, ArmChange(arms, tuple(range(arms)), check_count("count", count, least=0)))

    def drop_arms(self, state: State, arms: Sequence[int]) -> tuple[Self, State]:
        """Returns an agent and a state without these `arms`, as `add_arms` does. The others keep their order.

        That renumbers them, so while rewards are still on their way, use a mask instead.
        """
        before = fixed_arms(self)
        dropped = {check_count("An arm", arm, least=0, most=before - 1) for arm in np.ravel(arms).tolist()}
        if len(dropped) == before:
            raise ValueError(f"That would drop all {before} arms. Add the new ones first.")
        return with_arms(self, state, ArmChange(before, tuple(sorted(set(range(before)) - dropped)), 0))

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


def assemble(agent: Agent, discounts: bool = True) -> rounds.Parts:
    """Returns an agent's parts. Unless it `discounts`, its discount must be 1."""
    posterior = posterior_of(agent, discounts, agent.regularization, agent.discount, agent.radius)
    # Past the jitted `train`, a loop could not see that the replay buffer and Z stay as they are, and would copy them.
    train = agent.train if overrides(agent, "train") else posterior.train
    return rounds.Parts(
        layout_of(agent),
        posterior,
        sampler_for(agent.rule, posterior.in_reward_units),
        lambda state: train(state, None),
    )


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


@functools.lru_cache
def _needs_training(structure: Any) -> bool:
    return assemble(placeholder(structure), discounts=False).posterior.is_trained


@compiled
def _select_continuous(agent: Agent, key: Array, state: State, shared: Any, low: Any, high: Any) -> Point:
    check_key(key)
    return continuous.select_continuous(assemble, checked(agent, state), key, state, shared, low, high)


@compiled
def _train(agent: Agent, state: State, num_steps: ArrayLike | None) -> State:
    posterior = assemble(checked(agent, state)).posterior
    if num_steps is not None and (jnp.ndim(num_steps) or not jnp.issubdtype(jnp.result_type(num_steps), jnp.integer)):
        raise ValueError(f"num_steps must be one whole number, but it is {jax.typeof(num_steps)}.")
    num_steps = None if num_steps is None else jnp.asarray(num_steps).astype(jnp.int32)  # an unsigned one would wrap
    wanted = jnp.bool(True) if num_steps is None else num_steps > 0
    return repeat(wanted & (state.num_observations > 0), lambda _, state: posterior.train(state, num_steps), state)
