"""The public methods of every agent, which check their input and hand it to a `Player`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import repeat
from neuralucb_jax._core.meshes import varying
from neuralucb_jax._core.protocols import overrides
from neuralucb_jax._core.settings import Settings, check_count, check_key, describe, is_static, static
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax._core.trees import cast_floats, take
from neuralucb_jax.agents import continuous, inputs, signatures
from neuralucb_jax.agents.decisions import Decision, Point
from neuralucb_jax.agents.derivatives import differentiable
from neuralucb_jax.agents.rounds import Player
from neuralucb_jax.contexts.layouts import Layout, PerArm, Shared
from neuralucb_jax.contexts.structure import Structure, no_context, num_rows
from neuralucb_jax.covariances.base import chooses_by_rows
from neuralucb_jax.learners.base import Due, Learner
from neuralucb_jax.learners.monitor import Monitor
from neuralucb_jax.learners.state import Signature, State
from neuralucb_jax.rules import UCB
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.rules.samplers import Estimates, allowed_arms


class Agent(Settings):
    """The base of the library's agents: an immutable pytree of settings, whose methods are pure and jitted.

    With `num_arms`, the arms share one context [features]. Without it, each has its own: [arms, features], or
    `Candidates`. In place of an array, a context may be any pytree of arrays and `Category` leaves. With
    `num_arms`, it may be None, for a plain multi-armed bandit.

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

    algorithm: ClassVar[str] = ""  # which its states carry. A subclass has its parent's, and so shares its states
    _may_train: ClassVar[bool] = False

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

        An array of under 32 bits, such as an image of uint8, is stored in that dtype, so later ones must have it too.

        `variables` are a pretrained network's, as Linen's `init` or `nnx.state` gives them. Training starts from them,
        and its penalty pulls back toward them. A blend gives them to each member that has a network.
        """
        check_key(key)
        row = inputs.example_context(context, self._layout, stores_rows=bool(self.assemble().period))
        learner = self.in_dtype(row.dtype).assemble()
        if variables is not None and not learner.has_network:
            raise ValueError(f"{type(self).__name__} has no network, so it takes no variables.")
        zero, monitor = jnp.zeros((), jnp.int32), Monitor.create(self.num_arms, row.dtype)
        blank = State(None, None, jnp.ones((), row.dtype), zero, zero, zero, None, monitor, self.signature_for(row))
        return learner.init(key, blank, variables)

    @compiled
    def select(self, key: Array, state: State, context: Any, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm. `mask` [arms] is True where one may be played, and `key` breaks ties."""
        check_key(key)
        player, seen = self._estimate(state, context, mask)
        passed = jnp.int32(-1), *player.learner.likelihood.in_reward_units(*seen[:2]), jnp.zeros_like(state.gamma)
        # In a branch of its own, the choice's many tiny steps run in turn. Handing them to other threads would cost a
        # CPU more than the whole network does.
        return lax.cond(
            jnp.any(allowed_arms(seen)),
            lambda: varying(player.decide(player.sampler.draw(key, len(seen.mean)), seen)),
            lambda: varying(Decision(*passed)),
        )

    @compiled
    def probabilities(self, state: State, context: Any, mask: ArrayLike | None = None) -> Array:
        """Returns the probability with which `select` plays each arm: [arms]."""
        player, seen = self._estimate(state, context, mask)
        return player.sampler.probabilities(seen)

    @compiled
    def select_batch(self, key: Array, state: State, contexts: Any, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm for each of `contexts` [batch, ...], with `mask` [batch, arms] or [arms].

        The rows pick in a few waves, in order, and up to 8 rows have a wave each. A wave's picks lower the uncertainty
        that later waves see, so a batch spreads over the arms. Every field of the decision gains a batch axis, and a
        propensity is conditional on the earlier waves.
        """
        check_key(key)
        if contexts is None:
            if mask is None or jnp.asarray(mask).ndim != 2:
                raise ValueError("With the contexts None, pass a mask [batch, arms], whose rows count the choices.")
            contexts = no_context(len(jnp.asarray(mask)))
        contexts = (player := self.player(state)).contexts(state, contexts, batched=True)
        masks = inputs.as_mask("mask", mask, (num_rows(contexts), self._layout.num_arms(contexts)))
        return player.select_batch(key, state, contexts, masks)

    @functools.partial(compiled, static_argnames="k")
    def select_top(self, key: Array, state: State, context: Any, k: int, mask: ArrayLike | None = None) -> Decision:
        """Chooses `k` different arms, and lets each lower the uncertainty that later picks see, so they vary.

        Every field of the decision gains an axis of `k`. Places for which no arm is left get the action −1.
        """
        check_key(key)
        contexts = (player := self.player(state)).contexts(state, context, batched=False)
        mask = inputs.as_mask("mask", mask, (self._layout.num_arms(contexts),))
        return player.select_top(key, state, contexts, mask, check_count("k", k))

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

        def function(fixed: tuple[Player, State], contexts: Any) -> Array:
            offer = fixed[0].offer(fixed[1], contexts)
            return jnp.where(offer.are_sound, fixed[0].predict(fixed[1], offer).uncertainty, jnp.nan)[0]

        contexts = (player := self.player(state)).contexts(state, context, batched=False)
        return differentiable(function, (player, state), contexts, chooses_by_rows(state))

    @compiled
    def diagnose(self, state: State) -> dict[str, Array]:
        """Says how well the agent predicted its last few hundred rewards, each before it had learned from it.

        Returns:
            error: the root mean square error. Like the next two, it is NaN before the first reward.
            noise: σ, the part of that error which the uncertainty does not explain.
            coverage: the share of the rewards within mean ± 1.96 σ √(1 + gᵀZ⁻¹g), where σ comes from the rows
                before. It should be near 0.95, and it drops when the rewards change.
            penalty: the c with which c‖θ‖²/2 is added to the summed loss. A blend has one for each member.
            plays: [arms], the rewards that each arm has had, if the agent has `num_arms`.
            weights: [members], in a blend.
        """
        return self.player(state).learner.report(state) | state.monitor.report()

    @compiled
    def gradients(self, state: State, context: Any) -> Array:
        """Returns each arm's g as it would enter Z: [arms, n]. The logistic loss multiplies it by √(p(1 − p))."""
        contexts = (player := self.player(state)).contexts(state, context, batched=False)
        if (features := player.learner.gradients(player.predict(state, player.offer(state, contexts)))) is None:
            raise ValueError("A blend has a Z for each member, so it has no single vector for an arm.")
        if features.kernel is not None:
            raise ValueError("This agent works with a kernel, so it has no finite vectors to return.")
        return features.flat()[0]

    @compiled
    def observe(self, state: State, context: Any, action: ArrayLike, reward: ArrayLike) -> State:
        """Records one reward, without training. Bad feedback only adds 1 to `num_rejected`."""
        return self.player(state).observe_one(state, context, action, reward)

    @compiled
    def observe_batch(
        self,
        state: State,
        contexts: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        valid: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> State:
        """Records many rewards at once, without training. Rows where `valid` [batch] is False are skipped.

        A row with the weight 3 in `weights` [batch] counts as three such rows in Z, in the loss and in the scales. It
        is still one row for a discount, for the schedule of trainings and for the counts. A weight may be 0 or a
        fraction. One that is negative, not finite or over 10¹⁸ is bad feedback.
        """
        player, dtype = self.player(state), state.gamma.dtype
        contexts = no_context(jnp.asarray(rewards).size) if contexts is None else contexts
        shape = (num_rows(contexts := player.contexts(state, contexts, batched=True, learns=True)),)
        given = *inputs.as_feedback(actions, rewards, shape, dtype), inputs.as_weights(weights, shape, dtype)
        return player.observe(state, player.feedback(contexts, *given), inputs.as_mask("valid", valid, shape))

    def train(self, state: State, num_steps: ArrayLike | None = None) -> State:
        """Trains a network for `num_steps`, by default its `train_steps`. A closed-form model needs no training.

        A training that diverges is undone and counted.
        """
        return _train(self, state, num_steps) if self._may_train else state

    @compiled
    def update(self, state: State, context: Any, action: ArrayLike, reward: ArrayLike) -> State:
        """Does `observe`, then `train` if a training is due."""
        return self._train_if_due(state, self.observe(state, context, action, reward), 1, has_all=False)

    @compiled
    def update_batch(
        self,
        state: State,
        contexts: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        valid: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> State:
        """Does `observe_batch`, then the trainings that fell due. Of d such, it runs √d on larger minibatches."""
        given = {} if weights is None else {"weights": weights}  # an override need not take them
        observed = self.observe_batch(state, contexts, actions, rewards, valid, **given)
        return self._train_if_due(state, observed, jnp.asarray(rewards).size, has_all=valid is None)

    def add_arms(self, state: State, count: int = 1) -> tuple[Self, State]:
        """Returns an agent and a state with `count` more arms, which come last.

        The other arms' means and bonuses do not move. A new arm starts at their average, with a wide bonus. This
        changes shapes, so call it outside `jit`, and give `load` a `like` with the new number of arms.
        """
        arms = self._fixed_arms()
        return self._change_arms(state, ArmChange(arms, tuple(range(arms)), check_count("count", count, least=0)))

    def drop_arms(self, state: State, arms: Sequence[int]) -> tuple[Self, State]:
        """Returns an agent and a state without these `arms`, as `add_arms` does. The others keep their order.

        That renumbers them, so while rewards are still on their way, use a mask instead.
        """
        before = self._fixed_arms()
        dropped = {check_count("An arm", arm, least=0, most=before - 1) for arm in np.ravel(arms).tolist()}
        if len(dropped) == before:
            raise ValueError(f"That would drop all {before} arms. Add the new ones first.")
        return self._change_arms(state, ArmChange(before, tuple(sorted(set(range(before)) - dropped)), 0))

    # For the rest of the library. A kind of agent defines `assemble`, and the others where it must.

    def assemble(self) -> Learner[Any]:
        """Returns the learner that its settings describe."""
        raise NotImplementedError("Agent is only a base. Use one of its subclasses, such as NeuralUCB.")

    def player(self, state: State) -> Player:
        """Checks that the state is this agent's, and returns the agent's parts in the state's dtype."""
        signatures.check_state(state, self.static_settings())
        agent = self.in_dtype(state.gamma.dtype)
        return Player(agent.assemble(), agent.rule, self._layout)

    def in_dtype(self, dtype: Any) -> Self:
        """Checks that its numeric settings are single numbers, and casts them."""
        signatures.check_scalars(self, self.rule)
        return cast_floats(self, dtype)

    def with_num_arms(self, num_arms: int) -> Self:
        """Returns the agent for another number of arms, or says why its states could not follow."""
        return self.replace(num_arms=num_arms)

    def static_settings(self) -> dict[str, str]:
        """Spells out the settings under which its states are made."""
        fields = filter(is_static, dataclasses.fields(self))
        described = (describe(field.name, getattr(self, field.name)) for field in fields)
        return functools.reduce(dict.__or__, described, {"agent": self.algorithm})

    def signature_for(self, row: Structure) -> Signature:
        """Returns the static facts that its states carry."""
        settings = tuple(self.static_settings().items())
        return Signature(dataclasses.replace(row, dtype=None), settings, jax.tree.structure(self))

    @property
    def _layout(self) -> Layout:
        return Shared(self.num_arms) if self.num_arms else PerArm()

    def _estimate(self, state: State, context: Any, mask: Any) -> tuple[Player, Estimates]:
        contexts = (player := self.player(state)).contexts(state, context, batched=False)
        mask = inputs.as_mask("mask", mask, (self._layout.num_arms(contexts),))
        prediction = player.predict(state, player.offer(state, contexts))
        return player, player.estimates(state, prediction.mean[0], prediction.width[0], mask)

    def _train_if_due(self, before: State, state: State, most_rows: int, has_all: bool) -> State:
        if not self._may_train or not (player := self.player(state)).learner.period:
            return state
        due = player.due(before, state, most_rows, has_all)
        if has_own(self, "train"):
            return repeat(jnp.minimum(due.times, sizes.MOST_TRAININGS), lambda _, state: self.train(state), state)
        return player.train_if(state, due)

    def _fixed_arms(self) -> int:
        if self.num_arms is None:
            raise ValueError("This agent has no num_arms, so its arms are those of each context. Just pass others.")
        return self.num_arms

    def _change_arms(self, state: State, change: ArmChange) -> tuple[Self, State]:
        signatures.check_state(state, self.static_settings())
        if change.after == change.before:
            return self, state
        changed = self.with_num_arms(change.after)
        return changed, _changed_state(self, changed, state, change)


def is_built_in(agent: Any) -> bool:
    """Says whether this is one of the library's agents, or a subclass of one."""
    return isinstance(agent, Agent) and bool(agent.algorithm)


def has_own(agent: Any, *methods: str) -> bool:
    """Says whether an agent has its own version of any of these methods of `Agent`."""
    return any(getattr(type(agent), method, None) is not getattr(Agent, method) for method in methods)


def has_own_methods(agent: Any) -> bool:
    """Says whether an agent is a user's, or overrides a step of the round."""
    return not is_built_in(agent) or has_own(agent, "select", "observe", "train", "update")


def learns_by_rounds(agent: Any) -> bool:
    """Says whether an agent's own way to learn is only in its methods for one round."""
    return overrides(agent, "update", unless="update_batch") or overrides(agent, "observe", unless="observe_batch")


def update_in_turn(agent: Any, state: Any, rows: Sequence[Any], valid: Array) -> Any:
    """Calls `update` on each of the contexts, actions and rewards in `rows` that are `valid`, which must come first."""
    return repeat(jnp.sum(valid), lambda i, state: agent.update(state, *take(rows, i)), state)


def probabilities_of(agent: Any, key: Array, state: Any, context: Any, mask: Array, num_draws: int) -> Array:
    """Returns each arm's probability. If the agent's `select` is its own, they are estimated by calling that."""
    if not overrides(agent, "select", unless="probabilities"):
        return agent.probabilities(state, context, mask)
    played = jax.vmap(lambda key: agent.select(key, state, context, mask).action)(jax.random.split(key, num_draws))
    return jnp.mean(jax.nn.one_hot(played, len(mask), dtype=jnp.float32), axis=0)


@compiled
def _select_continuous(agent: Agent, key: Array, state: State, shared: Any, low: Any, high: Any) -> Point:
    check_key(key)
    return continuous.select(agent.player(state), key, state, shared, low, high)


@compiled
def _train(agent: Agent, state: State, num_steps: Any) -> State:
    learner, is_due = agent.player(state).learner, state.num_observations > 0
    if num_steps is not None:
        if jnp.ndim(num_steps) or not jnp.issubdtype(jnp.result_type(num_steps), jnp.integer):
            raise ValueError(f"num_steps must be one whole number, but it is {jax.typeof(num_steps)}.")
        num_steps = jnp.asarray(num_steps).astype(jnp.int32)  # an unsigned one would wrap
        is_due &= num_steps > 0
    return learner.train(state, Due(is_due.astype(jnp.int32), num_steps=num_steps))


@functools.partial(compiled, static_argnames="change")
def _changed_state(agent: Agent, changed: Agent, state: State, change: ArmChange) -> State:
    blank = state.replace(signature=changed.signature_for(state.row))
    like = changed.player(blank).learner.init(jax.random.key(0), blank, None)
    monitor = state.monitor.replace(plays=change.along(state.monitor.plays, 0, change.after, 0))
    return agent.player(state).learner.resize(state, like, change).replace(monitor=monitor, signature=blank.signature)
