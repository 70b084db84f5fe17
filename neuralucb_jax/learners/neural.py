"""NeuralUCB as its paper has it. With f(x; θ) for the network and g for its gradient, a round is three equations.

    `predict`   play the highest f(x; θ) + γ √(gᵀZ⁻¹g)
    `observe`   Z ← Z + g gᵀ
    `train`     θ ← the minimiser of Σ loss(f, r) and a penalty, as far as the `recipe` finds it

`Model.gradients` gives g, which is `jax.vmap(jax.grad(f))` over the arms. A `Recipe` says how to train, and what γ is.
"""

import functools
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from neuralucb_jax._core import discount, sizes
from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.loops import map_rows, scan
from neuralucb_jax._core.names import saved_as
from neuralucb_jax._core.protocols import returned
from neuralucb_jax._core.settings import Settings, static
from neuralucb_jax._core.trees import tree_where
from neuralucb_jax.bonuses import Bonus
from neuralucb_jax.covariances import Covariance, Diagonal, Features, Full, LastLayer
from neuralucb_jax.covariances.base import added, measured, reserved
from neuralucb_jax.covariances.deferred import Deferred, is_worth_deferring
from neuralucb_jax.learners.base import Due, Encoding, Feedback, Learner, Prediction
from neuralucb_jax.learners.state import State
from neuralucb_jax.networks.fitting import Network
from neuralucb_jax.networks.model import Model
from neuralucb_jax.training.losses import Loss
from neuralucb_jax.training.replay import Replay, Rows
from neuralucb_jax.training.scaling import Scales


@saved_as(
    replay="replay", scales="scales", trainer="trainer", bonus="bonus", initial="initial", pending_discount="unfaded"
)
class NeuralState(struct.PyTreeNode):
    """What a network needs beside θ and Z."""

    replay: Replay
    scales: Scales
    trainer: Any  # what one training hands on to the next
    bonus: Any
    initial: Any  # θ₀, if the gradients are taken there
    pending_discount: Any  # the rows since a discount last faded Z


NetworkState = State[NeuralState]
N = TypeVar("N", bound=NeuralState)


class Recipe(Generic[N], Settings):
    """How a `Neural` trains, and what its γ is."""

    def gamma(self, learner: "Neural[N]", state: State[N]) -> Any:
        """Returns γ."""
        raise NotImplementedError

    def init(self, key: Array, model: Model, theta: Any, is_pretrained: bool) -> Any:
        """Returns what the first training starts from."""
        return None

    def train(self, learner: "Neural[N]", state: State[N], due: Due) -> State[N]:
        """Does `Learner.train`. A training that diverges is undone and counted."""
        raise NotImplementedError

    def penalty(self, learner: "Neural[N]", state: State[N]) -> Array:
        """Returns the c with which c‖θ‖²/2 is added to the summed loss."""
        return state.covariance.regularization

    def clock(self, state: State[N]) -> Array:
        """Does `Learner.clock`."""
        return state.learner.replay.count


