"""Converts tasks, states and other typed records to Arrow."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import inspect

from fairgrid.errors import LimitError
from fairgrid.suite.tasks import Task, get_metadata_types
from fairgrid.worlds.base import State, World

_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})

_SCALARS = {
    inspect.BoolType: pa.bool_(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.StrType: pa.string(),
}


def _convert_type(type_info: inspect.Type) -> pa.DataType:
    match type_info:
        case inspect.StructType():
            return pa.struct([(field.encode_name, _convert_type(field.type)) for field in type_info.fields])
        case inspect.ListType(item_type=inspect.IntType(ge=0, le=255)):
            return pa.list_(pa.int16())  # the cells of a board, which are most of a row
        case inspect.ListType():
            return pa.list_(_convert_type(type_info.item_type))
        case inspect.UnionType():
            (member_type,) = (
                option for option in type_info.types if not isinstance(option, inspect.NoneType)
            )
            return _convert_type(member_type)
        case inspect.LiteralType():
            return pa.infer_type(type_info.values)
        case inspect.Metadata():
            return _convert_type(type_info.type)
    return _SCALARS[type(type_info)]


@functools.cache
def get_arrow_type(annotation: Any) -> pa.DataType:
    """Return the Arrow type that round-trips values of the msgspec type `annotation`."""
    return _convert_type(inspect.type_info(annotation))


def _build_nested_lists(arrays: Sequence[np.ndarray]) -> pa.Array:
    """Convert byte arrays, whose shapes may differ, to one column of nested lists."""
    column = pa.array(np.concatenate([array.ravel() for array in arrays], dtype=np.int16))
    shapes = np.array([array.shape for array in arrays], np.int32)
    for axis in reversed(range(shapes.shape[1])):
        counts, lengths = shapes[:, :axis].prod(axis=1), shapes[:, axis]
        if lengths.min() == lengths.max() > 0:
            offsets = np.arange(0, len(column) + 1, lengths[0], dtype=np.int32)
        else:
            offsets = np.concatenate([[0], lengths.repeat(counts)]).cumsum(dtype=np.int32)
        column = pa.ListArray.from_arrays(offsets, column)
    return column


def _convert_shared_values(
    states: Sequence[State], key: str, convert: Callable[[State], np.ndarray]
) -> list[np.ndarray]:
    """Return `convert(state)` for each state, with one call for all that share the object `state[key]`."""
    distinct = {id(state[key]): state for state in states}
    arrays = {object_id: convert(state).astype(np.int16) for object_id, state in distinct.items()}
    return [arrays[id(state[key])] for state in states]


def _build_state_array(world: World, states: Sequence[State]) -> pa.Array:
    fields = list(get_arrow_type(world.columns.state_type))
    arrays = world.columns.byte_arrays if states else {}
    other_fields = pa.array(states, pa.struct([field for field in fields if field.name not in arrays]))
    children = [
        _build_nested_lists(_convert_shared_values(states, field.name, arrays[field.name]))
        if field.name in arrays
        else other_fields.field(field.name)
        for field in fields
    ]
    return pa.StructArray.from_arrays(children, fields=fields)


def build_table(
    world: World, rows: Sequence[Mapping[str, Any]], schema: pa.Schema, state_column: str
) -> pa.Table:
    """Build a table from `rows`, dropping keys not in `schema`. `state_column` must contain valid states."""
    index = schema.get_field_index(state_column)
    try:
        column = _build_state_array(world, [row[state_column] for row in rows])
        return pa.Table.from_pylist(rows, schema.remove(index)).add_column(index, schema.field(index), column)
    except OverflowError as error:
        raise LimitError("a task contains an integer above 2**63 - 1, which Arrow cannot store") from error


def get_row_schema(world: World) -> pa.Schema:
    """Return the Arrow schema of a dataset of the tasks of `world`."""
    metadata = [field for struct in get_metadata_types(world) for field in get_arrow_type(struct)]
    return pa.schema(
        [
            ("image", _IMAGE_TYPE),
            *get_arrow_type(world.columns.features_type),
            ("initial_state", get_arrow_type(world.columns.state_type)),
            ("metadata", pa.struct(metadata)),
        ]
    )


def make_png_cell(world: World, state: State) -> dict[str, Any]:
    """Render `state` as a cell of a plain `datasets.Image` column."""
    return {"bytes": world.encode_png(state), "path": None}


def build_task_table(
    world: World, tasks: Sequence[Task], make_cell: Callable[[World, State], Any], schema: pa.Schema
) -> pa.Table:
    """Build a table of `tasks`. `schema` is `get_row_schema(world)`, optionally with schema metadata."""
    rows = [
        {
            "image": make_cell(world, task.initial_state),
            **world.columns.get_features(task.initial_state),
            "initial_state": task.initial_state,
            "metadata": task.metadata,
        }
        for task in tasks
    ]
    return build_table(world, rows, schema, "initial_state")


class CompressedTable:
    """A table that is compressed when pickled. Rows are so repetitive that this speeds up worker results."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __getstate__(self) -> pa.Buffer:
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, self.table.schema, options=options) as writer:
            writer.write_table(self.table)
        return sink.getvalue()

    def __setstate__(self, content: pa.Buffer) -> None:
        self.table = pa.ipc.open_stream(content, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
