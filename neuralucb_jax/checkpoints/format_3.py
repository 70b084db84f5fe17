"""Brings a file of format 3 to format 4, which adds weights, levels, flags, ids' effects and the setting `trainer`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuralucb_jax.checkpoints.contents import Contents, Entry

# The published algorithms had these parts of the default learner's state, and never read them.
_UNREAD = re.compile(r"(^|/)mean/(members/\d+/)*(unfitted|embeddings/.*|replay/rows/folds)$")
_AT_ZERO = re.compile(r"(^|/)mean/(.*/)?(level|replay/rows/levels|(?<!embeddings/)effects/.*)$")


def settings_now(saved: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    """Returns the static settings as format 4 has them."""
    return {name: "None" for name in wanted if re.search(r"(^|/|members\.\d+\.)trainer$", name)} | dict(saved)


def migrate(contents: Contents, wanted: Mapping[str, Any]) -> Contents:
    """Returns the contents in format 4. `wanted` describes what they are read into."""
    arrays = {name: entry for name, entry in contents.arrays.items() if name in wanted or not _UNREAD.search(name)}
    for replay in [name.removesuffix("given") for name in wanted if name.endswith("replay/given")]:
        if (rewards := arrays.get(f"{replay}rows/rewards")) is None:
            continue
        stack, dtype = rewards.array.shape[:-1], rewards.array.dtype
        arrays[f"{replay}given"] = Entry.of(np.broadcast_to(np.array([1, 0], dtype), (*stack, 2)).copy())
        arrays.setdefault(f"{replay}weights", Entry.of(np.ones_like(rewards.array)))
    for name, like in wanted.items():
        if _AT_ZERO.search(name):
            arrays.setdefault(name, Entry.of(np.zeros(like.shape, like.dtype)))
        elif name.endswith(("/flags/counts", "/flags/totals")):  # every flag counts as seen in each stored row
            stored = arrays.get(f"{name.rpartition('flags/')[0]}replay/stored")
            count = np.broadcast_to(stored.array.T if stored else 0, like.shape[::-1]).T
            arrays.setdefault(name, Entry.of(np.array(count, like.dtype, order="C")))
        elif name.endswith("/ridge") and (levels := arrays.get(name := name.removesuffix("ridge") + "levels")):
            arrays[name] = Entry.of(np.concatenate([levels.array, 0 * levels.array[..., :1]], axis=-1))  # no doubt
    return contents._replace(arrays=arrays)
