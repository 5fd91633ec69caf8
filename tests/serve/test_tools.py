"""Tools, through OpenAI's own client."""

import json
from contextlib import chdir

import numpy as np
import openai
import pytest

from gabctl.cli import app
from gabctl.formats import StoredModel, write_safetensors
from gabctl.model import initial_weights
from gabctl.model.families import preset
from gabctl.tokenizer import read_tokenizer_folder
from tests.infer.schemas import INTEGER, record, text
from tests.serve.conftest import serving
from tests.serve.test_formats import SCHEMA, holding
from tests.tokenizer.test_calls import STYLES, write_style


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool("count", what={"enum": ["ships", "storms"]}), tool("count_all")]
SHIPS, STORMS, ALL = ("count", {"what": "ships"}), ("count", {"what": "storms"}), ("count_all", {})


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def lesson(question, said, *calls):
    written = [
        {"type": "function", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls
    ]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": said, "tool_calls": written}]
    results = [{"role": "tool", "content": "365"}] * len(calls) + [{"role": "assistant", "content": "That makes 365."}]
    return {"messages": messages + results * bool(calls), "tools": TOOLS}


@pytest.fixture(scope="module", params=STYLES)
def tuned(request, tmp_path_factory):
    """A tiny model that has learnt a few conversations with tools by heart."""
    folder, several = tmp_path_factory.mktemp("tools"), request.param != "bare"
    vocabulary = read_tokenizer_folder(write_style(folder, request.param))
    config = preset("llama", vocab=vocabulary.size, dim=64, layers=2, heads=4, kv_heads=4, hidden=64, context=256)
    weights = {name: np.asarray(weight) for name, weight in initial_weights(config, seed=0).items()}
    write_safetensors(folder / "base.safetensors", StoredModel(config, weights, vocabulary))
    lessons = [lesson("ships", "", SHIPS), lesson("keeper", "The world!"), lesson("What", '{"n": 2}')]
    lessons += [lesson("Who", '{"name": "keeper", "n": 2}')]
    lessons += [lesson("storms", "The keeper", STORMS, ALL)] * several
    (folder / "chats.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in lessons))
    recipe = "data.val_fraction=0", "train.steps=80", "train.tokens_per_step=512", "optimizer.lr=5e-3", "lora.rank=0"
    flags = ["--threads", "1", *(flag for setting in recipe for flag in ("--set", setting))]
    with chdir(folder):
        assert app.run(["finetune", "--from", "base.safetensors", "--data", "chats.jsonl", "-o", "run", *flags]) == 0
    with serving(folder / "run", "--temperature", 0) as server:
        server.several = several
        yield server


def test_a_tuned_model_calls_a_tool_and_answers_from_its_result(tuned):
    messages = [{"role": "user", "content": "ships"}]
    choice = tuned.chat(messages, tools=TOOLS).choices[0]
    assert (calls_of(choice), choice.message.content, choice.finish_reason) == ([SHIPS], None, "tool_calls")
    messages += [choice.message, {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "365"}]
    answer = tuned.chat(messages, tools=TOOLS, stop="\n\n")
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("That makes 365.", "stop")
    assert answer.choices[0].message.tool_calls is None and answer.usage.prompt_tokens_details.cached_tokens


def test_calls_are_streamed_and_may_be_several_after_text(tuned):
    question, expected = ("storms", [STORMS, ALL]) if tuned.several else ("ships", [SHIPS])
    ask = {"model": "any", "messages": [{"role": "user", "content": question}], "tools": TOOLS}
    with tuned.client.chat.completions.stream(**ask) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        choice = stream.get_final_completion().choices[0]
    assert (calls_of(choice), choice.finish_reason) == (expected, "tool_calls") and len(deltas) > 4
    assert choice.message.content == "The keeper" * tuned.several
    assert len({call.id for call in choice.message.tool_calls}) == len(expected)
    assert calls_of(tuned.chat(question, tools=TOOLS, parallel_tool_calls=False).choices[0]) == expected[:1]


def test_tool_choice_is_obeyed(tuned):
    def calls(question, choice):
        return calls_of(tuned.chat(question, tools=TOOLS, tool_choice=choice, max_tokens=80).choices[0])

    assert calls("keeper", "auto") == calls("ships", "none") == []
    assert calls("keeper", "required")[0] in (SHIPS, STORMS, ALL)
    assert calls("ships", named("count_all")) == [ALL]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("count_all")]}}
    assert calls("keeper", allowed) == [] and calls("ships", allowed)[0] == ALL


