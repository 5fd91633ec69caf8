"""Generated conversations, and what Transformers makes of them."""

import datetime

from hypothesis import strategies as st

from gabctl.tokenizer import Chat, Message, ToolCall

WORDS = [*' \n\t.,?1é你😀<|{"\\', "  ", "\n\n", "the", " keeper", "365", "Assistant:", "[/INST]", "<|assistant|>\n"]
TOOLS = [{"type": "function", "function": {"name": "count", "description": "Counts é.", "parameters": {}}}]


@st.composite
def chats(draw, words=WORDS, system=True, traces=False, tools=False):
    """They end with a reply."""
    text = st.lists(st.sampled_from(words), max_size=8).map("".join)
    messages = [Message("system", "S" + draw(text))] if system and draw(st.booleans()) else []
    with_tools = tools and draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append(Message("user", draw(text)))
        if with_tools and draw(st.booleans()):
            call = ToolCall("count", {"what": draw(text)}, "a1b2c3d4e")
            messages += [
                Message("assistant", "", tool_calls=[call]),
                Message("tool", draw(text), tool_call_id=call.id),
            ]
        thinking = "T" + draw(text) if traces and draw(st.booleans()) else None
        messages.append(Message("assistant", "A" * bool(thinking) + draw(text), thinking, scored=draw(st.booleans())))
    return Chat(messages, TOOLS if with_tools else (), datetime.date.today())


def reference_ids(tokenizer, chat, **options):
    listed = []
    for message in chat.messages:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        more = {"reasoning_content": message.thinking, "tool_calls": calls, "tool_call_id": message.tool_call_id}
        listed.append({"role": message.role, "content": message.content} | {k: v for k, v in more.items() if v})
    return tokenizer.apply_chat_template(listed, tools=list(chat.tools) or None, return_dict=True, **options)[
        "input_ids"
    ]


def assert_matches(vocabulary, tokenizer, chat, think=None):
    """Training's ids and the prompt for the last reply are Transformers', and only the wanted replies are scored."""
    template, asked = vocabulary.template, Chat(chat.messages[:-1], chat.tools, chat.date)
    ids, scored = template.encode(chat)
    assert ids.tolist() == reference_ids(tokenizer, chat)
    thinking = {} if think is None else {"enable_thinking": think}
    assert template.prompt(asked, think) == reference_ids(tokenizer, asked, add_generation_prompt=True, **thinking)

    spans = [[]]
    for number in ids[scored].tolist():
        spans[-1].append(number)
        spans += [[]] * (number in template.stop_ids)
    replies = [message for message in chat.messages if message.role == "assistant" and message.scored]
    assert spans.pop() == []
    for reply, span in zip(replies, spans, strict=True):
        answer = vocabulary.decode(span[:-1]).decode().rpartition("</think>")[2].strip()
        assert '"count"' in answer if reply.tool_calls else answer == reply.content.strip()
