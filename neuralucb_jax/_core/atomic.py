"""Writing a file so that a reader sees the old one or the new one, whole."""

import contextlib
import functools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Refuses a path at which there is something other than a regular file."""
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device, which saving would replace. Name a regular file.")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], is_private: bool = False) -> Iterator[BinaryIO]:
    """Opens a file beside `path`, and renames it to `path` once it is on the disk.

    It keeps the mode and the owner of the file that it replaces. A new one that `is_private` is its owner's alone.
    """
    check_replaceable(path)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    opener = functools.partial(os.open, mode=0o600 if is_private or target.exists() else 0o666)
    try:
        with open(partial, "xb", opener=opener) as file:
            if target.exists():
                _copy_rights(target.stat(), partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _copy_rights(old: os.stat_result, new: Path) -> None:
    for ids in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(AttributeError, OSError):  # Windows has no owners, and only root may give a file away
            os.chown(new, *ids)
    new.chmod(old.st_mode)
