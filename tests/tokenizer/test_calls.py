"""Learning how a template's model writes calls, and reading them back."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from gabctl.tokenizer import Chat, Message, ToolCall, read_tokenizer_folder
from gabctl.tokenizer.calls import CallFormat, CallReader, json_list
from tests.tokenizer.conversations import TOOLS
from tests.tokenizer.open_models import write_tokenizer

_FRAME = """{%- if tools -%}
{{ "<|im_start|>tools\n" ~ tools | map(attribute="function.name") | join(" ") ~ "ADVICE<|im_end|>\n" }}
{%- endif -%}
{%- for m in messages -%}{{ "<|im_start|>" ~ m.role ~ "\n" ~ m.content }}CALLS{{ "<|im_end|>\n" }}{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\n" }}{%- endif -%}"""
_TAGGED = '{% for c in m.tool_calls %}{{ "<tool_call>\n" ~ c.function | tojson ~ "\n</tool_call>" }}{% endfor %}'
_BARE = """{% for c in m.tool_calls %}{% if not loop.first %}{{ raise_exception("One call!") }}{% endif %}
{{- {"name": c.function.name, "parameters": c.function.arguments} | tojson }}{% endfor %}"""
_OPENING, _CLOSING = '<tool_call>\n{"name": "', "}\n</tool_call>"

# The ways of Granite 3, which only asks for its marker, of Qwen, and of Llama 3.
STYLES = {
    "listed": (" <|tool_call|>", "", json_list("<|tool_call|>", "<tool_call>")),
    "tagged": ("", _TAGGED, CallFormat(_OPENING, '", "arguments": ', _CLOSING + _OPENING, _CLOSING)),
    "bare": ("", _BARE, CallFormat('{"name": "', '", "parameters": ', None, "}")),
}
TEXT = st.lists(st.sampled_from([*'{}[]"\\<| \né', "<tool_", '"name"']), max_size=6).map("".join)


def write_style(folder, style):
    advice, calls, _ = STYLES[style]
    write_tokenizer(folder, "thinking", chat_template=_FRAME.replace("ADVICE", advice).replace("CALLS", calls))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|tool_call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("style", STYLES)
def test_the_format_is_learnt_and_is_what_fine_tuning_scores(tmp_path, style):
    vocabulary, form = read_tokenizer_folder(write_style(tmp_path, style)), STYLES[style][2]
    assert vocabulary.template.call_format == form
    calls = [ToolCall("count", {"what": "é <|tool_call|>"})] * (2 if form.separator else 1)
    chat = Chat([Message("user", "Hi"), Message("assistant", "", tool_calls=calls)], TOOLS)
    ids, scored = vocabulary.template.encode(chat)
    assert vocabulary.decode(ids[scored]).decode() == form.write(calls) + "<|im_end|>"
    assert ids[scored].tolist().count(vocabulary.marker("<|tool_call|>")) == (style == "listed")


@pytest.mark.parametrize("style", STYLES)
@given(text=TEXT, values=st.lists(TEXT, max_size=3), size=st.integers(1, 40), other=st.booleans())
def test_text_and_calls_are_read_back_however_they_are_cut(style, text, values, size, other):
    form = STYLES[style][2]
    calls = [ToolCall("count", {value: {"inner": [value]}}) for value in values[: None if form.separator else 1]]
    text = "" if calls and not form.tag else text
    written = form.write(calls).replace(form.tag, form.other_tag, other and bool(form.other_tag)) if calls else ""
    whole, reader = text + written, CallReader(form, ["count"], after_text=True)
    pieces = [piece for at in range(0, len(whole), size) for piece in reader.add(whole[at : at + size])]
    pieces += reader.add("", last=True)
    assert "".join(piece for piece in pieces if isinstance(piece, str)) == (text.rstrip() if calls else text)
    assert (reader.count, reader.unfinished) == (len(calls), False)
    for number, call in enumerate(calls):
        first, *rest = (piece for piece in pieces if not isinstance(piece, str) and piece.number == number)
        assert ToolCall(first.name, json.loads("".join(piece.arguments for piece in rest))) == call
