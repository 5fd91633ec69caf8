"""Small tokenizers and chat templates with the traits of open models', in folders laid out as theirs are."""

import json
from pathlib import Path

import tokenizers

# A default system message with today's date, and no start token.
DATED = """{%- if messages[0].role != "system" -%}
{{ "<|im_start|>system\nIt is " + strftime_now("%d %B %Y") + ".<|im_end|>\n" }}
{%- endif -%}
{%- for m in messages -%}{{ "<|im_start|>" + m.role + "\n" + m.content + "<|im_end|>\n" }}{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\n" }}{%- endif -%}"""

# Traces that go once a later question comes, a switch for thinking, and tools.
THINKING = """{%- set last = namespace(question=0) -%}
{%- for m in messages if m.role == "user" -%}{%- set last.question = last.question + 1 -%}{%- endfor -%}
{%- if tools -%}{{ "<|im_start|>tools\n" ~ tools | tojson ~ "<|im_end|>\n" }}{%- endif -%}
{%- for m in messages -%}
    {%- if m.role == "user" -%}{%- set last.question = last.question - 1 -%}{%- endif -%}
    {{- "<|im_start|>" ~ m.role ~ "\n" -}}
    {%- if m.role == "assistant" and last.question == 0 -%}
        {{- "<think>\n" ~ (m.reasoning_content or "").strip("\n") ~ "\n</think>\n\n" -}}
    {%- endif -%}
    {{- m.content.lstrip("\n") -}}
    {%- for call in m.tool_calls -%}{{ "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}{%- endfor -%}
    {{- "<|im_end|>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "<|im_start|>assistant\n" ~ ("<think>\n\n</think>\n\n" if enable_thinking is false else "") -}}
{%- endif -%}"""

# A start token, headers that are plain text, turns that must alternate, and no system message.
BRACKETED = """{{ bos_token }}{% for m in messages %}
{% if m.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("Turns must alternate!") }}{% endif %}
{{ " [INST] " + m.content + " [/INST]" if m.role == "user" else " " + m.content + eos_token }}{% endfor %}"""

# Plain headers, a stop token after every turn, and trimmed content.
HEADED = """{% for m in messages %}
{{ "<|" + m.role + "|>\n" + m.content | trim + eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|assistant|>
{% endif %}"""


def library(path, start=False):
    """The function from a text to the ids that the Tokenizers library gives it."""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    ready = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda text: ready.encode(text, add_special_tokens=start).ids


def byte_level(added=()):
    fields = json.loads(Path(__file__).with_name("byte-level.json").read_bytes())
    last = fields["added_tokens"][-1]
    for number, name in enumerate(added, last["id"] + 1):
        fields["added_tokens"].append(last | {"id": number, "content": name, "special": False})
    return fields


def sentence_piece(legacy):
    """A legacy one puts a space after every marker, and the other only at the start."""
    fields = json.loads(Path(__file__).with_name("sentence-piece.json").read_bytes())
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    older = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    return fields | older if legacy else fields


_ENDS = {"bos_token": {"content": "<s>", "__type": "AddedToken"}, "eos_token": "</s>"}
KINDS = {
    "dated": (byte_level, {"eos_token": "<|im_end|>", "chat_template": DATED}),
    "thinking": (
        lambda: byte_level(["<think>", "</think>", "<tool_call>", "</tool_call>"]),
        {"eos_token": "<|endoftext|>", "chat_template": THINKING},
    ),
    "bracketed": (lambda: sentence_piece(legacy=False), _ENDS | {"chat_template": BRACKETED}),
    "headed": (lambda: sentence_piece(legacy=True), _ENDS | {"chat_template": HEADED}),
    "base": (byte_level, {"eos_token": "<|endoftext|>"}),
}


def write_tokenizer(folder, kind, **config):
    make, usual = KINDS[kind]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(make()))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return folder
