"""The values of the setting `covariance`."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from neuralucb_jax._core import sizes
from neuralucb_jax._core.features import Features
from neuralucb_jax.networks.model import Model
from neuralucb_jax.widths.base import Covariance
from neuralucb_jax.widths.diagonal import DiagonalCovariance
from neuralucb_jax.widths.dual import DualCovariance
from neuralucb_jax.widths.root import RootCovariance


class Form(NamedTuple):
    """Which of a network's gradients enter Z, and how Z is stored."""

    gradients: Callable[..., Features]  # a method of `Model`
    create: Callable[[Features, Array, int], Covariance]  # from example features, λ and the buffer's size


def _auto(model: Model) -> Form:
    if model.last_layer.is_complete:
        return FORMS["last_layer"](model)
    return FORMS["full" if model.num_params <= sizes.LARGEST_FULL_Z else "diagonal"](model)


FORMS: dict[str, Callable[[Model], Form]] = {
    "auto": _auto,
    "full": lambda model: Form(model.gradients, RootCovariance.create),
    "dual": lambda model: Form(model.gradients, DualCovariance.create),
    "last_layer": lambda model: Form(model.head_gradients, RootCovariance.in_blocks),
    "diagonal": lambda model: Form(model.gradients, DiagonalCovariance.create),
}
