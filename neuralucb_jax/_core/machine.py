"""What this installation has: memory, cores and optional packages."""

import contextlib
import importlib
import os
from pathlib import Path
from types import ModuleType

import jax

from neuralucb_jax._core import sizes

GIB = 2**30
CONTROL_GROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """Returns the bytes that the host, or its container, can hold."""
    limits = [*_numbers_in("memory.max"), *_numbers_in("memory/memory.limit_in_bytes")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=sizes.ASSUMED_MEMORY)


def device_memory() -> int:
    """Returns the bytes that one device can hold."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_memory()


def check_fits(size: int, what: str, remedy: str, memory: int | None = None) -> None:
    """Refuses an array that takes over half the `memory`, by default a device's, since an update holds two."""
    if 2 * size > (memory or device_memory()):
        raise ValueError(f"{what.format(size=f'{size / GIB:,.1f} GiB')}. {remedy}")


def num_cores() -> int:
    """Counts the cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers_in("cpu.max") or [*_numbers_in("cpu/cpu.cfs_quota_us"), *_numbers_in("cpu/cpu.cfs_period_us")]
    return min(cores, -(-quota[0] // quota[1])) if len(quota) == 2 else cores


def _numbers_in(name: str) -> list[int]:
    """Reads a file of Linux's control groups, which writes "max" or −1 for no limit."""
    with contextlib.suppress(OSError):
        return [int(word) for word in (CONTROL_GROUPS / name).read_text().split() if word.isdigit()]
    return []


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which the "{extra}" extra brings. In a clone of neuralucb_jax, run: '
            f'pip install ".[{extra}]"'
        ) from error
