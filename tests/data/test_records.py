"""What each field of a record means."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gabctl.data import Reading, read_conversations, read_documents
from gabctl.tokenizer import Message, ToolCall
from tests.data.corpora import INPUTS, VOCAB, VOCABULARY, exchange, json_lines, learnt, shard, turns

READ = {
    "weight-zero.jsonl": [exchange("What is 2 + 3?", "That makes 9.", False) + exchange("Try again.", "That makes 5.")],
    "label-false.jsonl": [exchange("What is 2 + 3?", "That makes 5.")],
    "nan-input.jsonl": [exchange("Name a fruit.", "A pear.")],
    "numbers.jsonl": [
        exchange("Add one to this number.\n\n0", "1"),
        exchange("Price?", "2.50"),
        exchange("Tiny?", "0.00001"),
    ],
    "traces.jsonl": [
        exchange("2 + 3", "<think>Ones: 2+3=5.\n</think>\n\nThat makes 5."),
        exchange("2 + 4", "<think>Ones: 2+4=6.</think>That makes 6."),
        exchange("2 + 6", "<think>Ones: 2+6=8.</think>That makes 8."),
    ],
    "greeting-first.jsonl": [
        "<|assistant|>«Hello there.<|end|>»" + exchange("You run a farm.\n\nWhat is 2 + 3?", "That makes 5.")
    ],
    "indented.jsonl": [exchange(f"{number} + 1", f"That makes {number + 1}.") for number in range(3)],
    "text-label.jsonl": [exchange("The parcel never came.", "complaint"), exchange("Thanks, all is well.", "praise")],
    "list-of-strings.jsonl": [exchange("q", "a")],
    "faq-spreadsheet.csv": [
        exchange("When do you open?", "At 9, on weekdays."),
        exchange("Is there a café?", "Yes; it is upstairs.\nIt closes at 5."),
    ],
}
REFUSED = {
    "tool-call.jsonl": "cannot hold tool calls",
    "empty-reply.jsonl": "a reply is empty",
    "nan-output.jsonl": "a reply is empty",
    "no-question.jsonl": "a question is empty",
}


@pytest.mark.parametrize("name", READ)
def test_a_file_is_learnt_as_it_was_meant(gabctl, name):
    assert learnt(gabctl, INPUTS / name, "--chat") == READ[name]


def test_columns_of_arrows_json_type_are_decoded(gabctl):
    assert learnt(gabctl, INPUTS / "json-messages.parquet", "--chat") == [exchange("hi", "<think>hm</think>yo")]
    assert learnt(gabctl, INPUTS / "json-content.parquet", "--chat") == [exchange("hi", 'line1\nsaid "yo" é')]


@pytest.mark.parametrize("name", REFUSED)
def test_a_record_that_cannot_be_learnt_as_meant_is_bad(gabctl, name):
    message = shard(gabctl, INPUTS / name, "--chat", "--role", "tool=user", status=2).stderr
    assert f"{name}, line 1: " in message
    assert REFUSED[name] in message


def test_a_trace_is_between_real_markers_in_shards_and_apart_from_the_answer_in_eval(gabctl):
    shards = shard(gabctl, INPUTS / "traces.jsonl", "--chat", "--val-fraction", 0)
    trace = shards.vocabulary.template.trace
    assert [[number for number in row.ids if number in trace] for row in shards.train] == [list(trace)] * 3
    replies = [chat.messages[-1] for chat in read_conversations([INPUTS / "traces.jsonl"])]
    assert [reply.content.strip() for reply in replies] == ["That makes 5.", "That makes 6.", "That makes 8."]
    assert [reply.thinking.strip() for reply in replies] == ["Ones: 2+3=5.", "Ones: 2+4=6.", "Ones: 2+6=8."]


def test_replies_marked_as_bad_are_counted_in_a_warning_and_in_json(gabctl):
    result = gabctl("shard", INPUTS / "label-false.jsonl", "--chat", "-v", VOCAB, "-o", "out", "--json", "-q")
    assert result.json["records_left_out"] == 1
    assert '1 marked as bad by "label"' in result.stderr


USER, REPLY = turns(("user", "q"), ("assistant", "a"))
OTHER = {"role": "assistant", "content": "b"}
PLAIN, BRIEF, TRACED = exchange("q", "a"), exchange("s\n\nq", "a"), exchange("q", "<think>t</think>a")
SECOND = exchange("q", "b", False) + PLAIN
SHARED = turns(("human", "q"), ("gpt", "a"), role="from", content="value")
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"x": {"maximum": 2.5}}}}
CALL = {"name": "f", "arguments": {"x": 1.5}}


def reply(**fields):
    return {"messages": [USER, REPLY | fields]}


def first_reply(**fields):
    return {"messages": [USER, OTHER | fields, USER, REPLY]}


def part(text, **fields):
    return {"type": "text", "text": text, **fields}


# Every field that the formats of OpenAI, TRL, Axolotl and LLaMA-Factory document. Tools have their own tests below.
HONOURED = {
    "developer": ({"messages": [{"role": "developer", "content": "s"}, USER, REPLY]}, BRIEF),
    "system": ({"system": "s", "conversations": SHARED}, BRIEF),
    "system_prompt": ({"system_prompt": "s", "question": "q", "response": "a"}, BRIEF),
    "weight": (first_reply(weight=0), SECOND),
    "train": (first_reply(train=False), SECOND),
    "training": (first_reply(training=False), SECOND),
    "loss_weight": (first_reply(loss_weight=0.0), SECOND),
    "train of every part": (first_reply(content=[part("b", train=False)]), SECOND),
    "weight of every part": (first_reply(content=[part("b", weight=0)]), SECOND),
    "value of a part": (reply(content=[{"type": "text", "value": "a"}]), PLAIN),
    "content of a part": (reply(content=[{"type": "text", "content": "a"}]), PLAIN),
    "refusal": (reply(content=None, refusal="a"), PLAIN),
    "refusal part": (reply(content=[{"type": "refusal", "refusal": "a"}]), PLAIN),
    "thinking": (reply(thinking="t"), TRACED),
    "reasoning_content": (reply(reasoning_content=[part("t")]), TRACED),
    "reasoning part": (reply(content=[{"type": "reasoning", "value": "t"}, part("a")]), TRACED),
    "prompt of messages": ({"prompt": [USER, OTHER, USER], "completion": [REPLY]}, SECOND),
    "completion after messages": ({"messages": [USER], "completion": "a"}, PLAIN),
    "label": (first_reply() | {"label": True}, SECOND),
    "history": ({"history": [["q", "b"]], "instruction": "q", "output": "a"}, exchange("q", "b") + PLAIN),
    "input": ({"instruction": "q", "input": "i", "response": "a"}, exchange("q\n\ni", "a")),
    "context": ({"context": "c", "question": "q", "answer": "a"}, exchange("q\n\nc", "a")),
    "article": ({"article": "c", "question": "q", "answer": "a"}, exchange("q\n\nc", "a")),
    "instruction beside question": ({"instruction": "s", "question": "q", "answer": "a"}, BRIEF),
    "text as the passage": ({"question": "q", "text": "c", "answer": "a"}, exchange("q\n\nc", "a")),
    "question beside a label": ({"question": "s", "sentence": "q", "label": "a"}, BRIEF),
    "label_text": ({"text": "q", "label": 0, "label_text": "a"}, PLAIN),
    "capitals": ({"INSTRUCTION": "q", "RESPONSE": "a"}, PLAIN),
    "generation": ({"prompt": "q", "generation": "a"}, PLAIN),
    "message_1": ({"message_1": "q", "message_2": "a"}, PLAIN),
    "target": ({"input": "q", "target": "a"}, PLAIN),
    "two speakers": ({"User": "q", "Assistant": "a"}, PLAIN),
    "content that is data": (reply(content=[{"text": "a", "n": 1}]), exchange("q", '[{"text": "a", "n": 1}]')),
    "role and value": ({"conversations": turns(("user", "q"), ("model", "a"), content="value")}, PLAIN),
}
HARMLESS = {
    "name": reply(name="Ann"),
    "weight 1": reply(weight=1, train=True),
    "parallel_tool_calls": reply() | {"parallel_tool_calls": False},
    "reference_answer": reply() | {"reference_answer": "b", "answer": "b"},
    "empty fields": reply(tool_calls=[], audio=None, function_call=None) | {"tools": "[]", "images": []},
    "category": {"question": "q", "category": "c", "answer": "a", "explanation": "e", "scores": "1", "label": "maths"},
    "formatted text": {"prompt": "q", "completion": "a", "text": "Q: q A: a"},
    "token ids": reply() | {"input_ids": [1], "attention_mask": [1], "labels": [1], "completion_mask": [1]},
    "kto_tag": {"conversations": SHARED, "kto_tag": True},
    "correct": reply() | {"correct": "Yes"},
    "split": reply() | {"split": "train", "weight": 1},
    "reflection": {"system": "", "instruction": "q", "output": "a", "reflection": "r"},
}
LEFT_OUT = {
    "label": {"prompt": [USER], "completion": [OTHER], "label": False},
    "label 0": {"prompt": "q", "completion": "b", "label": 0},
    "label as text": {"question": "q", "answer": "b", "label": "FALSE"},
    "label of written text": {"text": "<|user|>q<|end|><|assistant|>b<|end|>", "label": False},
    "kto_tag": {"conversations": SHARED, "kto_tag": False},
    "weight": reply(weight=0),
    "weight of the record": reply() | {"weight": 0},
    "label -1": {"prompt": "q", "completion": "b", "label": -1},
    "correct": {"question": "q", "expected": "a", "answer": "b", "correct": False},
    "split": {"question": "q", "answer": "b", "split": "Test"},
}
PAIRS = {
    "text": {"prompt": "q", "chosen": "a", "rejected": "b"},
    "messages": {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
    "implicit": {"chosen": [USER, REPLY], "rejected": [USER, OTHER]},
    "repeated": {"prompt": "q", "chosen": [USER, REPLY], "rejected": [USER, OTHER], "messages": [USER, REPLY]},
    "alpaca": {"instruction": "q", "input": "", "chosen": "a", "rejected": "b", "output": "c"},
    "sharegpt": {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": {"from": "gpt", "value": "b"}},
    "argilla": {"instruction": "q", "chosen_response": "a", "rejected_response": "b"},
    "chosen_messages": {"chosen_messages": [USER, REPLY], "rejected_messages": [USER, OTHER]},
    "openai": {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [OTHER]},
}
EXCHANGE = {"instruction": "q", "output": "a"}
BAD = {
    "half a weight": (reply(weight=0.5), '"weight" is 0.5'),
    "half a record": (reply() | {"weight": 0.5}, '"weight" is 0.5'),
    "lettered options": ({"question": "q", "A": "x", "B": "y", "answer": "B"}, '"B" belongs in the prompt'),
    "a message alone": ({"conversation_id": 1, "role": "user", "content": "q"}, "a single message"),
    "state": ({"state": "s", "questions": {}, "labels": {}}, "no conversation was found"),
    "a scored question": ({"messages": [USER | {"train": True}, REPLY]}, "for replies only"),
    "train_detail": (reply(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "part of a message"),
    "train of one part": (reply(content=[part("a", train=False), part("b")]), "part of a message"),
    "train of the trace": (reply(reasoning_content=[part("t", train=False)]), "part of a message"),
    "channel": (reply(channel="analysis"), "channel"),
    "audio": (reply(audio={"id": "1"}), "not text"),
    **{kind: (reply(content=[{"type": kind, kind: {}}]), "not text") for kind in ("image_url", "input_audio", "file")},
    "image part": (reply(content=[{"type": "image", "text": None}]), "not text"),
    **{name: (EXCHANGE | {name: ["x"]}, f'"{name}" is not text') for name in ("image", "images", "videos", "audios")},
    **{name: (EXCHANGE | {name: ["x"]}, "in the prompt") for name in ("choices", "documents", "chat_template_kwargs")},
    **{name: (EXCHANGE | {name: "x"}, "a draft") for name in ("corrected", "revision", "critiques")},
    "label 0": (EXCHANGE | {"label": 0}, "or be a class"),
    "a key to the answer": ({"question": "q", "answer": "b", "correct": "a"}, '"correct" is a'),
    "completions": ({"prompt": "q", "completions": ["a"], "labels": [False]}, "no conversation was found"),
    "segments": ({"segments": [{"label": True, "text": "a"}]}, "no conversation was found"),
    "input_ids": ({"input_ids": [1], "attention_mask": [1], "labels": [1]}, "no conversation was found"),
    "answers": ({"prompt": "q", "answers": [{"answer": "a", "rank": 1}]}, "no conversation was found"),
    "summary": ({"article": "q", "summary": "a"}, "--prompt-field article --reply-field summary"),
    "unanswerable_question": ({"article": "c", "unanswerable_question": "q"}, "no conversation was found"),
    "prompt alone": ({"prompt": "q"}, "no conversation was found"),
    "no reply": ({"messages": [USER], "reference_answer": "a"}, "no assistant reply"),
    "no question": ({"messages": [REPLY]}, "no question"),
    "blank reply": (reply(content=" \n"), "a reply is empty"),
    "trace alone": (reply(content="<think>t</think>"), "a reply is empty"),
    "unclosed trace": (reply(content="<think>t"), "not closed"),
    "two traces": (reply(content="<think>t</think>a", thinking="u"), "differs"),
    "several answers": ({"question": "q", "answer": ["a", "b"]}, "several replies"),
    "tools": (reply() | {"tools": [TOOL]}, "cannot hold tool definitions"),
    "arguments": (reply(tool_calls=[{"name": "f", "arguments": "{"}]), '"arguments" is not valid JSON'),
    "custom call": (reply(tool_calls=[{"type": "custom", "custom": {"name": "f", "input": "x"}}]), "not a function"),
}


@pytest.mark.parametrize(("record", "expected"), HONOURED.values(), ids=HONOURED)
def test_an_honoured_field(gabctl, record, expected):
    assert learnt(gabctl, "-", "--chat", stdin=json.dumps(record)) == [expected]


@pytest.mark.parametrize("record", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_field(gabctl, record):
    assert learnt(gabctl, "-", "--chat", stdin=json.dumps(record)) == [PLAIN]


@pytest.mark.parametrize("record", LEFT_OUT.values(), ids=LEFT_OUT)
def test_a_field_that_leaves_its_record_out(gabctl, record):
    assert learnt(gabctl, "-", "--chat", stdin=json_lines([record, reply()])) == [PLAIN]


@pytest.mark.parametrize(("record", "cause"), BAD.values(), ids=BAD)
def test_a_refused_field(gabctl, record, cause):
    assert cause in shard(gabctl, "-", "--chat", stdin=json.dumps(record), status=2).stderr


@pytest.mark.parametrize("record", PAIRS.values(), ids=PAIRS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_preference_pair_is_refused_with_advice_that_works(gabctl, record, name):
    Path("a.jsonl").write_text(json.dumps(record))
    pq.write_table(pa.Table.from_pylist([record]), "a.parquet")
    message = shard(gabctl, name, "--chat", status=2).stderr
    assert "preference pair" in message
    better = message.partition('--reply-field "')[2].partition('"')[0]
    assert learnt(gabctl, name, "--chat", "--reply-field", better) == [PLAIN]


def test_rows_of_a_test_split_are_scored_but_never_trained_on(gabctl):
    Path("a.csv").write_text("text,split\none,train\ntwo,test\n")
    assert learnt(gabctl, "a.csv") == ["one"]
    assert gabctl("train-bpe", "a.csv", "--chars", "--json").json["records_left_out"] == 1
    assert len(list(read_documents(["a.csv"], VOCABULARY))) == 2


def test_fields_that_are_not_read_are_named(gabctl):
    Path("a.csv").write_text("id,instruction,input,code,output\n1,q,i,x = 1,a\n")
    message = gabctl("shard", "a.csv", "--chat", "-v", VOCAB, "-o", "out").stderr
    assert "In a.csv, the question is instruction + input and the reply output. Not read: code." in message
    Path("a.csv").write_text("Fault,System,Team\nq,SAP,a\n")
    flags = "--prompt-field", "Fault", "--reply-field", "Team", "--force"
    assert "the system message System" in gabctl("shard", "a.csv", "--chat", *flags, "-v", VOCAB, "-o", "out").stderr


@pytest.mark.parametrize(
    "whole",
    [
        {"question": {"0": "q", "1": "r"}, "answer": {"0": "a", "1": "b"}},
        {"columns": ["question", "answer"], "index": [0, 1], "data": [["q", "a"], ["r", "b"]]},
        {"version": 1, "data": [{"question": "q", "answer": "a"}, {"question": "r", "answer": "b"}]},
        {"conversations": [reply(), {"messages": turns(("user", "r"), ("assistant", "b"))}]},
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_file_may_be_one_object_that_holds_the_records(gabctl, whole, indent):
    Path("a.json").write_text(json.dumps(whole, indent=indent) + "\n")
    assert learnt(gabctl, "a.json", "--chat") == [PLAIN, exchange("r", "b")]


def test_naming_the_fields_overrides_a_refusal(gabctl):
    record = json.dumps(EXCHANGE | {"input": "i", "image": "logo.png", "corrected": "b"})
    flags = "--prompt-field", "Instruction", "--reply-field", "corrected"
    assert learnt(gabctl, "-", "--chat", *flags, stdin=record) == [exchange("q\n\ni", "b")]
    joined = learnt(gabctl, "-", "--chat", "--prompt-field", "image", *flags, stdin=record)
    assert joined == [exchange("logo.png\n\nq", "b")]
    assert "Add --chat" in shard(gabctl, "-", *flags, stdin=record, status=2).stderr


@pytest.mark.parametrize("written", ["1e5", "-0.10", "true", '{"total": 2.50, "to": "Zoë"}', '["a", "b"]', "1" * 30])
@pytest.mark.parametrize("other", ["0", "NaN"])
def test_a_reply_that_is_not_a_string_stays_as_written(gabctl, written, other):
    record = f'{{"text": "q", "label": {written}, "other": {other}}}'
    assert learnt(gabctl, "-", "--chat", stdin=record) == [exchange("q", written)]


def openai_tools(wrap=lambda value: value):
    call = {"id": "c1", "type": "function", "function": CALL | {"arguments": wrap(CALL["arguments"])}}
    result = {"role": "tool", "tool_call_id": "c1", "name": "f", "content": "7"}
    return {
        "messages": [USER, {"role": "assistant", "tool_calls": [call]}, result, REPLY],
        "tools": [{"type": "function", "function": TOOL | {"parameters": wrap(TOOL["parameters"])}}],
    }


TOOL_FORMS = {
    "objects": openai_tools(),
    "strings": openai_tools(json.dumps),
    "functions": {
        "messages": [USER, REPLY | {"content": None, "function_call": CALL}, {"role": "function", "content": 7}, REPLY],
        "functions": [TOOL],
    },
    "sharegpt": {
        "conversations": turns(("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "7"), ("gpt", "a")),
        "tools": json.dumps([TOOL]),
    },
    "parts": {
        "messages": [
            *turns(
                ("user", "q"),
                ("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]),
                ("ipython", [part("7")]),
            ),
            REPLY,
        ],
        "tools": [json.dumps(TOOL)],
    },
}


@pytest.mark.parametrize("name", TOOL_FORMS)
def test_tools_are_kept_however_they_are_written(tmp_path, name):
    (tmp_path / "a.jsonl").write_text(json.dumps(TOOL_FORMS[name]))
    (chat,) = read_conversations([tmp_path / "a.jsonl"])
    call, tool = ("c1", "f") if name in ("objects", "strings") else (None, None)
    assert list(chat.tools) == [{"type": "function", "function": TOOL}]
    assert [(message.role, message.content) for message in chat.messages] == [
        *[("user", "q"), ("assistant", ""), ("tool", "7"), ("assistant", "a")]
    ]
    assert list(chat.messages[1].tool_calls) == [ToolCall("f", {"x": 1.5}, call)]
    assert chat.messages[2] == Message("tool", "7", tool_call_id=call, name=tool)


def test_one_tools_arguments_do_not_gain_anothers_keys_in_parquet(tmp_path):
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"y": "z"}}]
    records = [{"messages": [USER, REPLY | {"tool_calls": [call]}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    read = [chat.messages[1].tool_calls[0].arguments for chat in read_conversations([tmp_path / "a.parquet"])]
    assert read == [{"x": 1}, {"y": "z"}]


def test_what_datasets_stores_as_json_or_as_a_class_is_read_back(gabctl):
    import datasets

    contents = ['Say "é"\n', '{"a":1}', "[1, 2]", "2.50", [part("a")]]
    features = datasets.Features({"messages": [{"role": datasets.Value("string"), "content": datasets.Json()}]})
    datasets.Dataset.from_list([reply(content=one) for one in contents], features).to_parquet("a.parquet")
    assert learnt(gabctl, "a.parquet", "--chat") == [exchange("q", one) for one in [*contents[:-1], "a"]]
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "a"])})
    datasets.Dataset.from_dict({"text": ["q", "q"], "label": [1, -1]}, features).to_parquet("b.parquet")
    assert learnt(gabctl, "b.parquet", "--chat", "--skip-bad") == [PLAIN]


@pytest.mark.parametrize(
    ("column", "written"),
    [
        (pa.array([0.00001]), "0.00001"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([Decimal("2.50")]), "2.50"),
        (pa.array([datetime.date(2024, 3, 1)]), "2024-03-01"),
    ],
)
def test_typed_columns_are_written_plainly(gabctl, column, written):
    pq.write_table(pa.table({"question": ["q"], "input": [float("nan")], "answer": column}), "a.parquet")
    assert learnt(gabctl, "a.parquet", "--chat") == [exchange("q", written)]


@pytest.mark.parametrize(
    "content",
    ['{"prompt": "q"}', '{"text": "q"}', '"q"', json.dumps({"messages": [USER]}), "Question,Answer\nq,", "Frage\nq"],
)
def test_questions_may_lack_their_replies_when_none_are_wanted(tmp_path, content):
    path = tmp_path / ("a.jsonl" if '"' in content else "a.csv")
    path.write_text(content)
    assert [list(chat.messages) for chat in read_conversations([path], Reading(replies=False))] == [
        [Message("user", "q")]
    ]
