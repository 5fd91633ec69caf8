"""`response_format`, on a model that writes nonsense."""

import json
import time
from typing import Literal

import openai
import pydantic
import pytest

from tests.infer.test_constraints import chained
from tests.serve.test_api import joined

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


class Part(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    spare: bool | None


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(ge=1, le=9)
    parts: list[Part] = pydantic.Field(min_length=1, max_length=1)


def holding(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_clients_parse_gives_objects_whole_and_streamed(chaotic):
    ask = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "response_format": Order, "seed": 1}
    choices = chaotic.client.chat.completions.parse(**ask, n=4, reasoning_effort="none").choices
    assert [type(choice.message.parsed) for choice in choices] == [Order] * 4
    with chaotic.client.chat.completions.stream(**ask, reasoning_effort="none") as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choices[0].message.parsed


def test_a_json_object_parses_even_if_the_limit_ends_it(chaotic):
    choices = chaotic.chat(response_format={"type": "json_object"}, n=8, max_tokens=20, seed=1).choices
    assert all(isinstance(json.loads(choice.message.content), dict) for choice in choices)
    assert "length" in {choice.finish_reason for choice in choices}


def test_a_schema_binds_the_answer_after_a_trace_and_a_plain_completion(polite):
    chunks = list(polite.chat(response_format=holding(SCHEMA), reasoning_effort="low", stream=True))
    assert joined(chunks, "reasoning_content") == "Let me see."
    text = polite.complete("A", max_tokens=99, extra_body={"response_format": holding(SCHEMA)}).choices[0].text
    assert {json.loads(text)["n"], json.loads(joined(chunks, "content"))["n"]} <= {1, 2}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"enum": [f"choice {n}" for n in range(40_000)]}, "too large"),
        (chained(100), "references"),
    ],
    ids=["keyword", "reference", "size", "chain"],
)
def test_a_schema_that_cannot_be_enforced_gets_a_quick_400_with_the_cause(polite, schema, cause):
    began = time.monotonic()
    with pytest.raises(openai.BadRequestError, match=cause) as refused:
        polite.chat(response_format=holding(schema), stream=True)
    assert refused.value.param == "response_format" and time.monotonic() - began < 10


def test_a_grammar_that_fails_during_a_reply_is_an_error_and_the_server_goes_on(polite):
    for stream in False, True:
        with pytest.raises(openai.APIError, match="could not be held"):
            list(polite.chat(response_format=holding({"$ref": "#"}), reasoning_effort="none", stream=stream))
    assert polite.chat().choices[0].finish_reason == "stop"


def test_what_would_break_the_json_is_refused(polite):
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "{"}]
    for param, value in ("stop", "}"), ("messages", begun):
        with pytest.raises(openai.BadRequestError) as refused:
            polite.chat(response_format=holding(SCHEMA), extra_body={param: value})
        assert refused.value.param == param
