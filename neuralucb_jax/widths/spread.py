"""The Z of an ensemble, whose vectors g are its members' deviations from their mean."""

from typing import Self

from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.features import Features
from neuralucb_jax._core.names import NAMES, saved_as
from neuralucb_jax.widths.root import RootCovariance


@saved_as(**NAMES[RootCovariance])
class SpreadCovariance(RootCovariance):
    """Z starts from I after each training, so that the width is the spread.

    Until the members have learned from them, new rows and a batch's picks narrow it as in an ensemble Kalman filter.
    """

    @classmethod
    def create(cls, example: Features, regularization: Array, capacity: int = 0, *, blocks: int = 1) -> Self:
        return super().create(example, regularization**0).replace(regularization=regularization)

    def faded(self, kept: Array | float) -> Self:
        return self

    def with_arms(self, change: ArmChange, like: Self) -> Self:
        return self
