"""Opens JSON Lines, JSON objects in cells, and any other text that yields a record at a time."""

import collections
import dataclasses
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.header import column_names
from neuralucb_jax.tables.several import common_schema, conformed
from neuralucb_jax.tables.source import Batch, Hints, Source, check_size, is_list
from neuralucb_jax.tables.text import Text
from neuralucb_jax.tables.typed import num_values, table_from
from neuralucb_jax.tables.words import MISSING, flattened, fold, object_in, spelling

Numbered = tuple[int, dict[str, Any]]  # a flat record, after the number of its line


def open_json_lines(text: Text, whole: Sequence[str], spool: Any) -> Source:
    """Opens a file with an object on each line. A nested object's fields get dotted names."""
    return spooled(((row, flattened(x, whole=whole)) for row, x in objects_in(text)), text.is_limited, spool)


def with_objects(source: Source, plain: Sequence[str], is_limited: bool, spool: Any) -> Source:
    """Gives the fields of JSON objects in cells dotted names, but for the `plain` columns."""
    first = next((batch.data[: limits.SAMPLE_ROWS] for batch in source.read() if len(batch.rows)), pa.table({}))
    is_blank = {x.name: first[x.name].null_count == len(first) for x in first.schema}
    texts = [x.name for x in first.schema if is_blank[x.name] or ("string" in str(x.type) and not is_list(x.type))]
    cells = {x: [c for c in first[x].to_pylist() if not _is_gap(c)] for x in texts if not spelling(plain, [x])}
    wanted = {name.partition(".")[0] for name in plain if name not in source.names}
    if not (names := [x for x in cells if x in wanted or _are_records(cells[x])]):
        return source

    def records() -> Iterator[Numbered]:
        for data, rows in source.pieces(names=names):
            for row, record in zip(rows.tolist(), data.to_pylist(), strict=True):
                objects = {name: object_in(cell) for name, cell in record.items() if not _is_gap(cell)}
                for name in (name for name, found in objects.items() if found is None):
                    problem = f"column {name!r}, {source.place(row)}: {str(record[name])[:60]!r} is no JSON object"
                    raise ValueError(f"{problem}. Mend it, or name the column under `categorical` or `drop`.")
                yield row, flattened(objects) or {names[0]: None}

    width = source.width + (inner := spooled(records(), is_limited, spool)).width
    within = {name: [each for each in inner.names if each.startswith(f"{name}.")] for name in names}
    order = [each for name in source.names for each in within.get(name, [name])]

    def read() -> Iterator[Batch]:
        size = limits.CELLS_IN_PIECE // width + 1
        for (data, rows), (more, _) in zip(source.pieces(size), inner.pieces(size), strict=True):
            yield Batch(pa.table([(more if name in inner.names else data)[name] for name in order], order), rows)

    return dataclasses.replace(source, names=column_names(order), read=read, width=width, hints=Hints(), objects=names)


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


def spooled(records: Iterable[Numbered], is_limited: bool, spool: Any) -> Source:
    """Parses the records once, onto the end of a temporary file, from which they can be read again and again."""
    pieces, names, count, num_rows = [], set[str](), 0, 0
    for numbers, part in _parts(records, names):
        table, start = table_from(part), spool.seek(0, io.SEEK_END)
        column_names(table.column_names)
        with pa.ipc.new_stream(spool, table.schema) as writer:
            writer.write_table(table)
        pieces.append((start, np.array(numbers), table.schema))
        count, num_rows = count + num_values(table.columns), num_rows + len(numbers)
        check_size(cells=max(count, num_rows * len(names)) * is_limited)
    if not (schema := common_schema(piece[2] for piece in pieces)).names:
        raise ValueError("it has no record with a field.")
    columns = column_names(schema.names)

    def read() -> Iterator[Batch]:
        for start, numbers, own in pieces:
            spool.seek(start)
            table = pa.ipc.open_stream(spool).read_all() if own else pa.table({columns[0]: pa.nulls(len(numbers))})
            for row in range(0, len(numbers), size := limits.CELLS_IN_PIECE // len(schema) + 1):
                data = conformed(table.slice(row, size), schema).rename_columns(columns)
                yield Batch(data, numbers[row : row + size])

    return Source(columns, read, num_rows, max(math.ceil(count / num_rows), len(schema)), is_sparse=True)


def _are_records(cells: list[Any]) -> bool:
    """Says whether nearly all are objects, whose keys are names and no data, such as products' ids."""
    keys = [set(each) for each in map(object_in, cells) if each is not None]
    are_most = len(keys) > limits.NUMBERS_PER_WORD * (len(cells) - len(keys))
    return are_most and len(set().union(*keys)) <= max(map(len, keys)) + limits.SAMPLE_ROWS / 2


def _is_gap(cell: Any) -> bool:
    return cell is None or (len(str(cell)) < 9 and fold(str(cell)) in (*MISSING, "[]"))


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
