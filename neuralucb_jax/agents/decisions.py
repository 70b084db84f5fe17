"""What an agent answers."""

from typing import NamedTuple

from jax import Array


class Decision(NamedTuple):
    """An agent's choice, and the grounds for it.

    Attributes:
        action: the arm to play, or −1 if none may be played.
        mean: [arms], each arm's predicted reward.
        bonus: [arms], each arm's optimism, in the reward's units.
        propensity: the probability that this action had.
    """

    action: Array
    mean: Array
    bonus: Array
    propensity: Array


class Point(NamedTuple):
    """A choice from an infinite set.

    Attributes:
        context: [features], the point to play.
        mean: its predicted reward.
        bonus: its optimism.
    """

    context: Array
    mean: Array
    bonus: Array
