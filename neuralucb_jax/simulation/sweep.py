"""Turns a grid of settings into a stack of agents."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from neuralucb_jax._core.settings import is_static
from neuralucb_jax.training.tuning import Tuning


def stack_agents(agent: Any, sweep: Mapping[str, Any]) -> tuple[Any, tuple[int, ...]]:
    """Returns an agent whose leaves have a first axis over the grid's points, and the grid's shape."""
    agents = [at_point(agent, point) for point in grid_points(sweep)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *agents), tuple(map(len, sweep.values()))


def grid_points(sweep: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Lists the settings at each point of a grid, with the last one changing fastest."""
    if not isinstance(sweep, Mapping):
        raise ValueError(f'A grid must be a dict such as {{"exploration": [0.1, 1]}}, but it is {sweep!r}.')
    axes = {name: np.asarray(values) for name, values in sweep.items()}
    for name, values in axes.items():
        if values.ndim != 1 or not values.size or values.dtype.kind not in "iuf":
            raise ValueError(f"sweep[{name!r}] must be a list of numbers, but it is {sweep[name]!r}.")
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*(x.tolist() for x in axes.values()))]


def at_point(agent: Any, point: Mapping[str, Any]) -> Any:
    """Returns the agent with these settings, by their dotted paths."""
    return functools.reduce(lambda node, pair: replaced(node, *pair), point.items(), agent)


def replaced(node: Any, path: str, value: Any) -> Any:
    """Returns a pytree with the setting at a dotted `path` changed."""
    name, _, rest = path.partition(".")
    if type(node) is tuple and name.isdigit() and int(name) < len(node):  # a blend's members
        return tuple(replaced(item, rest, value) if index == int(name) else item for index, item in enumerate(node))
    fields = {field.name: field for field in dataclasses.fields(node)} if dataclasses.is_dataclass(node) else {}
    names = [name for name, field in fields.items() if not is_static(field)]
    names += getattr(node, "_fields", ())
    if name not in names:
        problem = "is static, so each value needs its own call" if name in fields else "is not one of its settings"
        parts = [part for part in names if name in getattr(getattr(node, part), "__dataclass_fields__", ())]
        hint = f"Did you mean '{parts[0]}.{name}'?" if parts and name not in fields else f"It can sweep {names}."
        hint += " A setting is a field with a type annotation." * (not names)
        raise ValueError(f"Cannot sweep {name!r} of {type(node).__name__}: it {problem}. {hint}")
    child = Tuning() if name == "tuning" and node.tuning is None else getattr(node, name)
    change = {name: replaced(child, rest, value) if rest else value}
    return dataclasses.replace(node, **change) if fields else node._replace(**change)