class Neural(Learner[N]):
    """A trained network, whose Z keeps each g as it was when its row came."""

    recipe: Recipe[N]
    bonus: Bonus
    exploration: float
    regularization: float
    discount: float
    network: Network = static()
    covariance: Covariance | None = static()  # None leaves the form to the network
    loss: Loss = static()
    normalize: bool = static()
    train_every: int = static()
    buffer_size: int = static()
    least_pending: float = static(default=sizes.LEAST_PENDING)  # of Z, at which a discount no longer waits to fade it
    has_sample: bool = static(default=False)  # of older rows, in the replay buffer
    takes_initial_gradients: bool = static(default=False)

    def encode(self, state: State[N], contexts: Any, heads: Array) -> Encoding:
        inputs = state.learner.scales.features(contexts)
        return Encoding(self.features(state, inputs, heads), self.model(state).predict(state.params, inputs, heads))

    def predict(self, state: State[N], encoding: Encoding) -> Prediction:
        return self.bounds(state, encoding.parts, *measured(state.covariance, encoding.features))

    def observe(self, state: State[N], feedback: Feedback, seen: Prediction) -> State[N]:
        state = self.remember(self.add_to_z(state, feedback, seen), feedback, seen)
        return self.following_z(state, jnp.any(feedback.valid))

    def train(self, state: State[N], due: Due) -> State[N]:
        return self.recipe.train(self, state, due)

    # The parts of those steps.

    def model(self, state: State[N]) -> Model:
        """Returns f."""
        return self.network.fitted(state.params, state.row)

    def features(self, state: State[N], inputs: Any, heads: Array) -> Features:
        """Returns g, given standardised inputs."""
        model, initial = self.model(state), state.learner.initial
        params = model.with_theta(state.params, initial) if self.takes_initial_gradients else state.params
        return self._gradients(model, params, inputs, heads)

    def bounds(self, state: State[N], f: Array, g: Features, uncertainty: Array) -> Prediction:
        """Brings the network's outputs to the rewards' scale. No mean is shown below the floor, but it learns so."""
        scale = state.learner.scales.rewards

        def width(g: Features, confidence: Array) -> Array:
            return returned(
                self.bonus, "width", "widths", self.bonus.width(state.learner.bonus, g, confidence), confidence
            )

        mean, bonus = scale.origin + scale.unit * f, map_rows(width, g, state.gamma / scale.unit * uncertainty)
        return Prediction(jnp.maximum(mean, scale.floor), self.exploration * scale.unit * bonus, uncertainty, g, mean)

    def add_to_z(self, state: State[N], feedback: Feedback, seen: Prediction) -> State[N]:
        """Z has yet to fade for the rows of its `pending_discount`, and these rows must not fade with it."""
        weights = feedback.weights * discount.weight(self.discount, feedback.later - state.learner.pending_discount)
        return state.replace(
            covariance=added(state.covariance, self.gradients(seen).scaled(weights**0.5), feedback.valid)
        )

    def remember(self, state: State[N], feedback: Feedback, seen: Prediction) -> State[N]:
        """Puts the rows into the replay buffer, and shows them to a bonus that learns."""
        own, bonus = state.learner, state.learner.bonus
        if type(self.bonus).update is not Bonus.update:

            def learn(old: Any, row: Any) -> tuple[Any, None]:
                new = returned(self.bonus, "update", "its state", self.bonus.update(old, row[0], row[1][0]), old)
                return tree_where(row[2][0], new, old), None

            rows = seen.features, self.errors(state, feedback, seen), feedback.valid & (feedback.weights > 0)
            bonus = scan(learn, bonus, jax.tree.map(lambda x: x[:, None], rows))[0]
        replay = own.replay.add(feedback.rows, feedback.valid, feedback.weights, self.discount)
        return state.replace(learner=own.replace(replay=replay, bonus=bonus))

    def errors(self, state: State[N], feedback: Feedback, seen: Prediction) -> Array:
        """Returns each reward less its prediction, in the units of the network's output: [rows]."""
        scale = state.learner.scales.rewards
        return self.loss.residual(seen.parts[:, 0], scale.clipped(feedback.rows.rewards), scale) / scale.unit

    def standardised(self, state: State[N], rows: Rows) -> Rows:
        """Returns stored rows as training sees them."""
        scales = state.learner.scales
        return rows._replace(contexts=scales.features(rows.contexts), rewards=scales.rewards.clipped(rows.rewards))

    def means(self, state: State[N], model: Model, theta: Any, rows: Rows) -> Array:
        """Returns what a θ predicts for `standardised` rows."""
        f = model.predict(model.with_theta(state.params, theta), rows.contexts, rows.heads(model.num_outputs))
        return state.learner.scales.rewards.origin + state.learner.scales.rewards.unit * f[:, 0] + rows.offsets

    def losses(self, state: State[N], model: Model, theta: Any, rows: Rows) -> Array:
        """Returns the loss of a θ on each of some `standardised` rows."""
        return self.loss.function(self.means(state, model, theta, rows), rows.rewards, state.learner.scales.rewards)

    def with_gamma(self, state: State[N]) -> State[N]:
        """Brings γ up to date."""
        return state.replace(gamma=jnp.asarray(self.recipe.gamma(self, state), state.gamma.dtype))

    def following_z(self, state: State[N], has_changed: Array) -> State[N]:
        """Does that if Z `has_changed`."""
        return tree_where(has_changed, self.with_gamma(state), state)

    def keeps_past_gradients(self, state: State[N]) -> bool:
        """Says whether Z holds each g as it was when its row came."""
        return True

    # The rest of what an agent asks.

    def init(self, key: Array, blank: State[Any], variables: Any) -> State[N]:
        return self.with_gamma(self.start(key, blank, variables))

    def start(self, key: Array, blank: State[Any], variables: Any) -> State[N]:
        """Does `init`, except for γ."""
        row = blank.row
        model = self.network.fitted(blank.params if variables is None else variables, row)
        params, head = model.init(jax.random.split(key)[0], variables), jnp.zeros((1, 1), jnp.int32)
        example = jax.eval_shape(functools.partial(self._gradients, model), params, row.zeros(1), head)
        z = self._form(model).replace(regularization=jnp.asarray(self.regularization)).init(example)
        z = z.replace(residue=jnp.zeros_like(z.root)) if isinstance(z, LastLayer) else z  # here nothing rebuilds it
        own = NeuralState(
            replay=Replay.create(self.buffer_size, row, self.has_sample),
            scales=Scales.create(row) if self.normalize else Scales(),
            trainer=self.recipe.init(key, model, model.theta(params), variables is not None),
            bonus=self.bonus.init(jax.random.fold_in(key, 2), example),
            initial=model.theta(params) if self.takes_initial_gradients else None,
            pending_discount=jnp.int32(0),
        )
        return blank.replace(params=params, covariance=z, learner=own)

    def reserve(self, state: State[N], picks: Feedback, seen: Prediction) -> State[N]:
        return state.replace(covariance=reserved(state.covariance, self.gradients(seen), picks.valid))

    def fade(self, state: State[N], count: Array) -> State[N]:
        """Fading Z is costly, so it is put off until it matters."""
        if not discount.fades(self.discount):
            return state
        pending = state.learner.pending_discount + count
        kept = discount.weight(self.discount, pending)
        is_due = (kept < self.least_pending) & (count > 0)
        own = state.learner.replace(pending_discount=jnp.where(is_due | (kept == 1), 0, pending))
        return state.replace(covariance=state.covariance.faded(jnp.where(is_due, kept, 1)), learner=own)

    def refreshed(self, state: State[N]) -> State[N]:
        return self.with_gamma(state)

    def simplified(self, state: State[N]) -> State[N]:
        return state.replace(learner=state.learner.replace(replay=state.learner.replay.replace(given=None)))

    def defer(self, state: State[N], encoding: Encoding) -> tuple[State[N], Encoding]:
        fades_each_round = self.least_pending == 1 and discount.fades(self.discount)
        if fades_each_round or not is_worth_deferring(state.covariance):
            return state, encoding
        z, features = Deferred.of(state.covariance, encoding.features)
        return state.replace(covariance=z), encoding._replace(features=features)

    def settle(self, state: State[N]) -> State[N]:
        if not isinstance(z := state.covariance, Deferred):
            return state
        state = state.replace(covariance=z.settled(discount.fades(self.discount)))
        return self.following_z(state, z.count > 0)

    def resize(self, state: State[N], like: State[N], change: ArmChange, **options: Any) -> State[N]:
        params, own = change.resized((state.params, state.learner), (like.params, like.learner))
        z = state.covariance.with_arms(change, like.covariance, **options)
        return state.replace(params=params, covariance=z, learner=own.replace(replay=own.replay.with_arms(change)))

    def gradients(self, seen: Prediction) -> Features:
        return seen.features.scaled(self.loss.curvature(seen.parts) ** 0.5)

    def report(self, state: State[N]) -> dict[str, Array]:
        return {"penalty": self.recipe.penalty(self, state)}

    def clipped(self, state: State[N], rewards: Array) -> Array:
        scale = state.learner.scales.rewards
        return jnp.where(scale.has_varied, scale.clipped(rewards), rewards)

    def clock(self, state: State[N]) -> Array:
        return self.recipe.clock(state)

    @property
    def period(self) -> int:
        return self.train_every

    @property
    def likelihood(self) -> Loss:
        return self.loss

    @property
    def has_network(self) -> bool:
        return True

    def _form(self, model: Model) -> Covariance:
        if self.covariance is not None:
            return self.covariance
        if model.last_layer.is_complete:
            return LastLayer()
        return Full() if model.num_params <= sizes.LARGEST_FULL_Z else Diagonal()

    def _gradients(self, model: Model, params: Any, inputs: Any, heads: Array) -> Features:
        return (model.head_gradients if self._form(model).covers_last_layer else model.gradients)(params, inputs, heads)
