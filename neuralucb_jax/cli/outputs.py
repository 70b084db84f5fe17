"""Makes sure that `fit` may write its files, before any time goes into learning."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from neuralucb_jax._core.atomic import check_replaceable
from neuralucb_jax.policy import storage


@contextlib.contextmanager
def reserved(out: Path, serving_out: Path | None, logs: str, resume: Path | None, force: bool) -> Iterator[None]:
    """Waits until no other `fit` writes `out`, so that each goes on from what the one before has saved."""
    for path in filter(None, (out, serving_out)):
        _check(path, logs)
    if serving_out and serving_out.resolve() in (out.resolve(), resume and resume.resolve()):
        raise ValueError("The file for servers cannot learn, so it must not replace the policy. Give it another name.")
    lock = filelock.FileLock(out.resolve().with_name(f".{out.resolve().name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for another fit that writes {out}", file=sys.stderr)
        lock.acquire()
    try:
        if not force:
            _check_nothing_is_lost(out, serving_out, resume)
        yield
    finally:
        lock.release()


def _check(path: Path, logs: str) -> None:
    check_replaceable(path)
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no folder {path.parent}, or it is read-only.")
    if path.resolve() == Path(logs).resolve():
        raise ValueError(f"The policy would replace its own logs, {path}. Give it another name.")
    if _is_taken(path) and storage.description_in(path) is None:
        raise ValueError(f"{path} is there already, and is no policy. Give the policy another name.")


def _check_nothing_is_lost(out: Path, serving_out: Path | None, resume: Path | None) -> None:
    taken = [out] * (_is_taken(out) and not (resume and resume.resolve() == out.resolve()))
    if serving_out and _is_taken(serving_out) and not (storage.description_in(serving_out) or {}).get("serving_only"):
        taken.append(serving_out)
    if taken:
        raise ValueError(
            f"{taken[0]} holds a policy already. Pass --force to replace it, or --resume to go on from it."
        )


def _is_taken(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
