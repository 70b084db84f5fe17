"""Contextual bandits in JAX: NeuralUCB, LinUCB and the NTK bandits, as pure functions over immutable pytrees."""

from neuralucb_jax import bonuses, covariances, envs, networks, offline, rules, theory
from neuralucb_jax.agents.auto import Auto
from neuralucb_jax.agents.base import Agent
from neuralucb_jax.agents.blend import Blend
from neuralucb_jax.agents.decisions import Decision, Point
from neuralucb_jax.agents.ensemble import Ensemble
from neuralucb_jax.agents.kernel import KernelUCB, NeuralUCB0
from neuralucb_jax.agents.linear import LinUCB
from neuralucb_jax.agents.neural_ucb import NTKUCB, NeuralUCB
from neuralucb_jax.agents.presets import LinTS, NeuralEpsilonGreedy, NeuralTS
from neuralucb_jax.checkpoints.archive import load, save
from neuralucb_jax.contexts.nodes import Candidates, Category
from neuralucb_jax.interface import Policy
from neuralucb_jax.learners.state import State
from neuralucb_jax.policy.choosing import Choice
from neuralucb_jax.rules.radius import ConfidenceRadius
from neuralucb_jax.simulation.compare import compare
from neuralucb_jax.simulation.comparison import Comparison
from neuralucb_jax.simulation.rollout import Predictions, Trace, rollout
from neuralucb_jax.simulation.simulate import simulate
from neuralucb_jax.training.trainers import Data, Trainer
from neuralucb_jax.training.tuning import Tuning

__version__ = "0.4.0"

__all__ = [
    "NTKUCB",
    "Agent",
    "Auto",
    "Blend",
    "Candidates",
    "Category",
    "Choice",
    "Comparison",
    "ConfidenceRadius",
    "Data",
    "Decision",
    "Ensemble",
    "KernelUCB",
    "LinTS",
    "LinUCB",
    "NeuralEpsilonGreedy",
    "NeuralTS",
    "NeuralUCB",
    "NeuralUCB0",
    "Point",
    "Policy",
    "Predictions",
    "State",
    "Trace",
    "Trainer",
    "Tuning",
    "bonuses",
    "compare",
    "covariances",
    "envs",
    "load",
    "networks",
    "offline",
    "rollout",
    "rules",
    "save",
    "simulate",
    "theory",
]
