"""Opens the formats whose cells have types: Parquet, npz, data frames and lists of records."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neuralucb_jax.tables import limits
from neuralucb_jax.tables.header import column_names
from neuralucb_jax.tables.source import Batch, Source, check_size, compacted, is_list
from neuralucb_jax.tables.words import THOUSANDS, flattened, spelling


def open_parquet(opened: Callable[[], Any], is_limited: bool, whole: Sequence[str]) -> Source:
    """Opens a Parquet file. A struct's fields become columns with dotted names."""
    from pyarrow import parquet

    with opened() as file:
        metadata = parquet.read_metadata(file)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    check_size(sum(chunk.total_uncompressed_size for chunk in chunks) * is_limited)
    width = math.ceil(sum(chunk.num_values for chunk in chunks) / max(metadata.num_rows, 1))
    # A string that repeats is stored once, and must stay so in memory.
    strings = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    deltas = {chunk.path_in_schema for chunk in strings if any("DELTA" in name for name in chunk.encodings)}
    shared = list({chunk.path_in_schema for chunk in strings} - deltas)
    names = column_names(_flat(metadata.schema.to_arrow_schema().empty_table(), whole).column_names)

    def read() -> Iterator[Batch]:
        size, row = limits.ROWS_UNPACKED if deltas else limits.CELLS_IN_PIECE // max(width, 1) + 1, 1
        with opened() as file:
            reader = parquet.ParquetFile(file, read_dictionary=shared, pre_buffer=False, buffer_size=limits.BLOCK_BYTES)
            for group in range(len(groups)):  # Arrow cannot join the dictionaries in nested columns of several groups
                for batch in reader.iter_batches(size, [group], use_threads=False):
                    columns = list(map(_plain, _flat(pa.table(batch), whole).columns))
                    yield Batch(pa.table(columns, names), np.arange(row, row := row + len(batch)))

    return Source(names, read, metadata.num_rows, width)


def open_frame(frame: Any, whole: Sequence[str]) -> Source:
    """Opens a data frame, a dict of columns or a list of records."""
    index = [x for x in getattr(getattr(frame, "index", None), "names", ()) if x is not None and x not in frame]
    if isinstance(frame, list) and frame and all(isinstance(record, dict) for record in frame):
        table = table_from([flattened(record, whole=whole) for record in frame])
    elif hasattr(frame, "items"):  # a dict, or pandas, whose columns may hold objects of any types
        parts = [*frame.items(), *((name, frame.index.get_level_values(name).to_series()) for name in index)]
        names = [str(name) for name, _ in parts]
        columns = [from_objects(part, spelling(whole, [str(name)]) is not None) for name, part in parts]
        if len(lengths := {len(column) for column in columns}) != 1:
            raise ValueError(f"its columns must all have one length, but they have {sorted(lengths)}.")
        table = pa.table(columns, names)
    elif hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
    else:
        raise ValueError(f"it is a {type(frame).__name__}. Pass a path, a data frame or a list of records.")
    table = _flat(table, whole)
    return _in_memory(table.column_names, list(map(_plain, table.columns)), list(map(str, index)))


def open_npz(file: Any) -> Source:
    """Opens NumPy's archive. Each column of a matrix becomes a column of its own."""
    with np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    if len({array.shape[:1] for array in arrays.values()}) != 1 or not all(a.ndim and a.size for a in arrays.values()):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"its arrays must all have one entry for each row, but they are {shapes}.")
    check_size(cells=sum(array.size for array in arrays.values()))
    names: list[str] = []
    columns: list[pa.Array] = []
    for name, array in arrays.items():
        flat = array.reshape(len(array), -1).T
        names += [name] if len(flat) == 1 else [f"{name}[{index}]" for index in range(len(flat))]
        flat = flat.astype(float) if flat.dtype == np.longdouble else flat
        columns += map(pa.array, flat.astype(flat.dtype.newbyteorder("=") if flat.dtype.kind in "iuf" else str))
    return _in_memory(names, columns, [])


