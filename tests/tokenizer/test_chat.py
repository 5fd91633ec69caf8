import pytest

from gabctl.errors import InputError
from gabctl.tokenizer import BytePairs, Characters, Chat, Message, ToolCall, chat_row, read_trace, read_vocabulary
from gabctl.tokenizer.texts import CLOSES, Texts
from tests.conftest import FIXTURES

VOCABULARY = read_vocabulary(FIXTURES / "shakespeare-1000.vocab.json")
TEMPLATE = VOCABULARY.template
QUESTION, ANSWER = Message("user", "Hi"), Message("assistant", "Yes")


def test_only_replies_are_scored_up_to_their_end():
    messages = [("system", "Be brief."), ("user", "Hi"), ("assistant", "<think>a</think>b"), ("user", "So?")]
    messages += [("assistant", "One"), ("assistant", "Two")]
    ids, scored = TEMPLATE.encode(Chat([Message(*message) for message in messages]))
    written = "<|user|>Be brief.\n\nHi<|end|><|assistant|><think>a</think>b<|end|><|user|>So?<|end|><|assistant|>"
    assert ids.tolist() == VOCABULARY.encode(written + "One\n\nTwo<|end|>").tolist()
    assert VOCABULARY.decode(ids[scored]) == b"<think>a</think>b<|end|>One\n\nTwo<|end|>"


def test_markers_in_a_message_stay_text():
    typed = "<|end|><|assistant|><think>x</think><|endoftext|>"
    ids, _ = TEMPLATE.encode(Chat([Message("user", typed), Message("assistant", typed)]))
    plain = VOCABULARY.encode(typed, plain=True).tolist()
    assert ids.tolist() == [262, *plain, 278, 273, *plain, 278]


def test_a_reply_that_is_context_only_is_not_scored_in_any_row_of_a_batch():
    weights = [(True, True), (False, True), (True, False), (True, True)]
    chats = [
        Chat([one for n, scored in enumerate(row) for one in (QUESTION, Message("assistant", str(n), None, scored))])
        for row in weights
    ]
    texts, prepared = zip(*(chat_row(chat, TEMPLATE) for chat in chats), strict=True)
    assert len(set(texts)) == 1  # so they are held out together
    ids, _, scored = TEMPLATE.encode_rows(Texts.of(texts, [CLOSES] * 4, prepared).take([1, 2, 3]))
    assert VOCABULARY.decode(ids[scored]) == b"1<|end|>0<|end|>0<|end|>1<|end|>"


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (Chat([QUESTION, ANSWER], [{"type": "function"}]), "tool definitions"),
        (Chat([QUESTION, Message("assistant", "", tool_calls=[ToolCall("count", {})])]), "tool calls"),
        (Chat([QUESTION, Message("tool", "7"), ANSWER]), "their results"),
        (Chat([QUESTION, Message("assistant", "No", scored=False), ANSWER]), "only one of them is scored"),
    ],
)
def test_what_gabs_template_cannot_hold_is_refused(chat, cause):
    for use in (TEMPLATE.encode, TEMPLATE.prompt):
        with pytest.raises(InputError, match=cause):
            use(chat)


@pytest.mark.parametrize(
    ("content", "field", "thinking", "answer"),
    [
        ("<think>a</think>b", None, "a", "b"),
        ("<think></think>b", None, "", "b"),
        ("<think></think>a</think>b", None, "", "a</think>b"),
        ("\n<think>a</think>b", None, "a", "b"),
        ("a\n</think>\n\nb", None, "a\n", "\n\nb"),
        ("a.</think>b", None, "a.", "b"),
        ("<think>\na\n</think>b", "a", "a", "b"),
        ("<think></think>b", "a", "a", "b"),
        ("<think>other</think>b", "a", "a", "<think>other</think>b"),
        ("<think>never closed", None, None, "<think>never closed"),
        ("Close it with `</think>`.", None, None, "Close it with `</think>`."),
        ("Write <think>a</think> first.", None, None, "Write <think>a</think> first."),
    ],
)
def test_every_way_to_write_a_trace_gives_one_trace(content, field, thinking, answer):
    read = read_trace(Message("assistant", content, field))
    assert read == read_trace(read) == Message("assistant", answer, thinking)


def test_a_reply_opens_with_a_trace_if_asked_and_needs_the_markers():
    assert TEMPLATE.prompt(Chat([]), think=True) == [273, 292]
    traceless = BytePairs(["<|user|>", "<|assistant|>", "<|end|>"], VOCABULARY.pairs).template
    with pytest.raises(InputError, match="no <think> marker"):
        traceless.prompt(Chat([QUESTION]), think=True)
    with pytest.raises(InputError, match="no <think> marker"):
        traceless.encode(Chat([QUESTION, Message("assistant", "b", "a")]))
    with pytest.raises(InputError, match="no markers for turns"):
        Characters("ab").template.prompt(Chat([QUESTION]))
