"""Adapts an agent to a policy's arms, and converts a built-in one to JSON and back."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from neuralucb_jax._core import tuning
from neuralucb_jax.agents.auto import Auto
from neuralucb_jax.agents.base import has_own, is_built_in
from neuralucb_jax.agents.blend import Blend
from neuralucb_jax.agents.ensemble import Ensemble
from neuralucb_jax.agents.kernel import KernelUCB, NeuralUCB0
from neuralucb_jax.agents.linear import LinUCB
from neuralucb_jax.agents.neural_ucb import NTKUCB, AuthorsNeuralUCB, NeuralUCB, PaperNeuralUCB
from neuralucb_jax.agents.presets import LinTS, NeuralEpsilonGreedy, NeuralTS
from neuralucb_jax.agents.trained import TrainedAgent
from neuralucb_jax.agents.user import UserAgent, as_pytree
from neuralucb_jax.bonuses import Confidence
from neuralucb_jax.networks.mlp import MLP, NTKMLP, BlockMLP
from neuralucb_jax.rules import UCB, EpsilonGreedy, Softmax, SquareCB, Thompson
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.training.tuning import Calibration, Embedding, Level, Memory, Regression, Scaling, Tuning

# These names are part of the file format.
_CLASSES: dict[str, type] = {
    **{"Auto": Auto, "Blend": Blend, "LinUCB": LinUCB, "LinTS": LinTS, "KernelUCB": KernelUCB},
    **{"NeuralUCB": NeuralUCB, "NeuralTS": NeuralTS, "NeuralEpsilonGreedy": NeuralEpsilonGreedy},
    **{"NeuralUCB.paper": PaperNeuralUCB, "NeuralUCB0": NeuralUCB0, "NTKUCB": NTKUCB, "Ensemble": Ensemble},
    **{"UCB": UCB, "EpsilonGreedy": EpsilonGreedy, "Thompson": Thompson, "ConfidenceRadius": ConfidenceRadius},
    **{"Softmax": Softmax, "SquareCB": SquareCB, "MLP": MLP, "NTKMLP": NTKMLP},
    **{"NeuralUCB.authors": AuthorsNeuralUCB, "BlockMLP": BlockMLP, "Confidence": Confidence},
    **{"Tuning": Tuning, "Scaling": Scaling, "Calibration": Calibration, "Memory": Memory},
    **{"Embedding": Embedding, "Regression": Regression, "Level": Level},
}
_LIBRARIES = {"optax": optax, "jax.nn": jax.nn}


def agent_for(
    agent: Any, num_arms: int | None, epsilon: float | None, is_binary: bool = False, usual_epsilon: float | None = None
) -> Any:
    """Returns the policy's agent. `agent` is None for `Auto`, an instance, or a function of `num_arms` such as a class.

    Unless it is an instance, it gets the logistic loss for rewards that are all 0 or 1.
    """
    is_logistic = is_binary and is_factory(agent)
    agent = (agent or Auto)(num_arms) if is_factory(agent) else agent
    if num_arms and getattr(agent, "num_arms", None) not in (None, num_arms):
        raise ValueError(f"agent has num_arms={agent.num_arms}, but there are {num_arms} arms. Leave num_arms out.")
    return exploring(_adapted(agent, num_arms, is_logistic), epsilon, usual_epsilon)


def default_for(num_rows: int) -> Any:
    """Returns what builds the default agent. A long log can teach a second hidden layer."""
    return functools.partial(Auto, network=MLP(tuning.DEEP_WIDTHS)) if num_rows >= tuning.DEEP_ROWS else Auto


def with_loss(agent: Any, loss: str) -> Any:
    """Sets the loss of an agent's networks."""
    if members := given_members(agent):
        return agent.replace(
            members=[member.replace(loss=loss) if hasattr(member, "loss") else member for member in members]
        )
    if not hasattr(agent, "loss") and loss != "squared":
        raise ValueError(
            f"{type(agent).__name__} has no {loss} loss. Leave `loss` out, or take an agent with a network."
        )
    return agent.replace(loss=loss) if hasattr(agent, "loss") else agent


def with_still_level(agent: Any) -> Any:
    """Keeps an agent's own level from following the errors, or it would hide a change of most arms."""
    if members := given_members(agent):
        return agent.replace(members=list(map(with_still_level, members)))
    if not isinstance(agent, TrainedAgent) or isinstance(agent, PaperNeuralUCB | AuthorsNeuralUCB):
        return agent
    return agent.replace(tuning=(agent.tuning or Tuning()).replace(level=Level(speed=0.0)))


