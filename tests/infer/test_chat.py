"""Chat from a pipe, and saved chats."""

import json
from pathlib import Path

import pytest

from gabctl.errors import InputError
from gabctl.formats import load_model
from gabctl.infer.conversation import Conversation
from gabctl.infer.engine import Engine
from gabctl.infer.reply import Reply
from gabctl.infer.saved import load_chat, save_chat
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Message
from tests.conftest import FIXTURES
from tests.infer import models
from tests.infer.test_generate import lines

MOE = FIXTURES / "tiny-moe"


def test_stdout_holds_only_the_answers(gabctl, tmp_path, backend):
    run = "chat", "-m", models.polite(tmp_path / "m.safetensors"), "--think"
    result = gabctl(*run, stdin="\ufeffHi\r\n\r\n/quit\r\n")
    assert result.text == f"{models.SHOWN_ANSWER}\n" * 2
    assert models.TRACE_TEXT in result.stderr
    assert not gabctl(*run, "--quiet", stdin="Hi").stderr
    turn = gabctl(*run, "--json", stdin="Hi").json
    assert (turn["text"], turn["thinking"]) == (models.ANSWER_TEXT, models.TRACE_TEXT)
    assert len(turn["token_ids"]) == len(models.TRACE) + 1 + len(models.ANSWER)


def test_turns_follow_the_template_and_typed_markers_stay_text(gabctl, tmp_path, backend):
    model = load_model(models.chaotic(tmp_path / "m.safetensors", 256))
    flags = "--system", "Be brief.", "--temperature", 0, "--max-tokens", 6, "--json"
    first, second = lines(gabctl("chat", "-m", model.path, *flags, stdin="Who?\n<|end|>\n"))
    encode = model.vocabulary.encode
    ids = encode("<|user|>Be brief.\n\nWho?<|end|><|assistant|>").tolist()
    assert first["token_ids"] == models.uncached(model, ids, 6)
    ids += [*first["token_ids"], *encode("<|end|><|user|>"), *encode("<|end|>", plain=True)]
    assert second["token_ids"] == models.uncached(model, [*ids, *encode("<|end|><|assistant|>")], 6)


@pytest.mark.parametrize(
    ("flags", "thinking", "text"),
    [
        (["--think-budget", 3], "hmm, hm", "on and on and on "),
        (["--think-budget", 0], None, "on and " * 4 + "on "),
        ([], "hmm, " * 3, "on and "),
        (["--think-budget", 500], "hmm, " * 3, "on and "),
    ],
)
def test_a_trace_that_runs_on_is_closed_in_time_for_an_answer(gabctl, tmp_path, backend, flags, thinking, text):
    model = models.endless(tmp_path / "m.safetensors")
    turn = gabctl("chat", "-m", model, "--think", "--max-tokens", 9, *flags, "--json", stdin="Hi").json
    assert (turn["thinking"], turn["text"]) == (thinking, text)


@pytest.mark.parametrize("think", [True, False])
def test_a_trace_that_is_never_closed_is_the_answer_and_loses_its_marker(tmp_path, think):
    model = load_model(models.scripted(tmp_path / "m.safetensors", [["<|assistant|>", "<think>", b"Yes.", "<|end|>"]]))
    chat = Conversation(model.vocabulary, 256, [Message("user", "Hi")])
    reply = Reply(model.vocabulary, chat.prompt(9, think=think).ids, Settings(), chat=True)
    chat.record(next(Engine(model.transformer, model.vocabulary).finish_all([reply])))
    assert (reply.text, reply.thinking) == ("Yes.", None)
    assert model.vocabulary.decode(chat.turns[-1].ids) == b"<|assistant|>Yes.<|end|>"


def test_a_model_without_traces_that_is_asked_to_think_has_its_reply_printed_once(gabctl, tmp_path):
    model = models.scripted(tmp_path / "m.safetensors", [["<think>", b"Just", b" this.", "<|end|>"]])
    result = gabctl("chat", "-m", model, "--think", stdin="Hi")
    assert (result.text, result.stderr) == ("Just this.\n", "")


def test_a_model_that_was_never_tuned_to_chat_is_pointed_out(gabctl):
    Path("text.txt").write_text("Some words to learn from. " * 50)
    Path("chats.jsonl").write_text('{"question": "Who?", "answer": "He."}\n')
    gabctl("shard", "text.txt", "-v", MOE, "-o", "text")
    gabctl("shard", "chats.jsonl", "--chat", "-v", MOE, "-o", "chats", "--val-fraction", 0)
    keys = "model.dim=32 model.layers=1 model.hidden=32 model.context=32 train.steps=1 train.tokens_per_step=64"
    gabctl(
        "pretrain", "mini", "--data", "text", "-o", "base", *(word for key in keys.split() for word in ("--set", key))
    )
    gabctl("finetune", "finetune", "--from", "base", "--data", "chats", "-o", "tuned", "--set", "train.steps=1")
    for run in "base", "tuned":
        gabctl("convert", run, f"{run}.safetensors")
    names = "base", "base.safetensors", "tuned", "tuned.safetensors", MOE
    told = ["never tuned" in gabctl("chat", "-m", name, "--max-tokens", 2, stdin="Hi").stderr for name in names]
    assert told == [True, True, False, False, False]


