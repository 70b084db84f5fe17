"""What an agent asks of Z = λI + Σ g gᵀ, however it is stored."""

from typing import Protocol, Self

from jax import Array

from neuralucb_jax._core.arms import ArmChange
from neuralucb_jax._core.features import Features


class Scratch(Protocol):
    """Z as seen by a fixed list of candidates, into which picks can be counted without touching the real one."""

    def variance(self, row: Array) -> Array:
        """Returns gᵀZ⁻¹g for the arms of one row: [arms]."""

    def count(self, slot: Array, row: Array, arm: Array, valid: Array) -> Self:
        """Adds one candidate to Z if `valid`. The slots 0, 1, … are each used once, in order."""


class Covariance(Protocol):
    """Z⁻¹ in one of its forms: a pytree of arrays, with pure methods."""

    @property
    def regularization(self) -> Array:
        """λ."""

    @property
    def log_det(self) -> Array:
        """log(det Z / det λI)."""

    def prepare(self, features: Features) -> Features:
        """Does the work on `features` that the methods below share. They take only features prepared by this Z."""

    def variance(self, features: Features) -> Array:
        """Returns gᵀZ⁻¹g: [rows, arms]."""

    def add(self, features: Features, valid: Array, kept: Array | float) -> Self:
        """Fades Σ g gᵀ to the share `kept`, and adds the `valid` [rows] among `features` [rows, 1], in order."""

    def scratch(self, features: Features, num_picks: int) -> Scratch:
        """Prepares to count up to `num_picks` of the candidates `features`."""

    def headroom(self) -> Array | None:
        """Returns how many rows can be added before some are forgotten, or None if none ever is."""

    def holds(self, ages: Array) -> Array | bool:
        """Marks the rows of these ages that are not forgotten. The newest has the age 0."""

    def with_arms(self, change: ArmChange, like: Self) -> Self:
        """Returns Z in the shapes of `like`. The widths of the arms that stay do not move, and a new one's is λI's."""
