"""Checkpoints: an npz archive with a JSON header and one entry for each array of a state."""

import json
import os
import sys
import zipfile
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from neuralucb_jax._core.atomic import replacing
from neuralucb_jax._core.names import named_nodes
from neuralucb_jax._core.packing import packed_like, unpacked
from neuralucb_jax._core.settings import UNSET, differences
from neuralucb_jax.checkpoints import format_1, format_2, format_3, rebuilding
from neuralucb_jax.checkpoints.contents import Contents, Entry, layout_of
from neuralucb_jax.covariances.base import chooses_by_rows
from neuralucb_jax.learners.state import State

T = TypeVar("T")

FORMAT, VERSION = "neuralucb_jax", 4
_WRITERS = ("neuralucb_jax", "jax", "flax", "optax")  # each decides part of the layout, so a migration may ask


def _never(name: str) -> bool:
    return False


def save(path: str | os.PathLike[str], state: Any) -> None:
    """Writes a state, or any pytree of arrays, to one file. If this is interrupted, the previous file stays intact.

    A new file that holds an agent's rows is readable by its owner alone.
    """
    write(path, state, {})


def write(
    path: str | os.PathLike[str],
    state: Any,
    extra: dict[str, Any],
    is_left_out: Callable[[str], bool] = _never,
    is_private: bool = False,
) -> None:
    """Does as `save` does, with `extra` entries in the header, and without the arrays that `is_left_out` names."""
    leaves = {name: leaf for name, leaf in _named_leaves(unpacked(state)).items() if not is_left_out(name)}
    header = {"format": FORMAT, "version": VERSION, "settings": _settings(state), "arrays": _layout(leaves), **extra}
    header["written_by"] = {name: sys.modules[name].__version__ for name in _WRITERS}
    arrays: dict[str, Any] = {str(index): as_plain(leaf) for index, leaf in enumerate(leaves.values())}
    holds_rows = any("replay/rows/" in name for name in leaves) or chooses_by_rows(state)
    with replacing(path, is_private or holds_rows) as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def load(path: str | os.PathLike[str], like: T) -> T:
    """Reads what `save` wrote.

    Args:
        path: the file.
        like: a state from the same agent's `init`. Only its structure is read.

    Raises:
        ValueError: the file is damaged, foreign or newer, or it does not match `like`. The message says which.
    """
    header, arrays = read(path)
    if "policy" in header:
        raise ValueError(f"{path} holds a policy. Open it with Policy.load.")
    return restore(path, header, arrays, like)


def restore(
    path: str | os.PathLike[str],
    header: dict[str, Any],
    arrays: dict[str, Entry],
    like: T,
    is_left_out: Callable[[str], bool] = _never,
) -> T:
    """Puts what `read` returned into the structure of `like`. An array that was left out keeps its value in `like`."""
    version, settings = header["version"], _settings(like)
    saved = header["settings"] if version > 2 else format_2.settings_now(header["settings"], settings)
    saved = saved if version > 3 else format_3.settings_now(saved, settings)
    _check_settings(path, {**header, "settings": saved}, settings)
    kept, like = _named_leaves(unpacked(like)), rebuilding.with_saved_widths(like, arrays)
    every = _named_leaves(plain := unpacked(like))
    for name, node in named_nodes(like):  # a Python number has no width of its own, so it takes the saved one
        if type(node) in (int, float) and name in arrays and arrays[name].layout.startswith(type(node).__name__):
            every[name] = every[name].astype(arrays[name].array.dtype)
    leaves = {name: leaf for name, leaf in every.items() if not is_left_out(name)}

    contents, outdated = Contents(saved, arrays), []
    if version == 1:
        outdated = rebuilding.outdated_z(contents, leaves)
        contents = format_1.migrate(contents, leaves)
    if version <= 2:
        contents = format_2.migrate(contents, leaves, rebuilding.contexts_of(like))
    if version <= 3:
        contents = format_3.migrate(contents, leaves)
    contents = _with_rows_as_stored(contents, leaves)

    def is_outdated(name: str) -> bool:
        parts = tuple(prefix + part for prefix in outdated for part in ("covariance/", "mean/correction"))
        return name.startswith(parts) and not name.endswith("/regularization")

    layouts = {name: entry.layout for name, entry in contents.arrays.items()}
    for name, there, here in differences(layouts, _layout(leaves)):
        if not is_outdated(name):
            raise ValueError(
                f"{path} does not match `like`: {name} is {there} there and {here} here. "
                "Build `like` with the same agent and `variables`, and a context of the same shape and dtype."
            )

    def restored(name: str, leaf: Any) -> Any:
        if not is_outdated(name) and not is_left_out(name):
            return _from_plain(contents.arrays[name].array, leaf)
        return kept[name] if kept[name].shape == leaf.shape else jnp.zeros(leaf.shape, leaf.dtype)  # other widths

    found = list(map(restored, every, every.values()))
    return rebuilding.with_z_rebuilt(packed_like(like, jax.tree.unflatten(jax.tree.structure(plain), found)), outdated)


