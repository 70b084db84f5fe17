"""The public methods of every agent, and the steps that each kind of agent defines for them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core import sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import repeat, scan
from neuralucb_jax._core.meshes import varying
from neuralucb_jax._core.settings import Settings, check_count, check_key, static
from neuralucb_jax._core.tracing import compiled
from neuralucb_jax.agents import continuous, inputs, rounds
from neuralucb_jax.agents.derivatives import differentiable
from neuralucb_jax.agents.monitor import Monitor
from neuralucb_jax.agents.state import Decision, Point, Prediction, State, signature_of
from neuralucb_jax.contexts.layouts import Layout, PerArm, Shared
from neuralucb_jax.contexts.structure import no_context, num_rows
from neuralucb_jax.covariances.base import chooses_by_rows
from neuralucb_jax.rules import UCB
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.rules.samplers import allowed_arms
from neuralucb_jax.training.losses import SQUARED, Loss
from neuralucb_jax.training.replay import Rows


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

    _kind: ClassVar[str] = ""  # which its states carry. A subclass has its parent's, and so shares its states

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
        row = inputs.example_context(context, self._layout, stores_rows=bool(self._train_every))
        self = inputs.in_dtype(self, row.dtype)
        if variables is not None and not self._has_network:
            raise ValueError(f"{type(self).__name__} has no network, so it takes no variables.")
        zero, monitor = jnp.zeros((), jnp.int32), Monitor.create(self.num_arms, row.dtype)
        blank = State(
            None, None, jnp.ones((), row.dtype), zero, zero, zero, None, monitor, inputs.signature_for(self, row)
        )
        return self._start(key, blank, variables)

    @compiled
    def select(self, key: Array, state: State, context: Any, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm. `mask` [arms] is True where one may be played, and `key` breaks ties."""
        check_key(key)
        self, seen = self._estimate(state, context, mask)
        passed = jnp.int32(-1), *self._loss.in_reward_units(seen.mean, seen.width), jnp.zeros_like(state.gamma)
        # In a branch of its own, the choice's many tiny steps run in turn. Handing them to other threads would cost a
        # CPU more than the whole network does.
        return lax.cond(
            jnp.any(allowed_arms(seen)),
            lambda: varying(rounds.decide(self, rounds.sampler_of(self).draw(key, len(seen.mean)), seen)),
            lambda: varying(Decision(*passed)),
        )

    @compiled
    def probabilities(self, state: State, context: Any, mask: ArrayLike | None = None) -> Array:
        """Returns the probability with which `select` plays each arm: [arms]."""
        self, seen = self._estimate(state, context, mask)
        return rounds.sampler_of(self).probabilities(seen)

    @compiled
    def select_batch(self, key: Array, state: State, contexts: Any, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm for each of `contexts` [batch, ...], with `mask` [batch, arms] or [arms].

        Each pick lowers the uncertainty that later picks see, so a batch spreads over the arms. Every field of the
        decision gains a batch axis, and a propensity is conditional on the picks before it.
        """
        check_key(key)
        if contexts is None:
            if mask is None or jnp.asarray(mask).ndim != 2:
                raise ValueError("With the contexts None, pass a mask [batch, arms], whose rows count the choices.")
            contexts = no_context(len(jnp.asarray(mask)))
        self, contexts = self._prepare(state, contexts, batched=True)
        masks = inputs.as_mask("mask", mask, (num_rows(contexts), self._layout.num_arms(contexts)))
        noise = rounds.draw_noise(self, jax.random.split(key, len(masks)), masks.shape[1])
        each = noise, jax.vmap(rounds.as_batch)(contexts), masks
        return scan(lambda state, row: rounds.pick(self, row[0], state, *row[1:]), state, each)[1]

    @functools.partial(compiled, static_argnames="k")
    def select_top(self, key: Array, state: State, context: Any, k: int, mask: ArrayLike | None = None) -> Decision:
        """Chooses `k` different arms, and lets each lower the uncertainty that later picks see, so they vary.

        Every field of the decision gains an axis of `k`. Places for which no arm is left get the action −1.
        """
        check_key(key)
        self, contexts = self._prepare(state, context, batched=False)
        mask = inputs.as_mask("mask", mask, (self._layout.num_arms(contexts),))

        def place(carry: tuple[State, Array], noise: Any) -> tuple[tuple[State, Array], Decision]:
            state, decision = rounds.pick(self, noise, carry[0], contexts, carry[1])
            return (state, carry[1] & (jnp.arange(len(mask)) != decision.action)), decision

        return scan(
            place, (state, mask), rounds.draw_noise(self, jax.random.split(key, check_count("k", k)), len(mask))
        )[1]

    def select_continuous(self, key: Array, state: State, shared: Any, low: ArrayLike, high: ArrayLike) -> Point:
        """Chooses the action in a box whose bound is highest, for the rules `UCB` and `EpsilonGreedy`.

        Make the state with `init(key, Candidates(shared, jnp.zeros((1, dimensions))))`, and learn from the point with
        `update(state, Candidates(shared, point.context[None]), 0, reward)`. `low` and `high` are numbers, or have an
        entry for each dimension. The search climbs from the best of many random points. With the probability
        `rule.epsilon`, the point is a uniform one instead.
        """
        continuous.check_order(low, high)
        return continuous.select_continuous(self, key, state, shared, low, high)

    @compiled
    def uncertainty(self, state: State, context: Any) -> Array:
        """Returns each arm's √(gᵀZ⁻¹g): [arms]. It is the width without exploration · γ, so it has no units.

        It is differentiable with respect to the context. A blend gives the weighted mean of its members'.
        """

        def function(fixed: tuple[Agent, State], contexts: Any) -> Array:
            prediction = rounds.predict(*fixed, contexts)
            return jnp.where(fixed[0]._layout.are_sound(contexts), prediction.uncertainty, jnp.nan)[0]

        self, contexts = self._prepare(state, context, batched=False)
        return differentiable(function, (self, state), contexts, chooses_by_rows(state))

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
        return state._monitor.report() | inputs.checked(self, state)._report(state)

    @compiled
    def gradients(self, state: State, context: Any) -> Array:
        """Returns each arm's g as it would enter Z: [arms, n]. The logistic loss multiplies it by √(p(1 − p))."""
        self, contexts = self._prepare(state, context, batched=False)
        if (features := self._weighted(rounds.predict(self, state, contexts))) is None:
            raise ValueError("A blend has a Z for each member, so it has no single vector for an arm.")
        if features.kernel is not None:
            raise ValueError("This agent works with a kernel, so it has no finite vectors to return.")
        return features.flat()[0]

    @compiled
    def observe(self, state: State, context: Any, action: ArrayLike, reward: ArrayLike) -> State:
        """Records one reward, without training. Bad feedback only adds 1 to `num_rejected`."""
        return self._observe(state, context, action, reward)

    @compiled
    def observe_batch(
        self, state: State, contexts: Any, actions: ArrayLike, rewards: ArrayLike, valid: ArrayLike | None = None
    ) -> State:
        """Records many rewards, in order, without training. Rows where `valid` [batch] is False are skipped."""
        contexts = no_context(jnp.asarray(rewards).size) if contexts is None else contexts
        self, contexts = self._prepare(state, contexts, batched=True, learns=True)
        actions, rewards = inputs.as_feedback(actions, rewards, (num_rows(contexts),), state.gamma.dtype)
        valid = inputs.as_mask("valid", valid, actions.shape)
        return rounds.observe_batch(self, state, contexts, actions, rewards, valid)

    def train(self, state: State, num_steps: ArrayLike | None = None) -> State:
        """Trains a network for `num_steps`, by default its `train_steps`. A closed-form model needs no training.

        A training that diverges is undone and counted.
        """
        return _train(self, state, num_steps) if self._train_every else state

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
        return self._train_if_due(state, observed, sizes.MOST_TRAININGS)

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

    # What each kind of agent defines. `contexts` is [rows, ...], and a `row` is one observation.

    def _start(self, key: Array, blank: State, variables: Any) -> State:
        """Fills in θ, Z, γ and its own part of a first state."""
        raise NotImplementedError("Agent is only a base. Use one of its subclasses, such as NeuralUCB.")

    def _predict(self, state: State, contexts: Any, heads: Array) -> Prediction:
        """Evaluates the `heads` [rows, arms], which are all heads in order, or one for each row."""
        raise NotImplementedError

    def _add_to_z(self, state: State, row: Rows, played: Prediction, valid: Array) -> State:
        """Narrows the widths as a `valid` row would, and leaves the means."""
        raise NotImplementedError

    def _learn(self, state: State, row: Rows, played: Prediction, valid: Array, later: Any) -> State:
        """Takes in a `valid` row, after which `later` more rows have already been allowed for by `_fade`."""
        raise NotImplementedError

    def _weighted(self, prediction: Prediction) -> Any:
        """Returns the vectors g as they enter Z."""
        return prediction.features

    def _fade(self, state: State, count: Array) -> State:
        """Applies the discount for `count` rows to come. If there is nothing to do, it returns `state` itself."""
        return state

    def _train(self, state: State, is_due: Array, num_steps: Array | None = None) -> State:
        """Runs one training, which changes nothing unless it `is_due`."""
        return state

    def _clock(self, state: State) -> Array:
        """Returns a count of the observations that never stops, at whose multiples of `_train_every` it trains."""
        raise NotImplementedError

    def _with_arms(self, state: State, like: State, change: ArmChange) -> State:
        """Brings θ, Z and its own part to the shapes of `like`."""
        raise NotImplementedError

    def _map_networks(self, state: State, function: Callable[[Any, State], State]) -> State:
        """Replaces the state of each `NeuralUCB` in it that can train by epochs with `function(agent, state)`."""
        return state

    def _report(self, state: State) -> dict[str, Array]:
        """Returns its own part of `diagnose`."""
        return {"penalty": state.covariance.regularization}

    def _clipped(self, state: State, reward: Array) -> Array:
        """Returns the reward, with an outlier brought near the others."""
        return reward

    def _accepts(self, reward: Array) -> Array:
        return self._loss.accepts(reward)

    def _for_arms(self, num_arms: int) -> Self:
        return self.replace(num_arms=num_arms)

    def _sized_like(self, state: State) -> Self:
        """Returns the agent with any widths that it leaves open set to those of a state's network."""
        return self

    @property
    def _loss(self) -> Loss:
        """Says what the units of its means are."""
        return SQUARED

    @property
    def _train_every(self) -> int:
        """The observations between trainings, or 0 if it needs none."""
        return 0

    @property
    def _has_network(self) -> bool:
        return hasattr(self, "network")

    # What they share.

    @property
    def _layout(self) -> Layout:
        return Shared(self.num_arms) if self.num_arms else PerArm()

    def _prepare(self, state: State, contexts: Any, batched: bool, learns: bool = False) -> tuple[Self, Any]:
        return inputs.checked(self, state), inputs.as_contexts(contexts, state, self._layout, batched, learns)

    def _estimate(self, state: State, context: Any, mask: Any) -> tuple[Self, rounds.Estimates]:
        self, contexts = self._prepare(state, context, batched=False)
        mask = inputs.as_mask("mask", mask, (self._layout.num_arms(contexts),))
        return self, rounds.estimates(state, rounds.predict(self, state, contexts), mask)

    def _observe(self, state: State, context: Any, action: ArrayLike, reward: ArrayLike) -> State:
        self, contexts = self._prepare(state, context, batched=False, learns=True)
        actions, rewards = inputs.as_feedback(action, reward, (), state.gamma.dtype)
        return rounds.observe(self, state, contexts, actions[0], rewards[0], jnp.bool(True))

    def _train_if_due(self, before: State, state: State, most: int) -> State:
        if not (every := self._train_every):
            return state
        due = (self._clock(before) % every + jnp.maximum(self._clock(state) - self._clock(before), 0)) // every
        return repeat(jnp.minimum(due, most), lambda _, state: self.train(state), state)

    def _fixed_arms(self) -> int:
        if self.num_arms is None:
            raise ValueError("This agent has no num_arms, so its arms are those of each context. Just pass others.")
        return self.num_arms

    def _change_arms(self, state: State, change: ArmChange) -> tuple[Self, State]:
        inputs.checked(self, state)
        if change.after == change.before:
            return self, state
        changed = self._for_arms(change.after)
        return changed, _changed_state(self, changed, state, change)


def is_built_in(agent: Any) -> bool:
    """Says whether this is one of the library's agents, or a subclass of one."""
    return isinstance(agent, Agent) and bool(agent._kind)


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


def probabilities_of(agent: Any, key: Array, state: Any, context: Any, mask: Array, num_draws: int) -> Array:
    """Returns each arm's probability. If the agent's `select` is its own, they are estimated by calling that."""
    if not overrides(agent, "select", unless="probabilities"):
        return agent.probabilities(state, context, mask)
    played = jax.vmap(lambda key: agent.select(key, state, context, mask).action)(jax.random.split(key, num_draws))
    return jnp.mean(jax.nn.one_hot(played, len(mask), dtype=jnp.float32), axis=0)


@compiled
def _train(agent: Agent, state: State, num_steps: Any) -> State:
    agent, is_due = inputs.checked(agent, state), state.num_observations > 0
    if num_steps is None:
        return agent._train(state, is_due)
    if jnp.ndim(num_steps) or not jnp.issubdtype(jnp.result_type(num_steps), jnp.integer):
        raise ValueError(f"num_steps must be one whole number, but it is {jax.typeof(num_steps)}.")
    num_steps = jnp.asarray(num_steps).astype(jnp.int32)  # an unsigned one would wrap
    return agent._train(state, is_due & (num_steps > 0), num_steps)


@functools.partial(compiled, static_argnames="change")
def _changed_state(agent: Agent, changed: Agent, state: State, change: ArmChange) -> State:
    blank = state.replace(_signature=inputs.signature_for(changed, signature_of(state).context))
    like = inputs.in_dtype(changed, state.gamma.dtype)._sized_like(state)._start(jax.random.key(0), blank, None)
    monitor = state._monitor.replace(plays=change.along(state._monitor.plays, 0, change.after, 0))
    state = inputs.checked(agent, state)._with_arms(state, like, change)
    return state.replace(_monitor=monitor, _signature=blank._signature)
