"""How the command sets up JAX, whose global settings the library itself never changes."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import jax

CACHE_BYTES = 2**29


def configure_jax() -> None:
    """Turns on the compilation cache, unless the user has configured one."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError, RuntimeError):  # no home, or a read-only one
            _cache_in(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "neuralucb_jax")


def _cache_in(folder: Path) -> None:
    """JAX only warns of a damaged entry, and never replaces it. So that warning empties the cache."""
    folder.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # a nightly fit has some 70 small programs
    if jax.config.values["jax_compilation_cache_max_size"] < 0:
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    show = warnings.showwarning

    def heal_or_show(message: Any, *details: Any, **options: Any) -> None:
        if "persistent compilation cache" not in str(message):
            return show(message, *details, **options)
        with contextlib.suppress(OSError):
            for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
                entry.unlink(missing_ok=True)

    warnings.showwarning = heal_or_show
