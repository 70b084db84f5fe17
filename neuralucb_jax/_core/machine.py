"""What this installation has: memory, cores and optional packages."""

import contextlib
import importlib
import os
from pathlib import Path
from types import ModuleType

import jax

from neuralucb_jax._core import sizes

GIB = 2**30


def device_memory() -> int:
    """Returns the bytes that one device can hold. On a CPU that is the host's memory, or its container's."""
    limits = []
    if stats := jax.local_devices()[0].memory_stats():
        limits.append(stats.get("bytes_limit", 0))
    if not any(limits):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(filter(None, limits), default=sizes.ASSUMED_MEMORY)


def check_fits(size: int, what: str, remedy: str) -> None:
    """Refuses an array that takes over half the memory, since an update holds the old one and the new one."""
    if 2 * size > device_memory():
        raise ValueError(f"{what.format(size=f'{size / GIB:,.1f} GiB')}. {remedy}")


def num_cores() -> int:
    """Counts the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which the "{extra}" extra brings. In a clone of neuralucb_jax, run: '
            f'pip install ".[{extra}]"'
        ) from error
