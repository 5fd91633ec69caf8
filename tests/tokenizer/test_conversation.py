"""Prompts, replies and saved chats, with every kind of template."""

import json

import pytest

from gabctl.formats import load_model
from gabctl.infer.conversation import Conversation
from gabctl.infer.engine import Engine
from gabctl.infer.reply import Reply
from gabctl.infer.saved import load_chat, save_chat
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Chat, Message, read_tokenizer_folder, read_vocabulary
from tests.conftest import FIXTURES
from tests.tokenizer.open_models import KINDS, write_tokenizer

ALL = ["gab", *KINDS]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    opened = {kind: read_tokenizer_folder(write_tokenizer(tmp_path_factory.mktemp(kind), kind)) for kind in KINDS}
    return opened | {"gab": read_vocabulary(FIXTURES / "shakespeare-1000.vocab.json")}


def play(vocabulary, prompt, ids, **settings):
    """The reply of a model that would write these ids."""
    reply, script = Reply(vocabulary, prompt, Settings(max_tokens=99, **settings), chat=True), iter(ids)
    while not reply.finish:
        reply.accept(next(script) if reply.forced is None else reply.forced)
    return reply


def taught(vocabulary, *messages):
    """The scored ids of the last message."""
    earlier = [Message(one.role, one.content, one.thinking, scored=False) for one in messages[:-1]]
    ids, scored = vocabulary.template.encode(Chat([*earlier, messages[-1]]))
    return ids[scored].tolist()


def spelt(vocabulary, text):
    return vocabulary.encode_utf8(text.encode(), continues=True).tolist()


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("answer", [("é 你好, <b>", "Привет."), ("The keeper\n  counted", None), ("<thin air", None)])
def test_a_model_that_writes_what_it_was_taught_gives_that_message_back(vocabularies, kind, answer, tmp_path):
    vocabulary, message = vocabularies[kind], Message("assistant", *answer)
    conversation = Conversation(vocabulary, 512)
    conversation.ask("Who?")
    reply = play(vocabulary, conversation.prompt(99).ids, taught(vocabulary, *conversation.turns, message))
    assert (reply.text, reply.thinking or None, reply.finish) == (*answer, "stop")

    conversation.record(reply)
    conversation.ask("And?")
    expected = vocabulary.template.prompt(
        Chat([Message("user", "Who?"), message, Message("user", "And?")], (), conversation.date)
    )
    save_chat(tmp_path / "chat.jsonl", conversation)
    assert conversation.prompt(99).ids == load_chat(tmp_path / "chat.jsonl", vocabulary, 512).prompt(99).ids == expected


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_a_loaded_reply_keeps_its_trace_and_its_weight_when_it_is_saved_again(vocabularies, field, tmp_path):
    reply = {"role": "assistant", "content": "Yes", field: "Hm", "weight": 0}
    (path := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [reply]}))
    save_chat(path, load_chat(path, vocabularies["gab"], 512))
    assert load_chat(path, vocabularies["gab"], 512).turns == [Message("assistant", "Yes", "Hm", scored=False)]


@pytest.mark.parametrize("kind", ALL)
def test_a_trace_is_closed_at_its_budget(vocabularies, kind):
    vocabulary = vocabularies[kind]
    opening, letter = spelt(vocabulary, "<think>"), spelt(vocabulary, "a")
    script = [*opening, *letter * 5, min(vocabulary.template.stop_ids)]
    prompt = vocabulary.template.prompt(Chat([Message("user", "Who?")]))
    reply = play(vocabulary, prompt, script, think_budget=len(opening) + 3)
    assert (reply.thinking, reply.text) == ("aaa", "aa")


@pytest.mark.parametrize("kind", ALL)
def test_a_reply_goes_on_from_a_last_turn_of_its_own(vocabularies, kind):
    vocabulary = vocabularies[kind]
    prompt = Conversation(vocabulary, 512, [Message("user", "Who?"), Message("assistant", "The")]).prompt(99).ids
    assert vocabulary.decode(prompt).endswith(b"The")
    for stop in vocabulary.template.stop_ids:
        assert play(vocabulary, prompt, [*spelt(vocabulary, " keeper"), stop]).text == " keeper"


def test_the_cache_is_right_when_a_template_rewrites_an_earlier_turn(vocabularies):
    vocabulary, transformer = vocabularies["thinking"], load_model(FIXTURES / "tiny-moe").transformer
    engine, settings = Engine(transformer, vocabulary), Settings(temperature=0, max_tokens=4)
    conversation = Conversation(vocabulary, engine.context)
    for question in ("The", "ships"):
        conversation.ask(question)
        prompt = conversation.prompt(4, think=False).ids  # it ends in an empty trace, which the next prompt lacks
        reply, fresh = (Reply(vocabulary, prompt, settings, chat=True) for _ in range(2))
        list(engine.stream(reply))
        list(Engine(transformer, vocabulary).stream(fresh))
        assert reply.tokens == fresh.tokens
        conversation.record(reply)
    assert vocabulary.decode(prompt[: reply.cached]) == b"<|im_start|>user\nThe<|im_end|>\n<|im_start|>assistant\n"


def test_a_template_may_open_the_trace_itself(vocabularies):
    vocabulary = vocabularies["thinking"]
    prompt = spelt(vocabulary, "<|im_start|>assistant\n<think>\n")
    reply = play(vocabulary, prompt, spelt(vocabulary, "hm\n</think>\n\nYes<|im_end|>"))
    assert (reply.thinking, reply.text) == ("hm", "Yes")


def test_a_chat_that_opens_with_a_greeting_is_prompted_as_it_was_trained(vocabularies):
    vocabulary = vocabularies["gab"]
    said = [("system", "You run a farm."), ("assistant", "Hello."), ("user", "2 + 3?"), ("assistant", "5.")]
    messages = [Message(*one) for one in said]
    ids = vocabulary.template.encode(Chat(messages))[0].tolist()
    prompt = Conversation(vocabulary, 512, messages[:-1]).prompt(99).ids
    assert prompt + taught(vocabulary, *messages) == ids
    assert vocabulary.decode(prompt).startswith(b"<|assistant|>Hello.<|end|><|user|>You run a farm.\n\n2 + 3?")


@pytest.mark.parametrize("kind", ["gab", "dated"])
@pytest.mark.parametrize("context", [120, 1000, 100_000])
def test_a_prompt_keeps_all_the_turns_that_fit_and_encodes_few_more(vocabularies, kind, context, monkeypatch):
    vocabulary, template = vocabularies[kind], vocabularies[kind].template
    system = Message("system", "Be brief.")
    turns = [Message(("user", "assistant")[n % 2], f"Turn {n}") for n in range(2001)]
    encode, encoded = template.prompt, []
    monkeypatch.setattr(template, "prompt", lambda chat, think: encoded.append(len(chat.messages)) or encode(chat))
    prompt = Conversation(vocabulary, context, [system, *turns]).prompt(20)
    assert prompt.ids == encode(Chat([system, *turns[prompt.dropped :]]))
    assert prompt.room >= 20
    assert not prompt.dropped or len(encode(Chat([system, *turns[prompt.dropped - 2 :]]))) > context - 20
    assert sum(encoded) < (16 if prompt.dropped else 2) * (len(turns) - prompt.dropped)