def is_factory(agent: Any) -> bool:
    """Says whether the policy is to build its agent, and so may choose its loss and its discount."""
    return agent is None or isinstance(agent, type) or (callable(agent) and not hasattr(agent, "select"))


def epsilon_of(agent: Any) -> float | None:
    """Returns the agent's share of random choices, or None if its rule explores in its own way."""
    return agent.rule.epsilon if isinstance(agent.rule, UCB | EpsilonGreedy) else None


def exploring(agent: Any, epsilon: float | None, usual: float | None = None) -> Any:
    """Sets the agent's share of random choices. None means the `usual` one, unless its rule is random already."""
    if epsilon is None:
        explores = type(agent.rule) is not UCB or agent.rule.epsilon > 0
        return agent if explores else agent.replace(rule=UCB(tuning.POLICY_EPSILON if usual is None else usual))
    if epsilon_of(agent) is None:
        raise ValueError(f"The rule {type(agent.rule).__name__} explores in its own way. Leave epsilon out.")
    return agent.replace(rule=agent.rule.replace(epsilon=epsilon))


def _adapted(agent: Any, num_arms: int | None, is_logistic: bool) -> Any:
    if not is_built_in(agent):
        return UserAgent(num_arms, agent=as_pytree("agent", agent))
    if members := given_members(agent):
        return agent.replace(members=tuple(_adapted(member, num_arms, is_logistic) for member in members))
    changes: dict[str, Any] = {"num_arms": num_arms}
    if is_logistic and hasattr(agent, "loss") and not isinstance(agent, PaperNeuralUCB | AuthorsNeuralUCB):
        changes["loss"] = "logistic"
    return agent.replace(**changes)


def given_members(agent: Any) -> tuple[Any, ...]:
    """Returns a blend's members."""
    return tuple(agent.members) if isinstance(agent, Blend) else ()


def exploration_of(agent: Any) -> str:
    """Says how an agent explores, in a sentence."""
    if (epsilon := epsilon_of(agent)) is None:
        return f"It explores by the rule {type(agent.rule).__name__}."
    if not epsilon:
        return "It never chooses at random, so its logs will say little about other policies."
    return f"It explores: {100 * epsilon:g}% of its choices are random, so that its logs can be evaluated."


def takes_raw_inputs(agent: Any) -> bool:
    """Says whether an agent scales its inputs and has an intercept of its own."""
    return getattr(agent, "normalize", False)


def is_linear(agent: Any) -> bool:
    """Says whether an agent is linear in its inputs, apart from members that scale them."""
    if members := given_members(agent):
        return all(is_linear(member) or takes_raw_inputs(member) for member in members)
    return isinstance(agent, LinUCB)


def embeds(agent: Any) -> bool:
    """Says whether an agent embeds categories. Otherwise it needs a one-hot column for each value."""
    if members := given_members(agent):
        return all(map(embeds, members))
    return (
        isinstance(agent, TrainedAgent)
        and not isinstance(agent, Ensemble)
        and not isinstance(agent.network, NTKMLP | BlockMLP)
    )


def takes_weights(agent: Any) -> bool:
    """Says whether an agent learns through this library's own methods, which take a weight for each row."""
    methods = "init", "select", "observe", "train", "update", "observe_batch", "update_batch"
    return is_built_in(agent) and not has_own(agent, *methods) and all(map(takes_weights, given_members(agent)))


def needs_unit_rewards(agent: Any) -> bool:
    """Says whether the rewards must lie from 0 to 1."""
    return getattr(agent, "loss", None) == "logistic" or any(map(needs_unit_rewards, given_members(agent)))


def spelled(value: Any) -> Any:
    """Returns an agent as JSON. Code that is not this library's, optax's or JAX's is a `LookupError`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return list(map(spelled, value))
    for library, module in _LIBRARIES.items():
        if getattr(module, function := getattr(value, "__name__", ""), None) is value:
            return {"library": library, "function": function}
    name = {kind: name for name, kind in _CLASSES.items()}[type(value)]
    given = ((field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.init)
    kept = ((f.name, each) for f, each in given if f.name != "parent" and not _is_default_function(f, each))
    return {"class": name, "settings": {setting: spelled(each) for setting, each in kept}}


def _is_default_function(field: dataclasses.Field[Any], value: Any) -> bool:
    return value is field.default and callable(value) and not dataclasses.is_dataclass(value)


def built(spelling: Any) -> Any:
    """Undoes `spelled`."""
    if not isinstance(spelling, dict):
        return tuple(map(built, spelling)) if isinstance(spelling, list) else spelling
    if "library" in spelling:
        return getattr(_LIBRARIES[spelling["library"]], spelling["function"])
    return _CLASSES[spelling["class"]](**{name: built(each) for name, each in spelling["settings"].items()})