def _in_memory(names: Sequence[str], columns: list[Any], index: list[str]) -> Source:
    batch = Batch(table := pa.table(columns, column_names(names)), np.arange(1, len(table) + 1))
    width = math.ceil(num_values(columns) / max(len(table), 1))
    return Source(table.column_names, lambda: iter([batch]), len(table), width, index=column_names(index))


def num_values(columns: list[Any]) -> int:
    """Counts the cells, and the further entries of lists."""
    return sum(max(len(pc.list_flatten(column)) if is_list(column.type) else 0, len(column)) for column in columns)


def table_from(records: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Turns flat records into columns. An absent key is a missing value."""
    names = list({name: None for record in records for name in record})
    return pa.table([_plain(from_objects([record.get(name) for record in records], True)) for name in names], names)


def from_objects(values: Any, is_whole: bool) -> Any:
    """Turns Python's values into a column, which is text if their types differ, or are objects that stay whole."""
    if is_whole and dict in set(map(type, values)):
        return as_text(values)
    try:
        return pa.array(list(values) if getattr(values, "ndim", 1) > 1 else values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return as_text(values)


def as_text(cells: Any) -> Any:
    """Writes values so that each reads back as it is."""
    return pa.array(list(map(text_of, cells)), pa.string())


def text_of(cell: object) -> str:
    """Writes a value. A number such as 1.125 gains a 0, so that its point cannot be taken to separate thousands."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    text = "" if cell is None else str(cell)
    return text + "0" if not isinstance(cell, str) and re.match(THOUSANDS, text) and "e" not in text else text


def _flat(table: pa.Table, whole: Sequence[str]) -> pa.Table:
    for index, field in enumerate(table.schema):
        if spelling(whole, [field.name]) and (pa.types.is_struct(field.type) or pa.types.is_map(field.type)):
            table = table.set_column(index, field.name, as_text(table[index].to_pylist(maps_as_pydicts="strict")))
    is_nested = any(pa.types.is_struct(kind) and kind.num_fields for kind in table.schema.types)
    return _flat(table.flatten(), whole) if is_nested else table


def _plain(column: Any) -> Any:
    """Leaves numbers, lists and text as they are, and writes anything else as text."""
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1 else column
        if isinstance(column, pa.ChunkedArray):
            return pa.chunked_array(list(map(_plain, column.chunks or [pa.array([], pa.string())])))
        values = _plain(column.dictionary)
        if values.type != pa.string():
            return values.take(column.indices)
        return compacted(pa.DictionaryArray.from_arrays(column.indices, values))
    if types.is_boolean(kind):
        return pc.if_else(column, "True", "False")
    if types.is_timestamp(kind):  # without its zone, for which Arrow would need a database
        return column.cast(pa.timestamp(kind.unit)).cast(pa.string())
    if types.is_duration(kind):  # in seconds
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, np.timedelta64(1, "s") / np.timedelta64(1, kind.unit))
    if types.is_decimal(kind):  # Arrow's own cast is off by a rounding, and a whole one may be an id
        return column.cast(pa.string()).cast(pa.float64()) if kind.scale > 0 else column.cast(pa.string())
    if is_list(kind) and types.is_decimal(kind.value_type):
        return column.cast(pa.list_(pa.string())).cast(pa.list_(pa.float64()))
    if is_list(kind) and ("string" in str(kind.value_type)) and not types.is_nested(kind.value_type):
        return column if kind.value_type == pa.string() else pa.array(column.to_pylist(), pa.list_(pa.string()))
    if types.is_floating(kind) or types.is_nested(kind) or types.is_integer(kind) or types.is_null(kind):
        return column
    if getattr(kind, "extension_name", "").startswith("pandas."):  # an interval or a period, as a record would show it
        column = column.to_pandas().astype(object)
        return as_text(column.where(column.notna(), None))
    if "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType):
        return as_text(column.to_pylist())
    return column.cast(pa.string())
