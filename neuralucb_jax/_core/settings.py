"""Immutable pytrees of settings, checked when a user builds them and not when JAX rebuilds them."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

UNSET = "not set"


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declares a size or a choice: part of the pytree's structure, so changing it recompiles."""
    return dataclasses.field(default=default, metadata={"pytree_node": False})


def is_static(field: dataclasses.Field[Any]) -> bool:
    """Reads the mark that `static` and `flax.struct.field(pytree_node=False)` both leave."""
    return not field.metadata.get("pytree_node", True)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Settings:
    """Makes each subclass a frozen dataclass and a pytree.

    JAX rebuilds pytrees around tracers, axis numbers and placeholders. That path skips `__post_init__`, so the
    checks there see only what a user passed to the constructor or to `replace`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclasses.dataclass(frozen=True, kw_only=kw_only)(cls)
        fixed = [field.name for field in dataclasses.fields(cls) if is_static(field)]
        leaves = [field.name for field in dataclasses.fields(cls) if not is_static(field)]

        def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            values = self.__dict__
            return [values[name] for name in leaves], tuple([values[name] for name in fixed])

        def flatten_with_keys(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(self)
            return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Any:
            self = object.__new__(cls)
            self.__dict__.update(zip([*fixed, *leaves], [*structure, *children], strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __post_init__(self) -> None:
        """Subclasses check their settings here."""

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed."""
        if unknown := sorted(changes.keys() - self.__dataclass_fields__.keys()):
            known = ", ".join(field.name for field in dataclasses.fields(self) if field.init)
            raise ValueError(f"{type(self).__name__} has no setting {unknown[0]!r}. Its settings are {known}.")
        return dataclasses.replace(self, **changes)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _number(self, name: str, interval: str) -> None:
        self._set(name, check_number(name, getattr(self, name), interval))

    def _count(self, name: str, least: int = 1) -> None:
        self._set(name, check_count(name, getattr(self, name), least))

    def _function(self, name: str) -> None:
        """Makes a plain function a pytree without leaves, so that it can stand where numbers do."""
        if jax.tree_util.all_leaves([getattr(self, name)]):
            self._set(name, jax.tree_util.Partial(getattr(self, name)))

    def _flag(self, name: str) -> None:
        if getattr(self, name) not in (True, False):
            raise ValueError(f"{name} must be True or False, but it is {getattr(self, name)!r}.")
        self._set(name, bool(getattr(self, name)))


def check_number(name: str, value: Any, interval: str) -> Any:
    """Refuses a concrete value outside an interval written like "(0, 1]".

    Scalars come back as Python floats, so that 1, 1.0 and `np.float32(1)` share one compiled program.
    """
    if isinstance(value, jax.core.Tracer):
        return value
    array = np.asarray(value)
    low, high = (float(end) for end in interval[1:-1].split(","))
    if array.dtype.kind in "iuf":
        above = array >= low if interval[0] == "[" else array > low
        below = array <= high if interval[-1] == "]" else array < high
        if np.all(above & below):
            return float(array) if array.ndim == 0 else jax.numpy.asarray(array, float)
    raise ValueError(f"{name} must be a number in {interval}, but it is {value!r}.")


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Refuses anything but a concrete whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {bounds}, but it is {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuses a name that is not among the choices, and lists them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but it is {value!r}.")


def check_key(key: Any) -> None:
    """Refuses anything but one PRNG key, typed or raw."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and shape in ((2,), (4,))):
        raise ValueError(f"key must be one key, such as jax.random.key(0), and come first, but it is {kind_of(key)}.")


def kind_of(value: Any) -> str:
    """Names a value for an error. Inside `jit` it may be a tracer, which its caller never saw."""
    return f"{value.dtype} of shape {value.shape}" if hasattr(value, "dtype") else f"of type {type(value).__name__}"


def describe(name: str, value: Any) -> dict[str, str]:
    """Spells out a static setting in words that are the same in every process: {"network.hidden": "(100,)"}."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        parts.pop("parent", None)  # Linen's link to the enclosing module
        label = type(value).__name__
    elif isinstance(value, functools.partial):
        parts, label = {"function": value.func, "args": value.args, **value.keywords}, "partial"
    elif isinstance(value, tuple | list) and not all(isinstance(item, numbers.Number) for item in value):
        parts, label = {str(index): item for index, item in enumerate(value)}, "sequence"
    elif value is None or isinstance(value, str | numbers.Number | tuple | list):
        parts, label = {}, repr(value)
    else:
        parts, label = {}, getattr(value, "__name__", type(value).__name__)
    described = {name: label}
    for key, part in parts.items():
        described |= describe(f"{name}.{key}", part)
    return described


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yields each name that two results of `describe` spell differently, with both values. One may be `UNSET`."""
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield name, old.get(name, UNSET), new.get(name, UNSET)


def picked(kind: Any, arguments: dict[str, Any]) -> Any:
    """Builds a named tuple from those of a function's arguments that it has fields for."""
    return kind(**{name: arguments[name] for name in kind._fields if name in arguments})
