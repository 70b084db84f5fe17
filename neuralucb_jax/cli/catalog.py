"""The tasks and agents that the command knows by name, and the inputs that suit each agent."""

import difflib
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import neuralucb_jax as nj
from neuralucb_jax.logs.scales import centre_and_scale
from neuralucb_jax.policy.agents import needs_unit_rewards, takes_raw_inputs

TASKS: dict[str, Callable[[], Any]] = {
    "square": lambda: nj.envs.Synthetic("square"),
    "quadratic": lambda: nj.envs.Synthetic("quadratic"),
    "cosine": lambda: nj.envs.Synthetic("cosine"),
    "linear": nj.envs.Linear,
    "wheel": nj.envs.Wheel,
    "exact-wheel": lambda: nj.envs.Wheel(noise=0),
    "clicks": nj.envs.Clicks,
    "useless-context": lambda: nj.envs.Clicks(rate=0.05, effect=0),
    "curved-clicks": nj.envs.CurvedClicks,
    "segments": nj.envs.Segments,
    "shared-linear": nj.envs.SharedLinear,
    "revenue": nj.envs.Revenue,
}

AGENTS: dict[str, Callable[[int | None], Any]] = {
    "auto": nj.Auto,
    "auto-logistic": lambda num_arms: nj.Auto(num_arms, loss="logistic"),
    "blend": lambda num_arms: nj.Blend((nj.LinUCB(num_arms), nj.NeuralUCB(num_arms))),
    "neural-ucb": nj.NeuralUCB,
    "neural-ucb-logistic": lambda num_arms: nj.NeuralUCB(num_arms, loss="logistic"),
    "neural-ucb-paper": lambda num_arms: nj.NeuralUCB.paper(20, 2, num_arms=num_arms, train_every=50),
    "neural-ucb-authors": lambda num_arms: nj.NeuralUCB.authors(num_arms=num_arms),
    "neural-ts": nj.NeuralTS,
    "neural-epsilon-greedy": nj.NeuralEpsilonGreedy,
    "neural-greedy": lambda num_arms: nj.NeuralUCB(num_arms, exploration=0),
    "neural-square-cb": lambda num_arms: nj.NeuralUCB(num_arms, rule=nj.rules.SquareCB()),
    "neural-softmax": lambda num_arms: nj.NeuralUCB(num_arms, rule=nj.rules.Softmax()),
    "ensemble": nj.Ensemble,
    "ensemble-ts": lambda num_arms: nj.Ensemble(num_arms, rule=nj.rules.Thompson()),
    "ntk-ucb": nj.NTKUCB,
    "neural-ucb0": nj.NeuralUCB0,
    "kernel-ucb": nj.KernelUCB,
    "lin-ucb": nj.LinUCB,
    "lin-ts": nj.LinTS,
}


def unknown(kind: str, name: str, known: Collection[str]) -> ValueError:
    """Builds the error for a mistyped name."""
    hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, n=1))
    return ValueError(f"There is no {kind} {name!r}.{hint} The names are {', '.join(known)}.")


def agent_names(listed: str) -> list[str]:
    """Splits a comma-separated list of agents, and checks each."""
    return list(dict.fromkeys(map(agent_name, listed.split(","))))


def agent_name(name: str) -> str:
    """Checks an agent's name."""
    if (name := name.strip().lower()) not in AGENTS:
        raise unknown("agent", name, AGENTS)
    return name


def check_rewards(name: str, agent: Any, rewards: Any) -> None:
    """Refuses rewards that the named agent would reject."""
    if needs_unit_rewards(agent) and not np.all((rewards >= 0) & (rewards <= 1)):
        raise ValueError(f"{name} needs rewards from 0 to 1. For other rewards, use {name.removesuffix('-logistic')}.")


class _WithIntercept(nj.envs.Environment):
    """Another environment, with a 1 at the end of each context."""

    inner: Any

    def init(self, key: Array) -> Any:
        return self.inner.init(key)

    def draw(self, key: Array, instance: Any, t: ArrayLike) -> nj.envs.Round:
        drawn = self.inner.draw(key, instance, t)
        return drawn._replace(context=jnp.concatenate([drawn.context, jnp.ones_like(drawn.context[..., :1])], axis=-1))


def player(agent: Any) -> Callable[[Any], tuple[Any, Any]]:
    """Returns an entry for `compare`: a function from a task to `agent` and that task with inputs that suit it."""
    return lambda env: (agent, task_for(agent, env))


def task_for(agent: Any, env: Any) -> Any:
    """Returns the same rounds with the inputs that suit `agent`. A built-in task's are already of a moderate size."""
    if isinstance(env, nj.envs.Classification):
        return env.replace(features=features_for(agent, np.asarray(env.features)))
    return env if takes_raw_inputs(agent) else _WithIntercept(env)


def features_for(agent: Any, features: np.ndarray) -> np.ndarray:
    """Standardises the columns and adds an intercept, for an agent with no normaliser of its own."""
    if takes_raw_inputs(agent) and features.shape[1]:
        return features
    standard = np.ones((len(features), features.shape[1] + 1), np.float32)
    for index, column in enumerate(features.T):
        centre, scale = centre_and_scale(column)
        standard[:, index] = (column - centre) / scale
    return standard
