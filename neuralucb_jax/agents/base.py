"""The contract that every agent keeps, written once over three hooks: `_init`, `_predict` and `_learn`."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core.settings import Settings, check_count, check_key, describe, is_static, static
from neuralucb_jax._core.tracing import cast_floats, compiled
from neuralucb_jax.agents import inputs
from neuralucb_jax.agents.state import Decision, Signature, State
from neuralucb_jax.means.replay import Rows
from neuralucb_jax.rules import UCB
from neuralucb_jax.rules.choice import Luck, Outlook, choose, draw_luck, policy, propensity
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.widths.features import Features


class Agent(Settings):
    """The base of the library's agents: an immutable pytree of settings, whose methods are pure and jitted.

    With `num_arms`, the arms share one context [features]. Without it, each has its own: [arms, features].

    Args:
        num_arms: the number of arms that share a context, or None for a context per arm.
        exploration: the bonus's multiplier. 0 is greedy.
        regularization: λ in Z = λI + Σ g gᵀ. It enters the state at `init`.
        radius: a `ConfidenceRadius` for the theory's γ_t, or None for γ = 1. `NeuralUCB` scales either by the
            rewards, under `normalize`.
        rule: turns means and widths into scores. See `neuralucb_jax.rules`.
        discount: below 1, each observation fades the older ones by this factor. λI never fades.
    """

    _family: ClassVar[str] = "Agent"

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

    @compiled
    def init(self, key: Array, context: ArrayLike) -> State:
        """Returns the state before any data. Only the shape and the dtype of the example `context` are read."""
        check_key(key)
        row = inputs.example_context(context, self.num_arms)
        self = self._in_dtype(row.dtype)
        signature = Signature(row.shape, tuple(self._static_settings().items()))
        zero = jnp.zeros((), jnp.int32)
        blank = State(None, None, jnp.ones((), row.dtype), zero, zero, zero, None, signature)
        return self._with_gamma(self._init(key, blank))

    @compiled
    def select(self, key: Array, state: State, context: ArrayLike, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm. `mask` [arms] is True where one may be played, and `key` breaks ties."""
        check_key(key)
        self, contexts = self._prepare(state, context, batched=False)
        outlook = self._outlook(state, self._predict_all(state, contexts), mask)
        # In a branch of its own, the choice's many tiny steps run in turn. Handing them to other threads would cost a
        # CPU more than the whole network does.
        return lax.cond(
            jnp.any(outlook.allowed),
            lambda: self._decide(draw_luck(self.rule, key, len(outlook.mean)), outlook),
            lambda: Decision(jnp.int32(-1), *self._in_reward_units(*outlook[:2]), jnp.zeros((), contexts.dtype)),
        )

    @compiled
    def probabilities(self, state: State, context: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Returns the probability with which `select` plays each arm: [arms]."""
        self, contexts = self._prepare(state, context, batched=False)
        return policy(self.rule, self._outlook(state, self._predict_all(state, contexts), mask))

    @compiled
    def select_batch(self, key: Array, state: State, contexts: ArrayLike, mask: ArrayLike | None = None) -> Decision:
        """Chooses an arm for each of `contexts` [batch, ...], with `mask` [batch, arms] or [arms].

        Each pick is counted into a scratch Z before the next, so that a batch does not herd. Every field of the
        decision gains a batch axis, and a propensity is conditional on the picks before it.
        """
        check_key(key)
        self, contexts = self._prepare(state, contexts, batched=True)
        masks = inputs.as_mask("mask", mask, (len(contexts), self._arms_in(contexts)))
        return self._pick_in_turn(
            jax.random.split(key, len(contexts)), state, self._predict_all(state, contexts), masks
        )

    @functools.partial(compiled, static_argnames="k")
    def select_top(
        self, key: Array, state: State, context: ArrayLike, k: int, mask: ArrayLike | None = None
    ) -> Decision:
        """Chooses `k` different arms, each counted into a scratch Z before the next, so that the slate is varied.

        Every field of the decision gains an axis of `k`. Places for which no arm is left get the action −1.
        """
        check_key(key)
        self, contexts = self._prepare(state, context, batched=False)
        masks = inputs.as_mask("mask", mask, (self._arms_in(contexts),))[None]
        return self._pick_in_turn(
            jax.random.split(key, check_count("k", k)), state, self._predict_all(state, contexts), masks
        )

    @compiled
    def gradients(self, state: State, context: ArrayLike) -> Array:
        """Returns each arm's vector g, exactly as it would enter Z: [arms, n]."""
        self, contexts = self._prepare(state, context, batched=False)
        features = self._predict_all(state, contexts)[1]
        if features.kernel is not None:
            raise ValueError(f"{type(self).__name__} works with a kernel, so it has no finite vectors to return.")
        return features.flat()[0]

    @compiled
    def observe(self, state: State, context: ArrayLike, action: ArrayLike, reward: ArrayLike) -> State:
        """Records one reward, without training. Bad feedback only adds 1 to `num_rejected`."""
        self, contexts = self._prepare(state, context, batched=False)
        return self._observe(
            state, contexts, *inputs.as_feedback(action, reward, (), contexts.dtype), jnp.ones(1, bool)
        )

    @compiled
    def observe_batch(
        self, state: State, contexts: ArrayLike, actions: ArrayLike, rewards: ArrayLike, valid: ArrayLike | None = None
    ) -> State:
        """Records many rewards, in order, all at the current θ. Rows where `valid` [batch] is False are skipped."""
        self, contexts = self._prepare(state, contexts, batched=True)
        actions, rewards = inputs.as_feedback(actions, rewards, contexts.shape[:1], contexts.dtype)
        return self._observe(state, contexts, actions, rewards, inputs.as_mask("valid", valid, actions.shape))

    def train(self, state: State, num_steps: ArrayLike | None = None) -> State:
        """Trains the model for `num_steps`, by default its scheduled number. A closed-form model needs none."""
        return state

    @compiled
    def update(self, state: State, context: ArrayLike, action: ArrayLike, reward: ArrayLike) -> State:
        """Does `observe`, then `train` if a training is due."""
        return self._catch_up(state, self.observe(state, context, action, reward), 1)

    @compiled
    def update_batch(
        self, state: State, contexts: ArrayLike, actions: ArrayLike, rewards: ArrayLike, valid: ArrayLike | None = None
    ) -> State:
        """Does `observe_batch`, then the trainings that fell due, up to 32 of them."""
        return self._catch_up(state, self.observe_batch(state, contexts, actions, rewards, valid), 32)

    # What a family of agents defines. `contexts` is [rows, ...], and `heads` [rows, arms] holds every head in order
    # or one for each row. With a context per arm, a row is one arm's and the only head is 0.

    def _init(self, key: Array, state: State) -> State:
        """Fills in `params`, `covariance` and `_training`."""
        raise NotImplementedError("Agent is only a base. Use one of its subclasses, such as NeuralUCB.")

    def _predict(self, state: State, contexts: Array, heads: Array) -> tuple[Array, Features]:
        """Returns the means [rows, arms] as the rule sees them, and the vectors g, prepared by Z."""
        raise NotImplementedError

    def _learn(self, state: State, rows: Rows, features: Features, valid: Array) -> State:
        """Takes in the `valid` rows. The others are zero."""
        raise NotImplementedError

    def _catch_up(self, before: State, state: State, most: int) -> State:
        """Runs the trainings that fell due since `before`, up to `most`."""
        return state

    def _rounds_at_fixed_params(self) -> int:
        """Opts in to playing this many rounds at once, for an agent whose θ moves only at trainings."""
        return 0

    def _rounds_until_training(self, state: State) -> Array:
        raise NotImplementedError

    def _gamma(self, state: State) -> Array:
        if self.radius is None:
            return jnp.ones_like(state.gamma)
        return self.radius(state.covariance.log_det, state.covariance.regularization)

    def _takes_reward(self, rewards: Array) -> Array:
        return inputs.is_moderate(rewards, rewards.ndim)

    def _in_reward_units(self, mean: Array, width: Array) -> tuple[Array, Array]:
        return mean, width

    # What all of them share.

    def _static_settings(self) -> dict[str, str]:
        settings = {"agent": self._family}
        for field in filter(is_static, dataclasses.fields(self)):
            settings |= describe(field.name, getattr(self, field.name))
        return settings

    def _for_state(self, state: State) -> Self:
        """Checks that the state is this agent's, and returns the agent in the state's dtype."""
        inputs.check_state(state, self._static_settings())
        return self._in_dtype(state.gamma.dtype)

    def _in_dtype(self, dtype: Any) -> Self:
        inputs.check_scalars(self)
        return cast_floats(self, dtype)

    def _prepare(self, state: State, contexts: Any, batched: bool) -> tuple[Self, Array]:
        return self._for_state(state), inputs.as_contexts(contexts, state, self.num_arms, batched)

    def _arms_in(self, contexts: Array) -> int:
        return self.num_arms or contexts.shape[1]

    def _with_gamma(self, state: State) -> State:
        return state.replace(gamma=self._gamma(state).astype(state.gamma.dtype))

    def _predict_all(self, state: State, contexts: Array) -> tuple[Array, Features]:
        """Predicts every arm of a batch. An arm whose context is not finite gets the mean NaN."""
        batch, arms = len(contexts), self._arms_in(contexts)
        if self.num_arms:
            heads = jnp.broadcast_to(jnp.arange(arms, dtype=jnp.int32), (batch, arms))
            mean, features = self._predict(state, contexts, heads)
            return jnp.where(inputs.is_moderate(contexts, 1)[:, None], mean, jnp.nan), features
        rows = contexts.reshape(batch * arms, *contexts.shape[2:])
        predicted = self._predict(state, rows, jnp.zeros((batch * arms, 1), jnp.int32))
        mean, features = jax.tree.map(lambda x: x.reshape(batch, arms, *x.shape[2:]), predicted)
        return jnp.where(inputs.is_moderate(contexts, 2), mean, jnp.nan), features

    def _width(self, state: State, variance: Array) -> Array:
        return self.exploration * state.gamma * jnp.sqrt(variance)

    def _outlook(self, state: State, predicted: tuple[Array, Features], mask: Any) -> Outlook:
        mean, features = predicted
        width = self._width(state, state.covariance.variance(features)[0])
        return Outlook(mean[0], width, state.num_observations, inputs.as_mask("mask", mask, width.shape))

    def _decide(self, luck: Luck, outlook: Outlook) -> Decision:
        action = choose(self.rule, luck, outlook)
        mean, bonus = self._in_reward_units(outlook.mean, outlook.width)
        return Decision(action, mean, bonus, propensity(self.rule, luck, outlook, action).astype(mean.dtype))

    def _pick_in_turn(
        self, keys: Array, state: State, predicted: tuple[Array, Features], masks: Array, rewards: Array | None = None
    ) -> Decision:
        """Makes a pick for each key: one from each context, or all from a single context, without repeats.

        Given the `rewards` [batch, arms] that the picks will earn, it decides as if each were observed at once.
        """
        mean, features = predicted
        counts = self._takes_features(state, features)
        if rewards is not None:
            counts &= self._takes_reward(rewards)
        is_slate = len(mean) < len(keys)

        def pick(carry: Any, turn: tuple[Array, Luck]) -> tuple[Any, Decision]:
            (scratch, count, free), (slot, luck) = carry, turn
            row = jnp.zeros_like(slot) if is_slate else slot
            outlook = Outlook(mean[row], self._width(state, scratch.variance(row)), count, masks[row] & free)
            decision = self._decide(luck, outlook)
            arm = jnp.maximum(decision.action, 0)
            counted = (decision.action >= 0) & counts[row, arm]
            if is_slate:
                free &= jnp.arange(len(free)) != decision.action
            if rewards is not None:
                count += counted
            return (scratch.count(slot, row, arm, counted), count, free), decision

        luck = jax.vmap(lambda key: draw_luck(self.rule, key, mean.shape[1]))(keys)
        start = state.covariance.scratch(features, len(keys)), state.num_observations, jnp.ones(mean.shape[1], bool)
        return lax.scan(pick, start, (jnp.arange(len(keys), dtype=jnp.int32), luck))[1]

    def _takes_features(self, state: State, features: Features) -> Array:
        """Marks the vectors whose gᵀZ⁻¹g cannot overflow: [rows, arms]."""
        longest = jnp.finfo(features.dtype).max / 64 * jnp.minimum(state.covariance.regularization, 1)
        return features.squared_norm() <= longest

    def _observe(
        self, state: State, contexts: Array, actions: Array, rewards: Array, valid: Array, known: Features | None = None
    ) -> State:
        """`known` holds every arm's features, if a choice under this same state has just found them."""
        in_range = (actions >= 0) & (actions < self._arms_in(contexts))
        heads = arms = jnp.where(in_range, actions, 0)
        if self.num_arms is None:
            contexts, heads = jax.vmap(lambda all_, arm: all_[arm])(contexts, arms), jnp.zeros_like(arms)
        features = self._predict(state, contexts, heads[:, None])[1] if known is None else known.played(arms)
        sound = in_range & inputs.is_moderate(contexts, 1) & self._takes_reward(rewards)
        taken = valid & sound & self._takes_features(state, features)[:, 0]
        rows = jax.tree.map(lambda x: jnp.where(taken, x.T, 0).T, Rows(contexts, heads, rewards))
        state = self._learn(state, rows, features.where(taken), taken).replace(
            num_observations=state.num_observations + jnp.sum(taken, dtype=jnp.int32),
            num_rejected=state.num_rejected + jnp.sum(valid & ~taken, dtype=jnp.int32),
        )
        return state.replace(gamma=jnp.where(jnp.any(taken), self._with_gamma(state).gamma, state.gamma))
