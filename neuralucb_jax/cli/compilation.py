"""How the command sets up JAX, whose global settings the library itself never changes."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import jax

from neuralucb_jax._core.machine import num_cores

CACHE_BYTES = 2**29


def configure_jax() -> None:
    """Makes each CPU core a device and turns on the compilation cache, except where the user has configured that."""
    settings = jax.config.values
    if settings["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # JAX has already started, in a program that calls `main`
            jax.config.update("jax_num_cpu_devices", num_cores())
    if not settings["jax_compilation_cache_dir"]:
        with contextlib.suppress(OSError, RuntimeError):  # no home, or a read-only one
            _cache_in(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "neuralucb_jax")


def _cache_in(folder: Path) -> None:
    """JAX only warns of a damaged entry, and never replaces it. So that warning empties the cache."""
    folder.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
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
