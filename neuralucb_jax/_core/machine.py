"""What this installation has: memory, cores and optional packages."""

import contextlib
import importlib
import os
from pathlib import Path
from types import ModuleType

import jax

from neuralucb_jax._core import sizes

GIB = 2**30
CONTROL_GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_memory() -> int:
    """Returns the bytes that the host, or this process's container or job, can hold."""
    limits = [
        limit for group in _groups("memory") for limit in _numbers_in(group, "memory.max", "memory.limit_in_bytes")
    ]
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
    """Counts the cores that this process may use, within the quota of a container or a job."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers_in(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu")]
    return min([cores, *(-(-quota[0] // quota[1]) for quota in quotas if len(quota) == 2)])


def _groups(controller: str) -> list[Path]:
    """Lists the folders of this process's control group in Linux, and of those above it, in versions 1 and 2."""
    own = {"": "/", controller: "/"}
    with contextlib.suppress(OSError):
        for _, names, path in (line.split(":", 2) for line in OWN_GROUPS.read_text().splitlines()):
            own |= {name: path for name in names.split(",") if name in own}
    paths = {name: Path(path.lstrip("/")) for name, path in own.items()}
    return [CONTROL_GROUPS / name / each for name, path in paths.items() for each in (path, *path.parents)]


def _numbers_in(group: Path, *names: str) -> list[int]:
    """Reads those of the files that a group has. They write "max" or −1 for no limit."""
    words = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which the "{extra}" extra brings. In a clone of neuralucb_jax, run: '
            f'pip install ".[{extra}]"'
        ) from error
