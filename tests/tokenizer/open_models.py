"""Small tokenizers and chat templates with the traits of open models', in folders laid out as theirs are."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "The keeper counted 365 ships before the storms.\n\nUser: What is 20 + 22?\nAssistant: That makes 42.",
    "system user assistant tool think <think>a</think>. </s> <s> [INST] <|im_end|> é 你好 Привет,  world!\n",
] * 3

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

_WORDS = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n|\s+(?!\S)|\s+"


def byte_level(added=()):
    tokenizer = Tokenizer(models.BPE())
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), spelling])
    tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    settings = {"initial_alphabet": spelling.alphabet(), "special_tokens": ["<|endoftext|>"], "show_progress": False}
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=400, **settings))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in added])
    return tokenizer


def sentence_piece(legacy):
    """A legacy one puts a space after every marker, and the other only at the start."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([text.replace("\n", " ") for text in CORPUS], trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    markers = ["<unk>", "<s>", "</s>"]
    names = dict.fromkeys([*markers, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]])
    vocab, merges = {name: n for n, name in enumerate(names)}, [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(markers)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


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
    make().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return folder
