"""Undoing what storing a record in typed columns did to its values."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gabctl.data.corpus.records import BadRecord, Number

Restore = Callable[[Any], Any]


def _decode(name: str, text: str) -> Any:
    try:
        value = json.loads(text, parse_float=Number)
    except ValueError, RecursionError:
        raise BadRecord(f'"{name}" has the type JSON, but is not valid JSON. Mend the row') from None
    # `datasets` stores a string that is itself JSON without quotes, so in a message only parts are structure.
    is_parts = type(value) is list and value and all(type(part) is dict and "type" in part for part in value)
    return text if name in ("content", "value") and isinstance(value, list | dict) and not is_parts else value


def _restore_fields(restorers: dict[str, Restore], drop_nulls: bool, record: dict[str, Any]) -> dict[str, Any]:
    for name, restore in restorers.items():
        if record[name] is not None:
            record[name] = restore(record[name])
    return {name: value for name, value in record.items() if value is not None} if drop_nulls else record


def _restorer(name: str, kind: pa.DataType, drop_nulls: bool = False) -> Restore | None:
    """None where a value is right as it is."""
    # A struct has every key that any row has. In a tool's arguments, those of other tools must not appear.
    drop_nulls = drop_nulls or name in ("arguments", "parameters")
    if isinstance(kind, pa.JsonType):
        return partial(_decode, name)
    if pa.types.is_float32(kind):
        return lambda value: float(str(np.float32(value)))  # 0.1, not 0.10000000149
    if pa.types.is_struct(kind):
        restorers = {field.name: found for field in kind if (found := _restorer(field.name, field.type, drop_nulls))}
        return partial(_restore_fields, restorers, drop_nulls) if restorers or drop_nulls else None
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        restore = _restorer("item", kind.value_type, drop_nulls)
        return restore and (lambda items: [item if item is None else restore(item) for item in items])
    return None


def _class_name(names: list[str], index: int) -> str | None:
    return names[index] if 0 <= index < len(names) else None  # -1 is a row without a label


def row_restorer(schema: pa.Schema) -> Restore | None:
    """What makes a row the record that was stored, if it is not that already."""
    restorers = {field.name: found for field in schema if (found := _restorer(field.name, field.type))}
    with suppress(LookupError, TypeError, ValueError, AttributeError):  # only `datasets` writes this
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            if is_class and name in schema.names and pa.types.is_integer(schema.field(name).type):
                restorers[name] = partial(_class_name, feature["names"])
    return partial(_restore_fields, restorers, False) if restorers else None
