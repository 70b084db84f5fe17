"""Opens a file of any supported format, a folder of them or a data frame, without yet deciding what the cells mean."""

import contextlib
import functools
import glob
import gzip
import itertools
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from neuralucb_jax.tables import json_lines, limits, vowpal
from neuralucb_jax.tables.delimited import open_delimited
from neuralucb_jax.tables.several import end_to_end
from neuralucb_jax.tables.sheets import open_workbook
from neuralucb_jax.tables.source import Source, check_size, mapped
from neuralucb_jax.tables.text import ADVICE, Text
from neuralucb_jax.tables.typed import open_frame, open_npz, open_parquet

_UNREAD_FILES = {
    "an Arrow or Feather file": rb"ARROW1|FEA1",
    "an Avro file": rb"Obj\x01",
    "an ORC file": rb"ORC[^ -~]",
    "an HDF5 file": rb"\x89HDF",
    "an SQLite database": rb"SQLite format",
    "a pickle": rb"\x80[\x02-\x05]",
    "a single NumPy array": rb"\x93NUMPY",
    "an old Excel workbook (xls)": rb"\xd0\xcf\x11\xe0",
    "a PDF": rb"%PDF",
    "compressed with bzip2": rb"BZh\d1AY",
    "compressed with xz": rb"\xfd7zXZ",
    "compressed with Zstandard": rb"\x28\xb5\x2f\xfd",
    "a tar archive": rb"(?s).{257}ustar",
}
_UNREAD_TEXTS = {"one JSON array": r"\s*\[\s*[\[{]", "XML or HTML": r"(?i)\s*<(\?xml|!doctype|html|table)"}


class Reading(NamedTuple):
    """How a table is to be read.

    Attributes:
        expected: names of columns. A row that holds one is taken as the header.
        is_limited: whether to refuse a file that is too large to be read whole.
        keeps_gaps: whether to keep the rows of a text file or a sheet whose cells are all empty. Otherwise they are
            skipped. A sheet ends with its last filled row.
        encoding: of a text file. None detects it.
        whole: the columns whose objects become JSON, and no columns of their own.
        fields: those that a saved policy reads, for a format that could give a feature one of several names.
    """

    expected: Sequence[str] = ()
    is_limited: bool = False
    keeps_gaps: bool = False
    encoding: str | None = None
    whole: Sequence[str] = ()
    fields: Sequence[str] = ()


def name_of(table: Any) -> str:
    """Names a path or a data frame in a message."""
    return os.fspath(table) if isinstance(table, str | os.PathLike) else "the data frame"


def files_in(pattern: str | os.PathLike[str]) -> list[Path]:
    """Lists the file, the files below the folder, or those that match the glob, with day2 before day10."""
    if (path := Path(pattern)).exists() and not path.is_dir():
        return [path]
    found = path.rglob("*") if path.is_dir() else map(Path, glob.glob(os.fspath(pattern), recursive=True))
    base = len(path.parts) if path.is_dir() else -1  # what Spark, Excel and the system keep beside the data is hidden
    files = [p for p in found if p.is_file() and not any(n.startswith((".", "_", "~$")) for n in p.parts[base:])]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


@contextlib.contextmanager
def open_table(table: Any, reading: Reading) -> Iterator[Source]:
    """Opens a path, a data frame of pandas, Polars or Arrow, a dict of columns, or a list of records.

    A file's content decides its format, and its suffix does not. Any `ValueError` inside the block gains its name.
    """
    with _blamed(name_of(table)), contextlib.ExitStack() as stack:
        if not isinstance(table, str | os.PathLike):
            yield open_frame(table, reading.whole)
        elif (paths := files_in(table)) == [Path(table)]:
            yield _from_file(paths[0], reading, stack)
        elif not paths:
            raise ValueError("the folder has no files." if Path(table).is_dir() else "there is no such file.")
        else:
            names = [os.path.relpath(path, os.path.commonpath([path.parent for path in paths])) for path in paths]
            check_size(sum(path.stat().st_size for path in paths) * reading.is_limited)
            blames = (functools.partial(_blamed, name) for name in names)
            opens = (functools.partial(_from_file, path, reading, stack) for path in paths)
            yield end_to_end(names, list(zip(blames, opens, strict=True)))


@contextlib.contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):  # the system's own errors say what is wrong
            raise
        raise ValueError(f"Cannot read {name}: it is truncated or damaged ({error}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {name}: {str(error).removeprefix('Cannot read ')}") from error


def _from_file(path: Path, reading: Reading, stack: contextlib.ExitStack) -> Source:
    opened, size = functools.partial(open, path, "rb"), path.stat().st_size
    if not path.is_file():  # a pipe can be read only once
        opened, size = _copied(opened)
    check_size(size * reading.is_limited)
    if is_packed := _start(opened).startswith(b"\x1f\x8b"):
        opened = functools.partial(_unpacking, opened, stack)
    _refuse(_UNREAD_FILES, start := _start(opened))
    if not start.startswith((b"PAR1", b"PK\x03\x04")):
        return _from_text(Text.of(opened, reading.encoding, reading.is_limited), reading)
    if is_packed:  # these formats are read from their end
        with opened() as stream:
            check_size(len(stream.read(limits.MAX_ARCHIVE_BYTES + 1)), limits.MAX_ARCHIVE_BYTES)
        opened = _copied(opened)[0]
    try:
        file = stack.enter_context(opened())
        return (
            open_parquet(file, reading.is_limited, reading.whole)
            if start.startswith(b"PAR1")
            else _from_zip(file, reading)
        )
    except (KeyError, SyntaxError) as error:  # from the XML in a workbook
        raise EOFError(error) from error


def _from_text(text: Text, reading: Reading) -> Source:
    _refuse(_UNREAD_TEXTS, text.head)
    lines = list(itertools.islice(filter(str.strip, text.head.splitlines()), limits.SAMPLE_ROWS))
    if re.match(r'\s*\{\s*["}]', text.head) or any(line.startswith('{"') for line in lines[1:2]):
        return vowpal.open_json(text) if vowpal.is_json(lines) else json_lines.open_json_lines(text, reading.whole)
    if vowpal.is_text(lines):
        return vowpal.open_text(text)
    return open_delimited(text, reading.expected, reading.keeps_gaps)


def _from_zip(file: Any, reading: Reading) -> Source:
    members = zipfile.ZipFile(file).infolist()
    check_size(sum(member.file_size for member in members), limits.MAX_ARCHIVE_BYTES)
    file.seek(0)
    if all(member.filename.endswith(".npy") for member in members):
        return open_npz(file)
    if not any(member.filename == "xl/workbook.xml" for member in members):
        raise ValueError(f"it is a zip archive, but neither xlsx nor npz. {ADVICE}")
    return open_workbook(file, reading.expected, reading.keeps_gaps)


def _refuse(formats: dict[str, Any], start: Any) -> None:
    for name, pattern in formats.items():
        if re.match(pattern, start):
            raise ValueError(f"it is {name}, which is not read. {ADVICE}")


def _copied(opened: Callable[[], Any]) -> tuple[Any, int]:
    """Returns what opens a copy, and its size. The copy has no name, so not even a killed process leaves it behind."""
    with opened() as stream, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        content = mapped(file)
    return functools.partial(pa.BufferReader, content), content.size


def _unpacking(opened: Callable[[], Any], stack: contextlib.ExitStack) -> Any:
    return gzip.open(stack.enter_context(opened()))


def _start(opened: Callable[[], Any]) -> bytes:
    with opened() as stream:
        return stream.read(512)