@pytest.mark.parametrize(("context", "limit"), [(2048, 256), (4096, 1024)])
def test_a_long_context_leaves_room_for_longer_answers(gabctl, tmp_path, context, limit):
    model = models.endless(tmp_path / "m.safetensors", context)
    assert len(gabctl("chat", "-m", model, "--json", stdin="Hi").json["token_ids"]) == limit


def test_the_user_is_told_of_an_overflow_and_an_oversize_message_is_refused(gabctl):
    result = gabctl("chat", "-m", MOE, "--json", "--seed", 0, stdin="Who is there?\n" * 3 + "word " * 99, status=2)
    assert len(lines(result)) == 3
    assert "no longer sees its oldest 2 messages" in result.stderr
    assert "stdin, line 4" in result.stderr and "context of 64" in result.stderr


def test_a_model_without_markers_points_to_generate(gabctl):
    assert "gabctl generate" in gabctl("chat", "-m", FIXTURES / "tiny-wikigpt", stdin="Hi", status=2).stderr


def test_a_saved_chat_keeps_its_generated_ids_unless_it_is_edited(tmp_path):
    vocabulary, path = load_model(MOE).vocabulary, tmp_path / "chat.jsonl"
    chat = load_chat(Path(__file__).parent / "chat-version-1.jsonl", vocabulary, 64)
    said = [(message.role, message.content, message.thinking) for message in chat.messages]
    assert said == [("system", "Be brief.", None), ("user", "Who?", None), ("assistant", "the", "hm")]
    assert chat.turns[1].ids == [273, 292, *b"hm", 299, *b"the", 278]  # encoding "the" would merge its bytes
    save_chat(path, chat)
    assert load_chat(path, vocabulary, 64).turns == chat.turns
    path.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(json.loads(path.read_text().replace(">the", ">I")), indent=1).encode()
    )
    edited = load_chat(path, vocabulary, 64)
    assert vocabulary.decode(edited.prompt(9).ids).endswith(b"</think>I")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"version": 2}', "Upgrade"), (b"[]", "/save wrote"), (b"\xff", "not a saved chat"), (b"{}", "messages")],
)
def test_other_files_are_not_loaded_as_chats(tmp_path, content, message):
    (tmp_path / "chat.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_chat(tmp_path / "chat.jsonl", load_model(MOE).vocabulary, 64)


@pytest.mark.parametrize("flags", [["--no-think"], ["--think-budget", 0], ["--think", "--think-budget", 0]])
def test_with_thinking_off_no_trace_starts(gabctl, tmp_path, backend, flags):
    chains = [["<|assistant|>", "<think>", b"Hm.", "</think>", b"Yes.", "<|end|>"]]
    model = load_model(models.scripted(tmp_path / "m.safetensors", chains))
    run = "chat", "-m", model.path, "--max-tokens", 9, "--temperature", 0, "--json"
    assert gabctl(*run, stdin="Hi").json["thinking"] == "Hm."
    turn = gabctl(*run, *flags, stdin="Hi").json
    assert turn["thinking"] is None and turn["text"] and not set(turn["token_ids"]) & {*model.vocabulary.template.trace}


def test_a_model_that_closes_a_trace_that_was_closed_for_it_leaks_no_marker(gabctl, tmp_path):
    model = models.scripted(tmp_path / "m.safetensors", [["<think>", b"A", b"B", "</think>", b"C", "</think>"]])
    turn = gabctl("chat", "-m", model, "--think", "--think-budget", 1, "--max-tokens", 7, "--json", stdin="Hi").json
    assert (turn["thinking"], turn["text"]) == ("A", "CCC")


@pytest.mark.parametrize("kind", ["thinking", "dated"])
def test_with_thinking_off_a_trace_that_an_open_model_spells_is_closed_unseen(tmp_path, kind):
    vocabulary = load_model(models.open_model(tmp_path / "m", kind)).vocabulary
    reply = Reply(vocabulary, [5], Settings(), chat=True, think=False)
    script = iter([*vocabulary.encode("<think>"), *vocabulary.encode("Yes</think>."), *vocabulary.stop_ids])
    while not reply.finish:
        reply.accept(int(next(script)) if reply.forced is None else reply.forced)
    assert (reply.thinking, reply.text) == (None, "Yes.") and not any(piece.thinking for piece in reply.pieces)
