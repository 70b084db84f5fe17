"""Rules turn each arm's mean and width into a score, and the agent plays the highest score.

A rule of your own is any pytree with the signature of `Rule.__call__`. Subclassing `Rule` makes it one.
"""

from neuralucb_jax.rules.rules import UCB, EpsilonGreedy, Rule, Thompson

__all__ = ["UCB", "EpsilonGreedy", "Rule", "Thompson"]
