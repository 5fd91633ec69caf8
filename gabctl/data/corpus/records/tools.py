"""Tool definitions and tool calls, in each of the ways that they are written."""

from typing import Any

from gabctl.data.corpus.records.values import BadRecord, as_json, is_empty
from gabctl.tokenizer import ToolCall


def _entries(value: Any, name: str) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each of one or several entries, and its function, which older formats do not wrap."""
    found = as_json(value, name)
    entries = []
    for entry in found if type(found) is list else [found]:
        entry = as_json(entry, name) if type(entry) is str else entry
        function = (entry.get("function") or entry) if type(entry) is dict else None
        if type(function) is not dict or type(function.get("name")) is not str or not function["name"]:
            raise BadRecord(f'"{name}" has an entry that is not a function with a name. Mend the record')
        entries.append((entry, function))
    return entries


def read_tools(value: Any, name: str) -> list[dict[str, Any]]:
    """Definitions in OpenAI's form."""
    tools = []
    for _, function in _entries(value, name):
        function = {key: part for key, part in function.items() if part is not None and key != "type"}
        if type(function.get("parameters")) is str:
            function["parameters"] = as_json(function["parameters"], "parameters")
        tools.append({"type": "function", "function": function})
    return tools


def read_calls(value: Any, name: str) -> list[ToolCall]:
    calls = []
    for entry, function in _entries(value, name):
        given = function.get("arguments", function.get("parameters"))
        arguments = {} if is_empty(given) else as_json(given, "arguments")
        if type(arguments) is not dict:
            raise BadRecord(f'the arguments of the call to "{function["name"]}" are not a JSON object. Mend them')
        calls.append(ToolCall(function["name"], arguments, None if entry.get("id") is None else str(entry["id"])))
    return calls
