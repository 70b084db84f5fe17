"""Opens JSON Lines, and any other text that yields a record at a time."""

import collections
import itertools
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.header import column_names
from neuralucb_jax.tables.several import common_schema, conformed
from neuralucb_jax.tables.source import Batch, Source, check_size, mapped
from neuralucb_jax.tables.text import Text
from neuralucb_jax.tables.typed import num_values, table_from
from neuralucb_jax.tables.words import flattened

Numbered = tuple[int, dict[str, Any]]  # a flat record, after the number of its line


def open_json_lines(text: Text, whole: Sequence[str]) -> Source:
    """Opens a file with an object on each line. A nested object's fields get dotted names."""
    return spooled(((row, flattened(record, whole=whole)) for row, record in objects_in(text)), text.is_limited)


def objects_in(text: Text) -> Iterator[Numbered]:
    """Parses each line that is not blank."""
    for row, line in text.lines():
        try:
            record = _DECODER.decode(line) if line else None
            if line and not isinstance(record, dict):
                raise ValueError("it is another kind of value")
            if line.count("[") + line.count("{") > limits.MAX_DEPTH and _depth(record) > limits.MAX_DEPTH:
                raise RecursionError
        except RecursionError:
            raise ValueError(f"row {row} is nested more deeply than the limit of {limits.MAX_DEPTH} levels.") from None
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"row {row} is no JSON object ({cause}). JSON Lines has one on each line.") from None
        if record is not None:
            yield row, record


def spooled(records: Iterable[Numbered], is_limited: bool) -> Source:
    """Parses the records once, into a file that has no name, from which they can be read again and again."""
    rows, ends, names, count = [], [0], set[str](), 0
    with tempfile.TemporaryFile() as file:
        for numbers, part in _parts(records, names):
            table = table_from(part)
            column_names(table.column_names)
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            rows.append(np.array(numbers))
            ends.append(file.tell())
            count += num_values(table.columns)
            check_size(cells=max(count, sum(map(len, rows)) * len(names)) * is_limited)
        content = mapped(file)
    tables = [pa.ipc.open_stream(content[start:end]).read_all() for start, end in itertools.pairwise(ends)]
    schema, num_rows = common_schema(table.schema for table in tables), sum(map(len, rows))
    if not schema.names:
        raise ValueError("it has no record with a field.")

    def read() -> Iterator[Batch]:
        for table, numbers in zip(tables, rows, strict=True):
            table = table if table.num_columns else pa.table({schema.names[0]: pa.nulls(len(numbers))})
            for start in range(0, len(numbers), size := limits.CELLS_IN_PIECE // len(schema) + 1):
                data = conformed(table.slice(start, size), schema).rename_columns(column_names(schema.names))
                yield Batch(data, numbers[start : start + size])

    return Source(
        column_names(schema.names), read, num_rows, max(math.ceil(count / num_rows), len(schema)), is_sparse=True
    )


def _parts(records: Iterable[Numbered], names: set[str]) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    numbers, part, size = [], [], 0
    for row, record in records:
        names.update(record)
        if len(names) > limits.MAX_FIELDS:
            raise ValueError(f"by row {row} it is over the limit of {limits.MAX_FIELDS:,} fields. Put many in a list.")
        numbers.append(row)
        part.append(record)
        size += len(names) + sum(len(value) for value in record.values() if isinstance(value, list | str)) // 4
        if size >= limits.CELLS_IN_PIECE:
            yield numbers, part
            numbers, part, size = [], [], 0
    if part:
        yield numbers, part


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(each) for each in inner if isinstance(each, dict | list)), default=0)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {collections.Counter(key for key, _ in pairs).most_common(1)[0][0]!r} comes twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