def _with_rows_as_stored(contents: Contents, wanted: dict[str, Any]) -> Contents:
    """Brings the replay buffers' contexts to or from a narrow dtype, where that changes no value."""
    arrays = dict(contents.arrays)
    for name in (name for name in arrays.keys() & wanted.keys() if "replay/rows/contexts" in name):
        saved, dtype = arrays[name].array.view(jnp.dtype(arrays[name].layout.partition("[")[0])), wanted[name].dtype
        if min(saved.itemsize, dtype.itemsize) < 4 and np.array_equal(cast := saved.astype(dtype), saved):
            arrays[name] = Entry.of(cast)
    return contents._replace(arrays=arrays)


def _check_settings(path: str | os.PathLike[str], header: dict[str, Any], settings: dict[str, str]) -> None:
    if not settings or not header["settings"]:  # one side is plain arrays, so the layouts alone can be compared
        return
    has_other_flax = header["written_by"]["flax"] != sys.modules["flax"].__version__
    for name, there, here in differences(header["settings"], settings):
        prefix, slash, setting = name.rpartition("/")
        if there == UNSET and prefix + slash + setting.split(".")[0] not in header["settings"]:
            continue  # a subclass may add settings, and still take its parent's states
        if setting.endswith("network.hidden") and here == "None":
            continue  # such an `MLP` takes the saved widths
        owner = settings.get(name.rpartition(".")[0], "partial")
        if has_other_flax and UNSET in (there, here) and owner not in ("partial", "sequence"):
            continue  # Flax's layers gain fields from one version to the next
        raise ValueError(
            f"{path} was saved under other settings: {name} is {there} there and {here} here. "
            "Build `like` with the agent that saved it."
        )


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Returns a file's header, and its arrays by name."""
    foreign = ValueError(f"{path} is not a neuralucb_jax checkpoint. Pass a file that `save` wrote.")
    damaged = ValueError(f"{path} is truncated or damaged. Restore it from a copy.")
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise foreign
        try:
            with zipfile.ZipFile(file) as archive:

                def entry(name: str) -> np.ndarray:
                    with archive.open(f"{name}.npy") as member:
                        return np.lib.format.read_array(member, allow_pickle=False)

                intact = archive.testzip() is None
                header = json.loads(entry("header").tobytes()) if "header.npy" in archive.namelist() else {}
                known = isinstance(header, dict) and header.get("format") == FORMAT
                newer = known and header["version"] > VERSION
                layouts = header["arrays"].items() if known and not newer else ()
                arrays = {name: Entry(layout, entry(str(index))) for index, (name, layout) in enumerate(layouts)}
        except MemoryError:
            raise
        except Exception as error:  # zipfile, NumPy and json have a dozen ways between them to refuse damaged bytes
            raise damaged from error
    if not intact:
        raise damaged
    if not known:
        raise foreign
    if newer:
        raise ValueError(
            f"{path} has the newer format version {header['version']}, and this release reads up to {VERSION}. "
            "Upgrade neuralucb_jax."
        )
    return header, arrays


def _settings(state: Any) -> dict[str, str]:
    """Collects the static settings of every agent's state in a pytree."""
    signatures = {name: node.signature for name, node in named_nodes(state) if isinstance(node, State)}
    return {
        f"{name}/{setting}" if name else setting: value
        for name, signature in signatures.items()
        for setting, value in (*signature.settings, ("context shape", str(signature.context)))
    }


def _named_leaves(tree: Any) -> dict[str, Any]:
    pairs = [(name, node) for name, node in named_nodes(tree) if jax.tree_util.all_leaves([node])]
    leaves = {name: leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for name, leaf in pairs}
    if len(leaves) < len(pairs):
        raise ValueError('Two arrays of the state have the same path. Take the "/" out of its keys.')
    for name, leaf in leaves.items():
        if getattr(leaf.dtype, "kind", "") in ("O", "U", "S"):
            raise ValueError(f"A checkpoint holds arrays of numbers, but {name or 'the state'} is {leaf!r}.")
    return leaves


def _layout(leaves: dict[str, Any]) -> dict[str, str]:
    return {name: layout_of(leaf) for name, leaf in leaves.items()}


def as_plain(leaf: Any) -> np.ndarray:
    """Returns an array or a key in a dtype that NumPy can write."""
    array = np.asarray(jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf)
    return array if array.dtype.kind in "biufc" else array.view(f"u{array.itemsize}")  # npy has no bfloat16


def _from_plain(array: np.ndarray, like: Any) -> Any:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return array.view(like.dtype) if isinstance(like, np.ndarray | np.generic) else jnp.asarray(array.view(like.dtype))
