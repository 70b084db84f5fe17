"""Makes one table of parts whose columns may differ in their order and their types, such as daily files."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import pyarrow as pa

from neuralucb_jax.tables.source import ROWS_IN_FILE, Batch, Hints, Source, is_list
from neuralucb_jax.tables.typed import as_text
from neuralucb_jax.tables.words import counted, fold, listed

Part = tuple[Callable[[], AbstractContextManager[None]], Callable[[], Source]]  # what names it in errors, and opens it


def end_to_end(names: list[str], parts: Sequence[Part]) -> Source:
    """Joins files by their columns' names. A column that some lack has missing values there, and gets a note."""
    sources, schemas = [], []
    for blamed, opened in parts:
        with blamed():
            sources.append(opened())
            first = next((batch for batch in sources[-1].read() if len(batch.rows)), None)
        schemas += [first.data.schema] if first else []
    if not schemas:
        raise ValueError("its files have no rows.")
    schema, counts = common_schema(schemas), collections.Counter(fold(name) for s in schemas for name in s.names)

    def read() -> Iterator[Batch]:
        for index, (source, (blamed, _)) in enumerate(zip(sources, parts, strict=True)):
            with blamed():
                yield from (Batch(conformed(data, schema), rows + index * ROWS_IN_FILE) for data, rows in source.read())

    notes = [f"read {counted(len(names), 'file')}", *dict.fromkeys(note for s in sources for note in s.notes)]
    if lacking := [name for name in schema.names if counts[fold(name)] < len(schemas)]:
        notes.append(f"some files lack {listed(lacking, 5)}")
    sizes: Any = {"num_rows": sum(s.num_rows for s in sources), "width": max(s.width for s in sources)}
    return dataclasses.replace(
        sources[0], names=schema.names, read=read, **sizes, notes=notes, hints=Hints(), files=names
    )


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
