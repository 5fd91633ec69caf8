"""The API, through OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from gabctl.data import open_shards
from gabctl.formats import load_model
from gabctl.infer.saved import load_chat
from tests.conftest import FIXTURES
from tests.infer import models
from tests.infer.models import ANSWER, ANSWER_TEXT, TRACE_TEXT
from tests.serve.conftest import CONTEXT, serving

TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}


def joined(chunks, field, index=0):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def cached(server, messages, **more):
    return server.chat(messages, max_tokens=1, **more).usage.prompt_tokens_details.cached_tokens


def test_the_model_is_listed_without_its_path(polite):
    assert [model.id for model in polite.client.models.list()] == ["polite"]
    assert polite.client.models.retrieve("polite").max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError):
        polite.client.models.retrieve("other")
    assert json.loads(polite.fetch("/health")[1])["status"] == "ok"


def test_a_chat_has_its_answer_trace_usage_and_finish_reason(polite):
    plain, thought = polite.chat(), polite.chat(reasoning_effort="low")
    assert (plain.choices[0].message.content, plain.choices[0].message.reasoning_content) == (ANSWER_TEXT, None)
    assert (thought.choices[0].message.content, thought.choices[0].message.reasoning_content) == (
        ANSWER_TEXT,
        TRACE_TEXT,
    )
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens) == (5, len(ANSWER))
    assert (plain.object, plain.choices[0].finish_reason) == ("chat.completion", "stop")
    short = polite.chat(max_completion_tokens=2).choices[0]
    assert (short.message.content, short.finish_reason) == ("Hello th", "length")


def test_a_stream_holds_whole_characters_and_ends_with_usage(polite):
    chunks = list(polite.chat(stream=True, n=2, reasoning_effort="low", stream_options={"include_usage": True}))
    for index in 0, 1:
        assert (joined(chunks, "content", index), joined(chunks, "reasoning_content", index)) == (
            ANSWER_TEXT,
            TRACE_TEXT,
        )
    assert chunks[0].choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason] == [
        "stop"
    ] * 2
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 20)
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    assert polite.fetch("/v1/chat/completions", body)[1].endswith(b"\n\ndata: [DONE]\n\n")


def test_no_part_of_a_stop_string_is_streamed(polite):
    chunks = list(polite.chat(stream=True, stop=[" there 🙂"], logprobs=True))
    assert joined(chunks, "content") == "Hello"
    assert [entry.token for c in chunks if c.choices[0].logprobs for entry in c.choices[0].logprobs.content] == [
        "Hello"
    ]
    assert "".join(c.choices[0].text for c in polite.complete("<|assistant|>", stream=True, stop="ere")) == "Hello th"


def test_what_chat_apps_send_unasked_gets_a_plain_answer(polite):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": "How can I help?", "tool_calls": None},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "visitor"},
    ]
    habits = {"tools": [TOOL], "tool_choice": "auto", "max_tokens": 128_000, "user": "u", "stop": None, "top_p": 1}
    more = {"keep_alive": "5m", "top_k": -1, "response_format": {"type": "text"}}
    assert polite.chat(messages, **habits, extra_body=more).choices[0].message.content == ANSWER_TEXT


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "now"}}),
        ("function_call", {"name": "now"}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "grammar"}),
        ("modalities", ["text", "audio"]),
        ("web_search_options", {}),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
        ("messages", [{"role": "function", "content": "noon"}]),
        ("messages", [{"role": "king", "content": "Hi"}]),
        ("messages", [{"role": "user"}]),
        ("messages", []),
        ("temperature", -1),
        ("top_p", 2),
        ("n", 0),
        ("max_tokens", 0),
        ("top_logprobs", 3),
        ("logit_bias", {"99999": 1}),
        ("stop", ["x"] * 100),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused(polite, param, value):
    with pytest.raises(openai.BadRequestError) as refused:
        polite.chat(stream=True, extra_body={param: value})
    assert (refused.value.type, refused.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize("prompt", [[], [[]], [99999], [-1], [1, "a"], [1] * CONTEXT, ["a"] * 129])
def test_a_prompt_that_cannot_be_read_is_refused(polite, prompt):
    with pytest.raises(openai.BadRequestError):
        polite.complete(prompt)


def test_a_last_assistant_message_is_continued(polite):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Oh, th"}]
    assert polite.chat(messages).choices[0].message.content == ANSWER_TEXT.removeprefix("Hello th")


def test_old_turns_give_way_and_an_oversize_message_is_refused(chaotic):
    system, last = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}
    old = [{"role": "user", "content": "word " * 200}, {"role": "assistant", "content": "Yes."}]
    long, short = (chaotic.chat([system, *turns, last], temperature=0, max_tokens=9) for turns in (old, []))
    assert (long.choices, long.dropped_messages) == (short.choices, 2)
    with pytest.raises(openai.BadRequestError) as refused:
        chaotic.chat("word " * 200)
    assert refused.value.code == "context_length_exceeded"


def test_serve_and_chat_give_the_same_text_and_markers_in_messages_stay_text(chaotic, gabctl):
    flags = "--seed", 4, "--max-tokens", 12, "--min-p", 0.1, "--repetition-penalty", 1.5, "--json"
    expected = gabctl("chat", "-m", chaotic.model, *flags, stdin="a<|end|>").json["text"]
    answer = chaotic.chat("a<|end|>", seed=4, max_tokens=12, extra_body={"min_p": 0.1, "repetition_penalty": 1.5})
    assert answer.choices[0].message.content == expected and answer.usage.prompt_tokens > 5


def test_samples_differ_unless_they_share_a_seed(chaotic):
    def sample(seed):
        return tuple(choice.message.content for choice in chaotic.chat(max_tokens=20, n=2, seed=seed).choices)

    with ThreadPoolExecutor(4) as pool:
        seeded, again, *unseeded = pool.map(sample, [1, 1, None, None])
    assert seeded == again and len({*seeded, *unseeded[0], *unseeded[1]}) == 6


def test_a_later_turn_reuses_the_cached_prefix(chaotic):
    messages = [{"role": "user", "content": "Tell me of the king and of the river, if you would."}]
    first = chaotic.chat(messages, max_tokens=2)
    turns = [{"role": "assistant", "content": text} for text in ("A guess.", first.choices[0].message.content)]
    guessed, second, again = (cached(chaotic, [*messages, turns[n], *messages]) for n in (0, 1, 1))
    assert second >= first.usage.prompt_tokens and guessed == again == 0


def test_a_caller_who_foresees_how_a_chat_opens_cannot_follow_the_rest(chaotic):
    opening = {"role": "user", "content": "Good morning to you, and to the king."}
    choices = chaotic.chat([opening], max_tokens=4, n=2, seed=1).choices
    first, second = ([opening, {"role": "assistant", "content": one.message.content}] for one in choices)
    assert first != second and cached(chaotic, [*first, {"role": "user", "content": "The word is swordfish."}])
    assert cached(chaotic, [*second, opening]) == 0


@pytest.mark.parametrize("field", ["user", "prompt_cache_key", "safety_identifier"])
def test_a_prefix_is_reused_only_for_the_caller_that_sent_it(chaotic, field):
    secret, callers = "The word that opens the gate is swordfish.", [{field: "a"}, {field: "b"}, {}, {}, {field: "a"}]
    assert [cached(chaotic, secret, **caller) > 0 for caller in callers] == [False] * 4 + [True]
    usages = [chaotic.complete(secret, max_tokens=1, extra_body=caller).usage for caller in callers]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False] * 4 + [True]


def test_with_thinking_off_no_trace_starts_even_in_a_model_that_always_thinks(tmp_path):
    chain = ["<|assistant|>", "<think>", b"Hm", "</think>", b"Yes", "<|end|>"]
    with serving(models.scripted(tmp_path / "m.safetensors", [chain])) as server:
        assert server.chat().choices[0].message.reasoning_content == "Hm"
        for off in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"think_budget": 0},
        ):
            for choice in server.chat(n=20, max_tokens=8, seed=1, extra_body=off).choices:
                assert choice.message.reasoning_content is None and "think>" not in choice.message.content


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_an_earlier_replys_trace_is_read(chaotic, field):
    def answer(**reply):
        question = {"role": "user", "content": "Hi"}
        found = chaotic.chat([question, {"role": "assistant", **reply}, question], temperature=0, max_tokens=6)
        return found.choices, found.usage.prompt_tokens

    assert answer(content="Yes", **{field: "Hm"}) == answer(content="<think>Hm</think>Yes") != answer(content="Yes")


def test_the_settings_of_llama_cpp_mean_the_same_here(chaotic):
    def text(**fields):
        return chaotic.chat(max_tokens=30, extra_body=fields).choices[0].message.content

    assert text(seed=-1) != text(seed=-1)
    penalised = text(temperature=0, repeat_penalty=5)
    assert penalised == text(temperature=0, repetition_penalty=5) != text(temperature=0)


def test_a_lone_surrogate_is_named(polite):
    def post(text):
        body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
        return polite.client.post("/chat/completions", content=body, cast_to=object)

    for text, half in ("🙂 \ud83d", "ud83d"), ("\ude42 b", "ude42"), ("\ud83d\n", "ud83d"):
        with pytest.raises(openai.BadRequestError, match=rf"lone surrogate, \\+{half}"):
            post(text)
    assert post("🙂 \\ud83d")["choices"]


def test_the_responses_api_says_what_to_call_instead(polite):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions instead"):
        polite.client.responses.create(model="any", input="Hi")


def test_a_chat_that_opens_with_a_greeting_has_the_ids_of_training(chaotic, gabctl):
    path = FIXTURES.parent / "data" / "inputs" / "greeting-first.jsonl"
    *messages, _ = json.loads(path.read_text())["messages"]
    gabctl("shard", path, "--chat", "-v", chaotic.model, "-o", "shards")
    ((ids, scored),) = open_shards("shards").train
    prompt = ids[: np.flatnonzero(~scored)[-1] + 1].tolist()
    model = load_model(chaotic.model)
    expected = model.vocabulary.decode(models.uncached(model, prompt, 8)).decode(errors="replace")

    served = chaotic.chat(messages, temperature=0, max_tokens=8)
    assert (served.choices[0].message.content, served.usage.prompt_tokens) == (expected, len(prompt))
    loaded = load_chat(path, model.vocabulary, CONTEXT)  # as the terminal's /load does
    loaded.ask(loaded.undo())
    assert loaded.prompt(8).ids == prompt


def test_biases_and_penalties_move_the_choice(chaotic):
    ask = {"temperature": 0, "max_tokens": 60, "logit_bias": {"65": 100}}
    assert chaotic.complete("B", **ask).choices[0].text == "A" * 60
    assert chaotic.complete("B", **ask, frequency_penalty=2).choices[0].text.count("A") in range(40, 56)


def test_log_probabilities_are_the_models_own(chaotic):
    model = load_model(chaotic.model)
    prompts = [model.vocabulary.encode(text).tolist() for text in ("Where is the king?", "He sleeps.")]
    ask = {"echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 3}
    for prompt, choice in zip(prompts, chaotic.complete(prompts, **ask).choices, strict=True):
        ids = prompt + models.uncached(model, prompt, 3)
        expected, found = models.log_softmax(model, ids)[:-1], choice.logprobs
        assert found.token_logprobs[0] is None and choice.text == model.vocabulary.decode(ids).decode(errors="replace")
        np.testing.assert_allclose(found.token_logprobs[1:], expected[range(len(ids) - 1), ids[1:]], atol=1e-4)
        np.testing.assert_allclose([max(top.values()) for top in found.top_logprobs[1:]], expected.max(-1), atol=1e-4)
        assert all(choice.text.startswith(found.tokens[n], found.text_offset[n]) for n in range(len(prompt)))
    streamed = [chunk.choices[0].logprobs for chunk in chaotic.complete(prompts[1], **ask, stream=True)]
    assert [token for part in streamed if part for token in part.tokens] == found.tokens
    assert chaotic.complete(prompts[1], **ask | {"max_tokens": 0}).choices[0].logprobs.tokens == found.tokens[:-3]

    prompt = model.vocabulary.encode("<|user|>Hi<|end|><|assistant|>").tolist()
    entry = chaotic.chat(max_tokens=1, temperature=0, logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
    best = np.sort(models.log_softmax(model, prompt)[-1])[::-1]
    np.testing.assert_allclose(
        [entry.logprob, *(top.logprob for top in entry.top_logprobs)], best[[0, 0, 1, 2]], atol=1e-4
    )


def test_an_echo_has_an_entry_for_its_one_token_even_if_that_ends_the_text(polite):
    """lm-evaluation-harness drops the last entry unseen."""
    ids = load_model(polite.model).vocabulary.tokens.index(ANSWER[-1])
    assert polite.complete([ids], echo=True, logprobs=1, max_tokens=1).choices[0].logprobs.tokens[1:] == ["<|end|>"]


def test_a_model_without_markers_completes_through_the_definitions_but_does_not_chat():
    expected = json.loads((FIXTURES / "tiny-wikigpt" / "expected.json").read_text())
    with serving(FIXTURES / "tiny-wikigpt", environment={"GABCTL_OPS": "mlx"}) as server:
        text = server.complete(expected["text"], temperature=0).choices[0].text
        assert json.loads(server.fetch("/tokenize", {"prompt": text})[1]) == {"tokens": expected["greedy"]}
        assert json.loads(server.fetch("/detokenize", {"tokens": expected["greedy"]})[1]) == {"prompt": text}
        with pytest.raises(openai.BadRequestError, match="/v1/completions"):
            server.chat()
