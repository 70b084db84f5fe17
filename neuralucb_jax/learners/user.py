"""Makes a learner of any object with `init`, `select` and `update`, for a blend or a policy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from neuralucb_jax._core.loops import repeat, scan
from neuralucb_jax._core.settings import static
from neuralucb_jax._core.trees import take
from neuralucb_jax.contexts.nodes import Candidates
from neuralucb_jax.contexts.structure import is_no_context
from neuralucb_jax.learners.base import Encoding, Feedback, Learner, Prediction
from neuralucb_jax.learners.state import State


class UserLearner(Learner[None]):
    """The agent's whole state is `params`. It learns one row after another."""

    agent: Any
    num_arms: int | None = static()
    takes_variables: bool = static()

    def init(self, key: Array, blank: State[Any], variables: Any) -> State[None]:
        given = {"variables": variables} if variables is not None and self.takes_variables else {}
        own = self.agent.init(key, self._context(blank.row.zeros(1)), **given)
        return blank.replace(params=jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), own))

    def encode(self, state: State[None], contexts: Any, heads: Array) -> Encoding:
        return Encoding(None, (jax.tree.map(lambda x: x[:, None], contexts), heads))

    def predict(self, state: State[None], encoding: Encoding) -> Prediction:
        def one(rows: Any, heads: Array) -> tuple[Array, ...]:
            decision = self.agent.select(jax.random.key(0), state.params, self._context(rows), None)
            mean, width = (jnp.asarray(x, state.gamma.dtype) for x in (decision.mean, decision.bonus))
            if not mean.shape == width.shape == (self.num_arms or len(heads),):
                raise ValueError(
                    f"{type(self.agent).__name__} gave a mean {mean.shape} and a bonus {width.shape} for "
                    f"{self.num_arms or len(heads)} arms. Give one of each for every arm. If the arms share one "
                    "context, give it a num_arms."
                )
            return tuple(x[heads] if self.num_arms else x for x in (mean, width))

        (mean, width), spread = jax.vmap(one)(*encoding.parts), state.monitor.reward_scale
        return Prediction(mean, width, width / jnp.where(spread > 0, spread, 1), None)

    def reserve(self, state: State[None], picks: Feedback, seen: Prediction) -> State[None]:
        return state

    def observe(self, state: State[None], feedback: Feedback, seen: Prediction) -> State[None]:
        if not isinstance(feedback.weights, float):
            raise ValueError(f"The update of {type(self.agent).__name__} takes no weight. Repeat the rows instead.")

        def update(own: Any, row: Any) -> tuple[Any, None]:
            given = self._context(row[0].contexts), row[0].heads(self.num_arms or 1)[0, 0], row[0].rewards[0]
            return repeat(row[1][0], lambda _, own: self.agent.update(own, *given), own), None

        rows = jax.tree.map(lambda x: x[:, None], (feedback.rows, feedback.valid))
        return state.replace(params=scan(update, state.params, rows)[0])

    def report(self, state: State[None]) -> dict[str, Array]:
        return {"penalty": jnp.full_like(state.gamma, jnp.nan)}

    @property
    def has_network(self) -> bool:
        return self.takes_variables

    def _context(self, rows: Any) -> Any:
        """Turns rows back into one round's context. With a context per arm, each row is an arm."""
        if self.num_arms:
            return None if is_no_context(rows) else take(rows, 0)
        return rows.replace(shared=take(rows.shared, 0)) if isinstance(rows, Candidates) else rows
