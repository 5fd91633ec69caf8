"""Questions from a file, and each with its reply as a record to train on."""

import datetime
from dataclasses import replace
from pathlib import Path
from typing import Any

from gabctl.infer.prompts import read_prompts
from gabctl.infer.reply import Reply
from gabctl.tokenizer import Chat, Message
from gabctl.tokenizer.messages import write_trace
lazy from gabctl.data import Reading, read_conversations


def chat_of(question: str, system: str = "") -> Chat:
    return _ready(Chat([Message("user", question)]), system)


def is_plain_list(path: Path) -> bool:
    return path.suffix.lower() in ("", ".txt", ".text", ".md") and not path.is_dir()


def read_questions(path: Path, reading: Reading, system: str = "") -> list[Chat]:
    """A question on each line of a text file, or the records of any other corpus, less a reply that ends them."""
    if is_plain_list(path):
        return [chat_of(line, system) for line in read_prompts(path)]
    return [_ready(chat, system) for chat in read_conversations([path], replace(reading, replies=False))]


def _ready(chat: Chat, system: str) -> Chat:
    """The `system` message is for conversations that have none."""
    messages = list(chat.messages)
    while messages and messages[-1].role == "assistant":
        messages.pop()
    if system and not any(message.role == "system" for message in messages):
        messages.insert(0, Message("system", system))
    return Chat(messages, chat.tools, datetime.date.today())


def answered(chat: Chat, reply: Reply) -> dict[str, Any]:
    """Training on a reply that was cut off would teach stopping in mid-sentence, so it is labelled as bad."""
    messages = [*chat.messages, Message("assistant", reply.text, reply.thinking)]
    record: dict[str, Any] = {"thinking": reply.thinking, "messages": [_written(message) for message in messages]}
    record |= {"tools": chat.tools} if chat.tools else {}
    return record if reply.finish == "stop" and reply.text.strip() else record | {"label": False}


def _written(message: Message) -> dict[str, Any]:
    """In OpenAI's form."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    written = {"role": message.role, "content": write_trace(message)} | ({} if message.scored else {"weight": 0})
    return written | {key: value for key, value in optional.items() if value}
