"""Makes sure that a command may write its files, before any time goes into learning."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from neuralucb_jax._core.atomic import check_replaceable
from neuralucb_jax.policy import storage


def say(line: str) -> None:
    """Reports progress."""
    print(line, file=sys.stderr)


def check_page(path: Path | None, policies: Iterable[Path | None]) -> None:
    """Refuses a page that would replace anything but another page."""
    if path is None:
        return
    _check_folder(path)
    is_policy = path.resolve() in (policy.resolve() for policy in policies if policy)
    if is_policy or (_is_taken(path) and not _start_of(path).lower().startswith(b"<!doctype html")):
        raise ValueError(f"The page would replace {path}, which is no page. Give it another name.")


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
        say(f"Waiting for another fit that writes {out}")
        lock.acquire()
    try:
        if not force:
            _check_nothing_is_lost(out, serving_out, resume)
        yield
    finally:
        lock.release()


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(20)


def _check_folder(path: Path) -> None:
    check_replaceable(path)
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no folder {path.parent}, or it is read-only.")


def _check(path: Path, logs: str) -> None:
    _check_folder(path)
    if Path(logs).is_dir() and Path(logs).resolve() in path.resolve().parents:
        raise ValueError(f"{path} would be read as one of the logs in {logs} next time. Put it in another folder.")
    if path.resolve() == Path(logs).resolve():
        raise ValueError(f"The policy would replace its own logs, {path}. Give it another name.")
    if _is_taken(path) and storage.description_in(path) is None:
        raise ValueError(f"{path} is there already, and is no policy. Give the policy another name.")


def _check_nothing_is_lost(out: Path, serving_out: Path | None, resume: Path | None) -> None:
    taken = [out] * (_is_taken(out) and not (resume and resume.resolve() == out.resolve()))
    if serving_out and _is_taken(serving_out) and not (storage.description_in(serving_out) or {}).get("serving_only"):
        taken.append(serving_out)
    if taken:
        other = "name another file" if resume else "--resume to go on from it"
        raise ValueError(f"{taken[0]} holds a policy already. Pass --force to replace it, or {other}.")


def _is_taken(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
