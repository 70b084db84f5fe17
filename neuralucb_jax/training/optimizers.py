"""Builds and calls a user's optax optimiser."""

from collections.abc import Callable
from typing import Any

import jax
import optax


def build(optimizer: Callable[[Any], Any], learning_rate: Any) -> optax.GradientTransformationExtraArgs:
    """Calls the setting `optimizer` with a learning rate, which may be traced."""
    try:
        return optax.with_extra_args_support(optimizer(learning_rate))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ValueError(
            "optimizer is called with a traced learning rate, but it needs a plain number. If it builds a schedule, "
            "pass that as learning_rate=optax.warmup_cosine_decay_schedule(0, 0.006, ...) instead."
        ) from error


def update(optimizer: Any, slope: Any, state: Any, params: Any, **extras: Any) -> tuple[Any, Any]:
    """Returns the optimiser's step and its next state. It takes what it needs of the `extras`."""
    try:
        return optimizer.update(slope, state, params, **extras)
    except TypeError as error:
        if "missing" not in str(error):
            raise
        given = ", ".join(["the gradient", *extras])
        raise ValueError(
            f"This agent gives its optimiser {given}, but that needs more ({error}). Use one such as optax.adam."
        ) from error
