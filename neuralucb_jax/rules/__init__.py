"""Rules turn each arm's mean and width into a choice.

A rule of your own gives either scores, of which the agent plays the highest, or probabilities. For scores, subclass
`Rule`, or pass any pytree with the signature of `Rule.__call__`. For probabilities, subclass `ProbabilityRule`.
"""

from neuralucb_jax.rules.rules import UCB, EpsilonGreedy, ProbabilityRule, Rule, Softmax, SquareCB, Thompson
from neuralucb_jax.rules.samplers import Estimates

__all__ = ["UCB", "EpsilonGreedy", "Estimates", "ProbabilityRule", "Rule", "Softmax", "SquareCB", "Thompson"]
