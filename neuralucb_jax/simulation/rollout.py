"""One seed's run, as one compiled program."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from neuralucb_jax._core import sizes
from neuralucb_jax._core.discount import may_discount, without_discount
from neuralucb_jax._core.host import warn_of_wrapping
from neuralucb_jax._core.loops import batch_max, map_drawing, while_loop
from neuralucb_jax._core.settings import check_count, check_key
from neuralucb_jax._core.tracing import compiled, numerics
from neuralucb_jax._core.trees import num_bytes
from neuralucb_jax.agents.base import has_own_methods
from neuralucb_jax.agents.scan import Block, Options, block_size, play_block
from neuralucb_jax.envs import Round


class Trace(NamedTuple):
    """What happened in each round. The last axis is the rounds.

    Attributes:
        actions: the arm played, or −1 if none was.
        rewards: what it paid.
        regret: the best allowed arm's expected reward, less the played arm's.
    """

    actions: Any
    rewards: Any
    regret: Any

    @property
    def cumulative_regret(self) -> Any:
        """The regret up to and including each round."""
        if isinstance(self.regret, np.ndarray):
            return np.cumsum(self.regret, axis=-1, dtype=np.float64)
        return jnp.cumsum(self.regret, axis=-1)


class Predictions(NamedTuple):
    """What an agent expected of each arm in each round, beside the truth. The last two axes are [rounds, arms].

    Attributes:
        means: the predicted rewards.
        bonuses: their optimism.
        expected_rewards: the environment's.
    """

    means: Any
    bonuses: Any
    expected_rewards: Any


Outcome = tuple[Trace, Predictions | None]


class _Keys(NamedTuple):
    agent: Array
    instance: Array
    draws: Array
    decisions: Array


def rollout(
    key: Array,
    agent: Any,
    env: Any,
    num_rounds: int,
    *,
    state: Any = None,
    start: ArrayLike = 0,
    variables: Any = None,
    batch: int = 1,
) -> tuple[Any, Trace]:
    """Plays `num_rounds` rounds, and returns the final state and the trace. It can be jitted and vmapped.

    With `a, b, c, d = jax.random.split(key, 4)`, it calls `agent.init` with a, `env.init` with b, and in round t
    `env.draw` with `fold_in(c, t)` and `agent.select` with `fold_in(d, t)`. So all agents meet the same rounds.

    Args:
        key: the seed.
        agent: any pytree with `init`, `select` and `update`.
        env: any pytree with `init` and `draw`.
        num_rounds: how many rounds to play.
        state: a state to go on from, in place of a new one.
        start: the first round's number. To go on with a run, pass its key, its state and the rounds played.
        variables: a pretrained network's, for `agent.init`.
        batch: the rounds that are decided before any of their rewards come. `select_batch` decides them with the key
            of the first, and `update_batch` learns them. The last batch may be shorter. An agent that lacks those
            methods, or overrides only `select` or `update`, is called for one round after another.
    """
    check_key(key)
    if state is not None and variables is not None:
        raise ValueError("variables go into a new state, and this run has one already. Pass state or variables.")
    check_players(agent, env)
    if not isinstance(start, jax.core.Tracer):
        start = np.int32(check_count("start", np.asarray(start)[()], least=0, most=2**31 - 1))
    num_rounds = check_count("num_rounds", num_rounds, least=0)
    options = Options(may_discount(agent), batch=batch_within(batch, num_rounds), is_fresh=state is None)
    return _rollout(key, agent, env, state, variables, start, num_rounds, options)


def batch_within(batch: int, num_rounds: int) -> int:
    """Checks `batch`, and cuts it to the length of a run."""
    return min(check_count("batch", batch), max(num_rounds, 1))


def check_players(agent: Any, env: Any) -> None:
    """Refuses an agent or an environment that cannot be an argument of a compiled run."""
    for name, value, methods in (("agent", agent, ("init", "select", "update")), ("env", env, ("init", "draw"))):
        if jax.tree_util.all_leaves([value]) or not all(hasattr(value, method) for method in methods):
            given = f"the class {value.__name__}. Pass an instance" if isinstance(value, type) else type(value)
            raise ValueError(
                f"{name} must be a pytree, such as a flax.struct.PyTreeNode, with the methods {', '.join(methods)}, "
                f"but it is {given}."
            )
        warn_of_wrapping(name, value)
    arms = getattr(agent, "num_arms", None)
    if arms is not None and arms != getattr(env, "num_arms", arms):
        raise ValueError(f"The agent has num_arms={arms}, but the environment has {env.num_arms} arms.")


@numerics
def first_state(key: Array, agent: Any, env: Any, variables: Any) -> Any:
    """Returns the state that a run under `key` starts from."""
    given = {} if variables is None else {"variables": variables}  # a user's own `init` need not take them
    return agent.init(_Keys(*jax.random.split(key, 4)).agent, _first_round(key, env).context, **given)


@numerics
def blank_outcome(key: Array, env: Any, records: bool) -> Outcome:
    """Returns one round's outcome, for its shapes and dtypes."""
    drawn = _first_round(key, env)
    return _outcome(drawn, jnp.int32(0), *[drawn.rewards] * (2 * records))


