"""Writes docs/api.md from the docstrings. Run `python -m docs.reference` from the project's root."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn

import neuralucb_jax as nj

MODULES = [nj, nj.bonuses, nj.covariances, nj.envs, nj.networks, nj.rules, nj.offline, nj.theory]
FIRST = ["Agent", "NeuralUCB", "Covariance", "Environment", "Rule"]
INHERITED = {nj.Agent: ["replace"], nj.NeuralUCB: ["train"]}  # the methods that are listed as if a class defined them
ONLY = {  # the classes of which only these methods are public
    nj.covariances.Features: ["flat", "shape", "size", "dtype"],
    **dict.fromkeys([nj.covariances.Full, nj.covariances.Dual], ()),
}
HIDDEN = {  # what only the rest of the library uses
    *("assemble", "player", "in_dtype", "with_num_arms", "static_settings", "signature_for"),
    *("row", "learner", "monitor", "signature", "inner_products", "regress"),
}


def public() -> Iterator[tuple[str, Any]]:
    """Yields each public name with its object. A class is followed by the methods that it brings."""
    for module in MODULES:
        objects = {name: getattr(module, name) for name in module.__all__}
        for name in sorted(objects, key=lambda name: (name not in FIRST, name)):
            value, path = objects[name], f"{module.__name__}.{name}".replace("neuralucb_jax", "nj")
            if inspect.ismodule(value):
                continue
            yield path, value
            if isinstance(value, type):
                yield from ((f"{path}.{method}", member) for method, member in _methods(value))


def tuning_parts() -> Iterator[str]:
    """Yields a section for each part of `Tuning`, whose classes have no public name."""
    for name, part in vars(nj.Tuning()).items():
        if dataclasses.is_dataclass(part):
            defaults = ", ".join(f"{field}={value:g}" for field, value in vars(part).items())
            yield f"### nj.Tuning().{name}\n\n`{defaults}`\n\n{_text(part)}"


def _text(value: Any) -> str:
    return inspect.cleandoc(value.__doc__).replace("\n        ", " ").replace("\n    ", "\n- ")


def _methods(cls: type) -> Iterator[tuple[str, Any]]:
    """Yields the documented methods and properties that a class itself defines."""
    for name in [*vars(cls), *INHERITED.get(cls, ())]:
        if (
            name.startswith("_")
            or name in HIDDEN
            or name in getattr(cls, "__dataclass_fields__", ())
            or name not in ONLY.get(cls, [name])
        ):
            continue
        member = getattr(cls, name)
        source = member.fget if isinstance(member, property) else member
        if callable(source) and source.__module__.startswith("neuralucb_jax") and source.__doc__:
            yield name, member


def parameters(value: Any) -> list[str]:
    """Spells a signature without its annotations."""
    if isinstance(value, property):
        return []
    spelled: list[str] = []
    for p in inspect.signature(value).parameters.values():
        is_linens = isinstance(value, type) and issubclass(value, nn.Module) and p.name in ("parent", "name")
        is_part = isinstance(value, type) and issubclass(value, nj.covariances.Covariance | nj.covariances.Features)
        is_filled_in = is_part and p.name != "capacity"
        if p.name not in ("self", *HIDDEN) and not p.name.startswith("_") and not is_linens and not is_filled_in:
            spelled += ["*"] * (p.kind is p.KEYWORD_ONLY and "*" not in spelled)
            spelled.append(
                "**" * (p.kind is p.VAR_KEYWORD) + p.name + f"={_shown(p.default)}" * (p.default is not p.empty)
            )
    return spelled


def _shown(default: Any) -> str:
    if dataclasses.is_dataclass(default):
        return f"{type(default).__name__}()"
    if isinstance(default, functools.partial):
        return f"partial({_shown(default.func)}, {', '.join(f'{k}={v}' for k, v in default.keywords.items())})"
    return getattr(default, "__name__", repr(default))


def page() -> str:
    """Returns the whole reference."""
    parts = ["# API reference", "Made from the docstrings by `python -m docs.reference`. `nj` is `neuralucb_jax`."]
    for name, value in public():
        call = "" if isinstance(value, property) else f"`{name.split('.')[-1]}({', '.join(parameters(value))})`\n\n"
        parts.append(f"{'###' if name.split('.')[-2][0].isupper() else '##'} {name}\n\n{call}{_text(value)}")
        parts += tuning_parts() if value is nj.Tuning else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
