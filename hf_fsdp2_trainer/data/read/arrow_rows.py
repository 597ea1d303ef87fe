"""Parquet and Arrow, a few rows at a time."""

import collections
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...runtime.errors import UserError
from .values import ClassIndex

BATCH_ROWS = 128  # Few, because a row can hold images.


def read_table(path: Path, kind: str, skip: int = 0) -> Iterator[dict[str, Any]]:
    try:
        with pa.memory_map(str(path)) if kind == "arrow" else pa.OSFile(str(path)) as file:
            if kind == "parquet":
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                groups = collections.deque(range(table.num_row_groups))
                while groups and (size := table.metadata.row_group(groups[0]).num_rows) <= skip:
                    skip -= size
                    groups.popleft()
                schema, batches = table.schema_arrow, table.iter_batches(BATCH_ROWS, list(groups), use_threads=False)
            elif file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            yield from rows_of(_after(batches, skip), _features(schema))
    except pa.ArrowException as error:
        raise UserError(f"this is not a whole {kind.title()} file ({error})") from None


def _after(batches: Iterable[Any], skip: int) -> Iterator[Any]:
    for batch in batches:
        if skip < batch.num_rows:
            yield batch.slice(skip)
        skip = max(skip - batch.num_rows, 0)


def _features(schema: Any) -> dict[str, Any]:
    """What `datasets` notes of the columns in the files that it writes."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _namer(feature: Any) -> Callable[[Any], Any] | None:
    """For a `ClassLabel` or a list of them."""
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return None
    if each := _namer(feature.get("feature")):
        return lambda value: [each(item) for item in value] if isinstance(value, list) else value
    if feature.get("_type") != "ClassLabel" or not (names := feature.get("names")):
        return None

    def named(index: Any) -> Any:
        if not isinstance(index, int):
            return index
        if not 0 <= index < len(names):  # -1 marks a row that has no label.
            return None
        label = ClassIndex(index)
        label.text = str(names[index])
        return label

    return named


def rows_of(batches: Iterable[Any], features: dict[str, Any]) -> Iterator[dict[str, Any]]:
    namers = {name: namer for name, feature in features.items() if (namer := _namer(feature))}
    for batch in batches:
        converters = {
            field.name: convert
            for field in batch.schema
            if (convert := namers.get(field.name) or _converter(field.type))
        }
        for start in range(0, batch.num_rows, BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                for name, convert in converters.items():
                    if row[name] is not None:
                        row[name] = convert(row[name])
                yield row


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """What turns a value of this type back into what was written, if anything has to."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _json_or_text
    if pa.types.is_struct(kind):
        # Arrow gives each object every key that any has, as nulls. They must not reach a tool call.
        inner = {field.name: _converter(field.type) or (lambda item: item) for field in kind}
        return lambda value: {key: inner[key](item) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        return dict
    if pa.types.is_float32(kind):
        return lambda value: float(f"{value:.7g}")
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (each := _converter(kind.value_type)):
        return lambda value: [None if item is None else each(item) for item in value]
    return None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