@numerics
def advance(
    key: Array, agent: Any, env: Any, state: Any, start: Array, count: Array, most: int, options: Options
) -> tuple[Any, Outcome]:
    """Plays `count` rounds, which may be traced, into an outcome of `most` rounds."""
    keys = _Keys(*jax.random.split(key, 4))
    discounts, records, batch, _ = options
    instance, first = env.init(keys.instance), jax.eval_shape(_first_round, key, env)
    _warn_of_shared_rows(agent, first)
    size = block_size(agent, max(min(most, sizes.BYTES_DRAWN // num_bytes(first)), 1), batch)
    agent = agent if discounts or has_own_methods(agent) else without_discount(agent)

    def next_block(carry: tuple[Array, Any, Outcome]) -> tuple[Array, Any, Outcome]:
        # Rounds do not depend on actions, so a block is drawn at once. The agent may stop short of its end.
        done, state, outcome = carry
        times = start + done + jnp.arange(size, dtype=jnp.int32)
        rounds = map_drawing(key, lambda t: _draw(keys, env, instance, t), times)
        decision_keys = map_drawing(key, lambda t: jax.random.fold_in(keys.decisions, t), times)
        block = Block(decision_keys, rounds.context, rounds.rewards, rounds.mask)
        state, decided, played = play_block(agent, state, block, jnp.minimum(count - done, size), options)
        part = jax.vmap(_outcome)(rounds, *decided[: 1 + 2 * records])
        outcome = jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new.astype(x.dtype), done, 0), outcome, part
        )
        return done + played, state, outcome

    blank = jax.eval_shape(lambda: blank_outcome(key, env, records))
    empty = jax.tree.map(lambda x: jnp.zeros((most + size, *x.shape), x.dtype), blank)
    _, state, outcome = while_loop(lambda c: batch_max(count - c[0]) > 0, next_block, (jnp.int32(0), state, empty))
    return state, jax.tree.map(lambda x: x[:most], outcome)


@functools.partial(compiled, static_argnames=("num_rounds", "options"))
def _rollout(
    key: Array, agent: Any, env: Any, state: Any, variables: Any, start: Any, num_rounds: int, options: Options
) -> tuple[Any, Trace]:
    state = first_state(key, agent, env, variables) if state is None else state
    start, count = start.astype(jnp.int32), jnp.int32(num_rounds)
    state, (trace, _) = advance(key, agent, env, state, start, count, num_rounds, options)
    return state, trace


def _warn_of_shared_rows(agent: Any, drawn: Round) -> None:
    shape: tuple[int, ...] = getattr(drawn.context, "shape", ())
    if len(shape) == 2 and shape[0] == getattr(agent, "num_arms", None):
        warnings.warn(
            f"The context {shape} has a row for each arm, but an agent with num_arms reads it as one context that all "
            "arms share, and learns far more slowly. Leave num_arms out, unless that is what you mean.",
            stacklevel=2,
        )


def _first_round(key: Array, env: Any) -> Round:
    keys = _Keys(*jax.random.split(key, 4))
    return _draw(keys, env, env.init(keys.instance), jnp.int32(0))


def _draw(keys: _Keys, env: Any, instance: Any, t: Array) -> Round:
    drawn = env.draw(jax.random.fold_in(keys.draws, t), instance, t)
    drawn = Round(*drawn) if isinstance(drawn, tuple) else Round(*(getattr(drawn, name) for name in Round._fields))
    expected, rewards = (jnp.asarray(x) * 1.0 for x in (drawn.expected_rewards, drawn.rewards))
    mask = jnp.ones(expected.shape, bool) if drawn.mask is None else jnp.asarray(drawn.mask)
    if expected.ndim != 1 or not expected.shape == rewards.shape == mask.shape or mask.dtype != bool:
        raise ValueError(
            f"The environment drew expected rewards {expected.shape}, rewards {rewards.shape} and a {mask.dtype} mask "
            f"{mask.shape}. Each must be [arms], and the mask boolean."
        )
    return Round(drawn.context, expected, rewards, mask)


def _outcome(drawn: Round, action: Array, *predicted: Array) -> Outcome:
    """An agent that passes, or plays a masked arm, earns nothing and has the regret of the worst allowed arm."""
    expected, mask = drawn.expected_rewards, jnp.asarray(drawn.mask)
    played = mask & (jnp.arange(len(mask)) == action)
    earned = jnp.min(expected, where=jnp.where(jnp.any(played), played, mask), initial=jnp.inf)
    regret = jnp.where(jnp.any(mask), jnp.max(expected, where=mask, initial=-jnp.inf) - earned, 0)
    trace = Trace(action, jnp.sum(drawn.rewards, where=played), regret)
    return trace, Predictions(*predicted, expected_rewards=expected) if predicted else None  # type: ignore[misc]
