"""Opens a file of any supported format, a folder of them or a data frame, without yet deciding what the cells mean."""

import contextlib
import functools
import itertools
import mmap
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import pyarrow as pa

from neuralucb_jax.tables import limits, vowpal
from neuralucb_jax.tables.delimited import open_delimited
from neuralucb_jax.tables.json_lines import open_json_lines, spooled, with_objects
from neuralucb_jax.tables.several import end_to_end, files_in, partitions_of, root_of
from neuralucb_jax.tables.sheets import open_workbook
from neuralucb_jax.tables.source import Source, blamed, check_size
from neuralucb_jax.tables.text import ADVICE, Text
from neuralucb_jax.tables.typed import open_frame, open_npz, open_parquet
from neuralucb_jax.tables.vowpal_grammar import rounds_in
from neuralucb_jax.tables.words import spelling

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
        plain: the columns whose JSON objects stay text.
        fields: those that a saved policy reads, each with the name of its class. A format may have several readings.
        arms: the folded names of that policy's arms.
        as_of_0_3: whether its fields were made by a reader of 0.3.0 or earlier.
    """

    expected: Sequence[str] = ()
    is_limited: bool = False
    keeps_gaps: bool = False
    encoding: str | None = None
    whole: Sequence[str] = ()
    plain: Sequence[str] = ()
    fields: Mapping[str, str] = MappingProxyType({})
    arms: Collection[str] = ()
    as_of_0_3: bool = False


def name_of(table: Any) -> str:
    """Names a path or a data frame in a message."""
    return os.fspath(table) if isinstance(table, str | os.PathLike) else "the data frame"


@contextlib.contextmanager
def open_table(table: Any, reading: Reading) -> Iterator[Source]:
    """Opens a path, a data frame of pandas, Polars or Arrow, a dict of columns, or a list of records.

    A file's content decides its format, and its suffix does not. Any `ValueError` inside the block gains its name.
    """
    with blamed(name_of(table)), tempfile.SpooledTemporaryFile(limits.BLOCK_BYTES) as spool:
        is_path = isinstance(table, str | os.PathLike)
        source = _from_paths(table, reading, spool) if is_path else open_frame(table, reading.whole)
        plain = [*reading.expected, *reading.whole, *reading.plain, *reading.fields]
        yield source if source.options else with_objects(source, plain, reading.is_limited, spool)


def _from_paths(pattern: Any, reading: Reading, spool: Any) -> Source:
    if not (paths := files_in(pattern)):
        raise ValueError("the folder has no files." if Path(pattern).is_dir() else "there is no such file.")
    files = {path: _unpacked(path) for path in paths}
    check_size(sum(path.stat().st_size for path in paths) * reading.is_limited)
    reader, root = vowpal.Reader(reading.fields, reading.arms, reading.keeps_gaps), root_of(pattern)

    def part(path: Path) -> Source:
        source = _from_file(files[path], reading, reader, spool)
        below = partitions_of(path.relative_to(root))  # a folder that the user named has one value, which says nothing
        is_wanted = {x: x in below or spelling([*reading.expected, *reading.fields], [x]) for x in partitions_of(path)}
        found = {x: y for x, y in partitions_of(path).items() if is_wanted[x] and not spelling([x], source.names)}
        return source.with_constants({name: pa.scalar(value, pa.string()) for name, value in found.items()})

    def whole() -> Source:
        reader.is_stale, reader.skipped, sources = False, 0, dict[str, Source]()
        if paths == [Path(pattern)]:
            return part(paths[0])
        for path in paths:
            with blamed(name := str(path.relative_to(root))):
                sources |= {name: part(path)} if _start(files[path]).strip() else {}
        return end_to_end(sources)

    source = whole()
    source = whole() if reader.is_stale else source
    return reader.finished(source) if reader.is_used else source


def _unpacked(path: Path) -> Callable[[], Any]:
    """Returns what opens a file's content, as often as it is called. Nothing stays open in between."""
    opened: Any = functools.partial(open, path, "rb")
    opened = opened if path.is_file() else _copied(opened)  # a pipe can be read only once
    return (lambda: pa.input_stream(opened(), "gzip")) if _start(opened).startswith(b"\x1f\x8b") else opened


def _from_file(opened: Callable[[], Any], reading: Reading, reader: vowpal.Reader, spool: Any) -> Source:
    _refuse(_UNREAD_FILES, start := _start(opened))
    if not start.startswith((b"PAR1", b"PK\x03\x04")):
        text = Text.of(opened, reading.encoding, reading.is_limited)
        _refuse(_UNREAD_TEXTS, text.head)
        lines = list(itertools.islice(filter(str.strip, text.head.splitlines()), limits.SAMPLE_ROWS))
        if rounds := rounds_in(text, lines, reading.as_of_0_3):
            return spooled(reader.records(rounds), text.is_limited, spool)
        if re.match(r'\s*\{\s*["}]', text.head) or any(line.startswith('{"') for line in lines[1:2]):
            return open_json_lines(text, reading.whole, spool)
        return open_delimited(text, reading.expected, reading.keeps_gaps)
    with opened() as stream:
        if not stream.seekable():  # it is gzipped, but these formats are read from their end
            check_size(len(stream.read(limits.MAX_ARCHIVE_BYTES + 1)), limits.MAX_ARCHIVE_BYTES)
            opened = _copied(opened)
    if start.startswith(b"PAR1"):
        return open_parquet(opened, reading.is_limited, reading.whole)
    try:
        with opened() as file:
            return _from_zip(file, reading)
    except (KeyError, SyntaxError) as error:  # from the XML in a workbook
        raise EOFError(error) from error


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


def _copied(opened: Callable[[], Any]) -> Callable[[], Any]:
    """Returns what opens a copy. It has no name, so not even a killed process leaves it behind."""
    with opened() as stream, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
    return functools.partial(pa.BufferReader, content)


def _start(opened: Callable[[], Any]) -> bytes:
    with opened() as stream:
        return stream.read(512)
