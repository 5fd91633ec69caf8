"""A published model's tools, through OpenAI's own client."""

import json

from tests.serve.conftest import serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


def test_granite_calls_a_tool_and_answers_from_its_result(real_model):
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    ask = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0, "max_tokens": 40, "timeout": 300}
    with serving(real_model("ibm-granite/granite-3.1-1b-a400m-instruct"), "--dtype", "bf16", "--threads", 1) as server:
        assert server.client.models.list().data[0].id == "granite-3.1-1b-a400m-instruct"
        choice = server.chat(messages, **ask).choices[0]
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        assert choice.finish_reason == "tool_calls"
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow, 17 degrees below 0."}]
        answer = server.chat(messages, **ask).choices[0].message
        assert "17" in answer.content and not answer.tool_calls