def test_with_a_response_format_a_reply_is_calls_or_that_json(tuned):
    called, answered = (tuned.chat(one, tools=TOOLS, response_format=holding(SCHEMA)) for one in ("ships", "What"))
    assert (calls_of(called.choices[0]), answered.choices[0].message.content) == ([SHIPS], '{"n": 2}')
    like_a_call = holding(record(name=text(), n=INTEGER))
    called, answered = (tuned.chat(one, tools=TOOLS, response_format=like_a_call) for one in ("ships", "Who"))
    assert calls_of(called.choices[0]) == [SHIPS]
    assert answered.choices[0].message.content == '{"name": "keeper", "n": 2}'


def test_a_call_that_is_cut_short_says_so(tuned):
    assert tuned.chat("ships", tools=TOOLS, stop="ships").choices[0].finish_reason == "length"


def test_a_call_that_the_model_chose_to_make_is_never_completed_for_it(tuned):
    wanted = tuned.chat("ships", tools=TOOLS).usage.completion_tokens
    choices = [tuned.chat("ships", tools=TOOLS, max_tokens=limit).choices[0] for limit in range(wanted // 2, wanted)]
    calls = [call.function for choice in choices for call in choice.message.tool_calls or ()]
    assert calls and all(call.name == "count" and json.dumps(SHIPS[1]).startswith(call.arguments) for call in calls)
    assert {choice.finish_reason for choice in choices} == {"length"}


def test_a_schema_that_cannot_be_enforced_is_refused_only_where_that_is_demanded(tuned):
    odd = tool("count", what={"type": "array", "uniqueItems": True})
    assert calls_of(tuned.chat("ships", tools=[odd, TOOLS[1]]).choices[0]) == [SHIPS]
    strict = odd | {"function": odd["function"] | {"strict": True}}
    for demand in {"tools": [odd], "tool_choice": "required"}, {"tools": [strict]}:
        with pytest.raises(openai.BadRequestError, match=r"parameters of count.*uniqueItems"):
            tuned.chat("ships", **demand)


def test_a_forced_call_works_on_a_model_without_tools_and_its_result_is_read(chaotic):
    messages = [{"role": "user", "content": "Hi"}]
    choices = chaotic.chat(messages, tools=TOOLS, tool_choice="required", n=8, seed=1).choices
    assert all(calls_of(one) in ([SHIPS], [STORMS], [ALL]) and one.finish_reason == "tool_calls" for one in choices)
    choice = chaotic.chat(messages, tools=TOOLS, tool_choice=named("count"), reasoning_effort="low").choices[0]
    assert calls_of(choice) in ([SHIPS], [STORMS])

    def answer(result):
        told = [*messages, choices[0].message, {"role": "tool", "tool_call_id": "1", "content": result}]
        return chaotic.chat(told, tools=TOOLS, temperature=0, max_tokens=12).choices[0].message

    assert answer("365").content != answer("none at all").content and answer("365").tool_calls is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool('a "b"')], "tool_choice": "required"}, "tools"),
        ({"tools": TOOLS, "tool_choice": "required", "stop": "}"}, "stop"),
    ],
)
def test_a_call_that_cannot_be_forced_is_refused(polite, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        polite.chat(extra_body=fields)
    assert refused.value.param == param
