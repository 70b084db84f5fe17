"""The steps that the public methods and `rollout` share. Each takes checked rows, and a round is a batch of one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.loops import map_drawing, repeat, scan, scan_pieces
from neuralucb_jax._core.settings import Settings, static
from neuralucb_jax._core.sums import saturating_add, sums_before
from neuralucb_jax._core.trees import num_bytes, of_arms, take
from neuralucb_jax.agents import inputs
from neuralucb_jax.agents.decisions import Decision
from neuralucb_jax.contexts.layouts import Layout
from neuralucb_jax.contexts.structure import are_sound
from neuralucb_jax.learners.base import Due, Encoding, Feedback, Learner, Prediction
from neuralucb_jax.learners.state import State
from neuralucb_jax.rules.rules import sampler_for
from neuralucb_jax.rules.samplers import EpsilonSampler, Estimates, Sampler
from neuralucb_jax.training.replay import Rows


class Offer(NamedTuple):
    """All the arms of some rounds, as far as only a training can change what is known of them."""

    contexts: Any
    encoding: Encoding
    are_sound: Array  # [rows, arms or 1]


class Player(Settings):
    """A learner with a rule: what an agent's settings assemble."""

    learner: Learner[Any]
    rule: Any
    layout: Layout = static()

    @property
    def sampler(self) -> Sampler:
        """What applies the rule."""
        return sampler_for(self.rule, self.learner.likelihood.in_reward_units)

    def contexts(self, state: State[Any], contexts: Any, batched: bool, learns: bool = False) -> Any:
        """Checks a caller's contexts, and returns them as rows."""
        return inputs.as_contexts(contexts, state.row, self.layout, batched, learns)

    # Choosing.

    def offer(self, state: State[Any], contexts: Any) -> Offer:
        """Encodes every arm."""
        encoding = self.layout.over_arms(lambda rows, heads: self.learner.encode(state, rows, heads), contexts)
        return Offer(contexts, encoding, self.layout.are_sound(contexts))

    def predict(self, state: State[Any], offer: Offer) -> Prediction:
        """Predicts every arm. One whose context is bad gets the mean NaN, and so is never played."""
        prediction = self.learner.predict(state, offer.encoding)
        return prediction._replace(mean=jnp.where(offer.are_sound, prediction.mean, jnp.nan))

    def estimates(self, state: State[Any], mean: Array, width: Array, mask: Array) -> Estimates:
        """Returns what the rule sees of one row."""
        return Estimates(mean, width, state.num_observations, mask, state.monitor.reward_scale)

    def draw_noise(self, keys: Array, num_arms: int) -> Any:
        """Draws the noise of a decision for each key."""
        return map_drawing(keys, lambda key: self.sampler.draw(key, num_arms), keys)

    def decide(self, noise: Any, seen: Estimates) -> Decision:
        """Applies the rule to one row."""
        action, propensity = self.sampler.choose(noise, seen)
        mean, bonus = self.learner.likelihood.in_reward_units(seen.mean, seen.width)
        return Decision(action, mean, bonus, propensity.astype(mean.dtype))

    def decide_rows(self, state: State[Any], noise: Any, prediction: Prediction, masks: Array) -> Decision:
        """Applies the rule to each row."""

        def one(noise: Any, *row: Array) -> Decision:
            return self.decide(noise, self.estimates(state, *row))

        rows = noise, prediction.mean, prediction.width, masks
        return jax.vmap(one)(*rows) if len(masks) > 1 else as_batch(one(*take(rows, 0)))

    def pick(self, state: State[Any], noise: Any, offer: Offer, masks: Array) -> tuple[State[Any], Decision]:
        """Decides, and counts the picks into Z, so that they lower the uncertainty that later picks see."""
        decision = self.decide_rows(state, noise, prediction := self.predict(state, offer), masks)
        picks = self.feedback(offer.contexts, decision.action, jnp.zeros(len(masks), state.gamma.dtype))
        seen = of_arms(prediction, picks.rows.arms)
        return self.learner.reserve(state, picks._replace(valid=_taken(picks, seen)), seen), decision

    def select_batch(self, key: Array, state: State[Any], contexts: Any, masks: Array) -> Decision:
        """Lets the rows pick in waves, each of which sees the earlier ones in Z."""
        (count, arms), noise = masks.shape, self.draw_noise(jax.random.split(key, len(masks)), masks.shape[1])
        waves = max(min(arms, sizes.MOST_WAVES, count // sizes.WAVE_ROWS), sizes.FEWEST_WAVES)
        most = self.most_rows(state, contexts)
        size, fits = 1 if count <= sizes.WAVE_ROWS else min(-(-count // waves), most), count <= most

        def wave(state: State[Any], rows: tuple[Any, Any, Array]) -> tuple[State[Any], Decision]:
            return self.pick(state, rows[0], rows[1] if fits else self.offer(state, rows[1]), rows[2])

        rows, decisions = (noise, self.offer(state, contexts) if fits else contexts, masks), []
        if count > size:
            state, early = scan_pieces(wave, state, jax.tree.map(lambda x: x[:-size], rows), size)
            decisions.append(early)
        decisions.append(wave(state, jax.tree.map(lambda x: x[-size:], rows))[1])  # its picks need not enter Z
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *decisions)

    def select_top(self, key: Array, state: State[Any], contexts: Any, mask: Array, k: int) -> Decision:
        """Picks `k` different arms of one row."""
        offer = self.offer(state, contexts)

        def place(carry: tuple[State[Any], Array], noise: Any) -> tuple[tuple[State[Any], Array], Decision]:
            state, decision = self.pick(carry[0], as_batch(noise), offer, carry[1][None])
            return (state, carry[1] & (jnp.arange(len(mask)) != decision.action)), take(decision, 0)

        return scan(place, (state, mask), self.draw_noise(jax.random.split(key, k), len(mask)))[1]

    def most_rows(self, state: State[Any], contexts: Any) -> int:
        """Returns how many rows like these may be decided at once."""
        first = jax.tree.map(lambda x: x[:1], contexts)
        prediction = jax.eval_shape(lambda: self.predict(state, self.offer(state, first)))
        draws = 0 if isinstance(self.sampler, EpsilonSampler) else sizes.THOMPSON_NODES
        return _fitting(num_bytes(prediction) + draws * num_bytes(prediction.mean))

    # Learning.

    def feedback(self, contexts: Any, actions: Array, rewards: Array, weights: Any = 1.0) -> Feedback:
        """Returns the played arms' rows. Those that can be learned from are valid."""
        in_range = (actions >= 0) & (actions < self.layout.num_arms(contexts))
        arms = jnp.where(in_range, actions, 0)
        rows = Rows(self.layout.played(contexts, arms), arms, rewards)
        valid = in_range & are_sound(rows.contexts, 1) & self.learner.accepts(rewards)
        if isinstance(weights, float):
            return Feedback(rows, valid)
        valid &= (weights >= 0) & (weights <= sizes.LARGEST_WEIGHT)
        return Feedback(rows, valid, jnp.where(valid, weights, 0))

    def observe(self, state: State[Any], feedback: Feedback, asked: Array) -> State[Any]:
        """Learns from the rows that are `asked` for, and counts the bad ones among them as rejected."""
        taken = (feedback.valid & asked).astype(jnp.int32)
        state, is_weighted = self.learner.fade(state, jnp.sum(taken, dtype=jnp.int32)), jnp.ndim(feedback.weights)

        def predicted(state: State[Any], rows: Rows) -> Prediction:
            encoding = self.learner.encode(state, rows.contexts, rows.heads(self.layout.num_heads))
            return self.learner.predict(state, encoding)

        def piece(state: State[Any], rows: tuple[Feedback, Array]) -> tuple[State[Any], None]:
            feedback = rows[0] if is_weighted else rows[0]._replace(weights=1.0)
            return self.learn(state, feedback, rows[1], predicted(state, feedback.rows)), None

        most = 1 if len(asked) <= sizes.WAVE_ROWS else -(-len(asked) // self.learner.num_pieces)
        if most > 1:
            first = jax.tree.map(lambda x: x[:1], feedback.rows)
            most = min(most, _fitting(num_bytes(jax.eval_shape(predicted, state, first))))
        weights, later = feedback.weights if is_weighted else None, sums_before(taken, reverse=True)
        return scan_pieces(piece, state, (feedback._replace(weights=weights, later=later), asked), most)[0]

    def learn(self, state: State[Any], feedback: Feedback, asked: Array, seen: Prediction) -> State[Any]:
        """Does `observe` after the discount, given the played arms' predictions."""
        taken, expected = asked & _taken(feedback, seen), self.learner.likelihood.expected(seen.mean[:, 0])
        state = state.replace(
            num_observations=saturating_add(state.num_observations, taken),
            num_rejected=saturating_add(state.num_rejected, asked & ~taken),
            monitor=state.monitor.add(feedback.rows, expected, seen.uncertainty[:, 0], taken, feedback.weights),
        )
        return self.learner.observe(state, feedback._replace(valid=taken), seen)

    def observe_one(self, state: State[Any], context: Any, action: Any, reward: Any) -> State[Any]:
        """Checks one round's feedback, and does `observe`. An array that does not change stays itself."""
        contexts = self.contexts(state, context, batched=False, learns=True)
        feedback = self.feedback(contexts, *inputs.as_feedback(action, reward, (), state.gamma.dtype))
        return self.observe(state, feedback, jnp.ones(1, bool))

    def due(self, before: State[Any], state: State[Any], most_rows: int, has_all: bool) -> Due:
        """Counts the trainings that fell due over up to `most_rows`. It `has_all` of those unless some were bad."""
        clock, period = self.learner.clock(before), self.learner.period
        count = (clock % period + jnp.maximum(self.learner.clock(state) - clock, 0)) // period
        return Due(count, -(-most_rows // period), has_all and most_rows >= period)

    def train_if(self, state: State[Any], due: Due) -> State[Any]:
        """Runs the trainings that are `due`, and skips the work if there may well be none."""
        if due.is_nearly_most:
            return self.learner.train(state, due)
        return repeat(due.times > 0, lambda _, state: self.learner.train(state, due), state)


def as_batch(row: Any) -> Any:
    """Gives one row's arrays a batch axis."""
    return jax.tree.map(lambda x: x[None], row)


def _fitting(bytes_in_row: int) -> int:
    return min(max(sizes.BYTES_AT_ONCE // bytes_in_row, 1), sizes.ROWS_AT_ONCE)


def _taken(feedback: Feedback, seen: Prediction) -> Array:
    """Marks the valid rows whose weighted gᵀZ⁻¹g is far from overflowing."""
    largest = jnp.finfo(seen.mean.dtype).max / sizes.OVERFLOW_MARGIN
    return feedback.valid & (jnp.maximum(feedback.weights, 1) * seen.uncertainty[:, 0] ** 2 <= largest)
