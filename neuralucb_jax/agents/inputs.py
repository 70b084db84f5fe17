"""Checks of what a caller passes to an agent. Shapes and dtypes are known while tracing, so these can raise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from neuralucb_jax.agents.decisions import Decision
from neuralucb_jax.contexts.layouts import Layout
from neuralucb_jax.contexts.nodes import Candidates, Category, check_index, is_category
from neuralucb_jax.contexts.structure import Field, Structure, map_sequences, no_context


def example_context(context: Any, layout: Layout, stores_rows: bool) -> Structure:
    """Describes one row: the shared context, or one arm's. Its dtype is the one to work in."""
    if context is None and layout.arm_axes:
        raise ValueError("With the context None, nothing says how many arms there are. Pass num_arms.")
    context = as_arrays("context", context, batched=False)
    if isinstance(context, Candidates) and not layout.arm_axes:
        raise ValueError("Candidates brings its own arms, so it needs an agent without num_arms.")
    whole, axes = Structure.of(context, leading=0), len(layout.arm_axes)
    if whole.is_array and (context.ndim <= axes or not context.size):
        wanted = f"[{', '.join([*layout.arm_axes, 'features'])}]"
        wanted += ", as num_arms is None. If the arms share it, pass num_arms" * bool(layout.arm_axes)
        raise ValueError(f"context has shape {context.shape}, but it must be {wanted}.")
    if all(field.is_shared for field in whole.fields):
        raise ValueError("context holds no array for the arms. Pass at least one.")
    fields = tuple(f if f.is_shared else f._replace(shape=f.shape[axes:]) for f in whole.fields)
    fields = tuple(
        field._replace(stored=leaf.dtype) if stores_rows and _is_narrow(field, leaf) else field
        for field, leaf in zip(fields, jax.tree.leaves(context), strict=True)
    )
    floats = [leaf for leaf in jax.tree.leaves(context) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    is_double = bool(floats) and jnp.result_type(*floats) == jnp.float64
    row = Structure(whole.tree, fields, jnp.dtype(jnp.float64 if is_double else jnp.float32))
    _check_fields("context", whole, row, layout.arm_axes)
    return row


def _is_narrow(field: Field, leaf: Array) -> bool:
    """A single number is not worth it, and may well be True in one round and 1.0 in the next."""
    return leaf.dtype.itemsize < 4 and bool(field.shape) and not field.vocabulary


def as_arrays(name: str, context: Any, batched: bool) -> Any:
    """Makes an array of each leaf, and of each list or tuple that can be one."""
    context = no_context() if context is None and name == "context" else context
    return map_sequences(functools.partial(_real, name), context, batched)


def as_contexts(contexts: Any, row: Structure, layout: Layout, batched: bool, learns: bool = False) -> Any:
    """Returns leaves [batch, ...] in the state's dtype, with a batch of 1 unless `batched`."""
    name = "contexts" if batched else "context"
    contexts = as_arrays(name, contexts, batched)
    _check_fields(name, Structure.of(contexts, leading=0), row, ("batch",) * batched + layout.arm_axes)
    for field, leaf in zip(row.fields, jax.tree.leaves(contexts), strict=True):
        if learns and field.stored is not None and not np.can_cast(leaf.dtype, field.stored):
            raise ValueError(
                f"{f'{name} {field.name}'.strip()} is {leaf.dtype}, but this state stores it as {field.stored}, which "
                f"the example had. Pass {field.stored}, or give init an example in float32."
            )

    def cast(node: Any) -> Any:
        if not is_category(node):
            return node.astype(row.dtype)
        check_index(index := jnp.asarray(node.index))
        return Category(_narrow(index), node.size)

    contexts = jax.tree.map(cast, contexts, is_leaf=is_category)
    return contexts if batched else jax.tree.map(lambda x: x[None], contexts)


def _check_fields(name: str, given: Structure, row: Structure, axes: tuple[str, ...]) -> None:
    """Refuses a context unless each field is the row's, after these `axes`, on whose lengths all fields agree."""
    if given.tree != row.tree or [f.vocabulary for f in given.fields] != [f.vocabulary for f in row.fields]:
        found, wanted = (f"one array {side}" if side.is_array else f"the fields {side}" for side in (given, row))
        raise ValueError(
            f"{name} has {found or 'nothing'}, but this state needs {wanted} in each row, in the containers that init "
            "was given. A batch is one such pytree, with a leading axis on every leaf."
        )
    lengths: dict[str, int] = {}
    for field, wanted_field in zip(given.fields, row.fields, strict=True):
        own = [axis for axis in axes if axis == "batch" or not field.is_shared]
        shape = [*(lengths.get(axis, axis) for axis in own), *wanted_field.shape]
        lengths = dict(zip(own, field.shape, strict=False)) | lengths
        label = f"{name} {field.name}".strip()
        if 0 in field.shape:
            raise ValueError(f"{label} has shape {field.shape}, but none of it may be empty.")
        if field.shape != (*(lengths.get(axis) for axis in own), *wanted_field.shape):
            remedy = " Put what the arms share in Candidates, or pass num_arms." * ("arms" in own and not row.is_array)
            if "batch" not in own and len(field.shape) == len(shape) + 1:
                remedy += " For many contexts, use a batch method or jax.vmap."
            elif "batch" in own and field.shape == wanted_field.shape:
                remedy += " Add a batch axis. If this is a batch, init was given one, where it takes a single context."
            needed = ", ".join(map(str, shape))
            raise ValueError(f"{label} has shape {field.shape}, but this state needs [{needed}].{remedy}")


def as_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Array:
    """Returns booleans of `shape`, given None, that shape, or its last axis."""
    mask = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask)
    if mask.dtype != bool or mask.shape not in (shape, shape[-1:]):
        raise ValueError(f"{name} is {mask.dtype} of shape {mask.shape}, but it must be booleans of shape {shape}.")
    return jnp.broadcast_to(mask, shape)


def as_feedback(actions: Any, rewards: Any, shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    """Returns actions and rewards as [batch], given both in `shape`."""
    if isinstance(actions, Decision):
        raise ValueError("The action is a whole Decision. Pass decision.action.")
    actions, rewards = _real("action", actions), _real("reward", rewards)
    if not jnp.issubdtype(actions.dtype, jnp.integer):
        raise ValueError(f"An action must be an integer, such as decision.action, but its dtype is {actions.dtype}.")
    if actions.shape != shape or rewards.shape != shape:
        wanted = f"one of each for every context, {shape}" if shape else "scalars. For many rounds, use update_batch"
        raise ValueError(f"The action has shape {actions.shape} and the reward {rewards.shape}. Pass {wanted}.")
    return _narrow(actions).reshape(-1), rewards.astype(dtype).reshape(-1)


def as_weights(weights: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Returns a weight for each row, or the number 1 if none are given."""
    if weights is None:
        return 1.0
    if (weights := _real("weights", weights)).shape != shape:
        raise ValueError(f"weights has shape {weights.shape}, but it must have one number for every context, {shape}.")
    return weights.astype(dtype)


def _narrow(indices: Array) -> Array:
    """Casts to int32. An index that does not fit stays out of range."""
    narrow = indices.astype(jnp.int32)
    return jnp.where(narrow.astype(indices.dtype) == indices, narrow, -1)


def _real(name: str, value: Any) -> Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error
    if jnp.issubdtype(array.dtype, jnp.complexfloating) or jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise ValueError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    return array
