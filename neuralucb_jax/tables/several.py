"""Makes one table of the files in a folder or a glob, whose columns may differ in their order and their types."""

import collections
import dataclasses
import glob
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from neuralucb_jax.tables.source import ROWS_IN_FILE, Batch, Hints, Source, blamed, is_list
from neuralucb_jax.tables.typed import as_text
from neuralucb_jax.tables.words import counted, fold, listed

# What Spark, Hadoop, Excel and the system keep beside the data, or have not finished writing.
_HIDDEN = re.compile(r"(\.|~\$|_[^=]*$).*|.*(\.(tmp|crc|inprogress|partial|_COPYING_)|_\$folder\$)")
_LOGGED_FORMATS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}
_LOGGED_FORMATS |= {"_spark_metadata": "a streaming Spark"}


def root_of(pattern: str | os.PathLike[str]) -> Path:
    """Returns the folder itself, or what comes before a glob's first wildcard."""
    parts = (path := Path(pattern)).parts
    return path if path.exists() else Path(*itertools.takewhile(lambda part: glob.escape(part) == part, parts))


def files_in(pattern: str | os.PathLike[str]) -> list[Path]:
    """Lists the file, or the files in or below what a folder or a glob names, with day2 before day10."""
    if (path := Path(pattern)).exists() and not path.is_dir():
        return [path]
    matches = [path] if path.is_dir() else map(Path, glob.glob(os.fspath(pattern), recursive=True))
    found = {file for match in matches for file in (match, *match.rglob("*"))}
    depth = len(root_of(pattern).parts)
    files = [file for file in found if file.is_file() and not any(map(_HIDDEN.fullmatch, file.parts[depth:]))]
    above = {(file.resolve(), len(file.parts) - depth) for file in files}  # a log lies above the partitions
    folders = {folder for file, count in above for folder in file.parents[: count + len(partitions_of(file))]}
    for folder, (marker, name) in itertools.product(folders, _LOGGED_FORMATS.items()):
        if any(folder.glob(marker)):
            raise ValueError(f"it is {name} table, whose log says which files are stale. Pass it as a data frame.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def partitions_of(path: Path) -> dict[str, str | None]:
    """Reads the folders of a path that are named like country=DE."""
    pairs = (list(map(urllib.parse.unquote, part.split("=", 1))) for part in path.parent.parts if "=" in part[1:])
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def end_to_end(sources: Mapping[str, Source]) -> Source:
    """Joins files by their columns' names. A column that some lack has missing values there, and gets a note."""
    schemas: list[pa.Schema] = []
    for name, source in sources.items():
        with blamed(name):
            schemas += itertools.islice((batch.data.schema for batch in source.read() if len(batch.rows)), 1)
    if not schemas:
        raise ValueError("its files have no rows.")
    schema, counts = common_schema(schemas), collections.Counter(fold(name) for s in schemas for name in s.names)

    def read() -> Iterator[Batch]:
        for index, (name, source) in enumerate(sources.items()):
            with blamed(name):
                yield from (Batch(conformed(data, schema), rows + index * ROWS_IN_FILE) for data, rows in source.read())

    each = list(sources.values())
    notes = [f"read {counted(len(each), 'file')}", *dict.fromkeys(note for part in each for note in part.notes)]
    if lacking := [name for name in schema.names if counts[fold(name)] < len(schemas)]:
        notes.append(f"some files lack {listed(lacking, 5)}")
    num_rows, width = sum(source.num_rows for source in each), max(source.width for source in each)
    first = dataclasses.replace(each[0], names=schema.names, read=read, num_rows=num_rows, width=width)
    return dataclasses.replace(first, notes=notes, hints=Hints(), files=list(sources))


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Gives each column a type that holds all its parts."""
    found: dict[str, tuple[str, set[Any]]] = {}
    for field in (field for schema in schemas for field in schema):
        found.setdefault(fold(field.name), (field.name, set()))[1].add(field.type)
    return pa.schema([(name, _common_type(kinds)) for name, kinds in found.values()])


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Brings a part to the common schema."""
    columns = dict(zip(map(fold, table.column_names), table.columns, strict=True))

    def column(field: pa.Field) -> Any:
        if (own := columns.get(fold(field.name))) is None:
            return pa.nulls(len(table), field.type)
        is_written = field.type == pa.string() and (pa.types.is_floating(own.type) or pa.types.is_nested(own.type))
        return as_text(own.to_pylist()) if is_written else own.cast(field.type, safe=False)

    return pa.table(list(map(column, schema)), schema=schema)


def _common_type(kinds: set[Any]) -> Any:
    if len(kinds := kinds - {pa.null()}) == 1:
        return kinds.pop()
    if kinds and all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
        return pa.int64() if all(map(pa.types.is_integer, kinds)) else pa.float64()
    entries = {kind.value_type if is_list(kind) else None for kind in kinds}
    if kinds and not any(entry is None or pa.types.is_nested(entry) for entry in entries):
        return pa.list_(_common_type(entries))
    return pa.string()
