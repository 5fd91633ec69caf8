"""A saved chat: one line of JSON that is also a training conversation."""

from pathlib import Path
from typing import Literal

import msgspec

from gabctl.errors import InputError
from gabctl.files import write_whole
from gabctl.infer.conversation import Conversation
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.chat import ASSISTANT, END, END_THINK, THINK, Message

VERSION = 1


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str


class _Header(msgspec.Struct):
    version: int = VERSION


class _Chat(_Header, kw_only=True):
    messages: list[_Message]
    # The text of a reply can encode to other ids than those generated, so they are kept too.
    vocabulary: str | None = None
    reply_ids: list[list[int] | None] = []


def _written(message: Message) -> str:
    return message.content if message.thinking is None else f"{THINK}{message.thinking}{END_THINK}{message.content}"


def save_chat(path: Path, conversation: Conversation) -> None:
    chat = {
        "version": VERSION,
        "messages": [{"role": message.role, "content": _written(message)} for message in conversation.messages],
        "vocabulary": conversation.vocabulary.fingerprint,
        "reply_ids": [turn.ids for turn in conversation.turns if turn.message.role == "assistant"],
    }
    with write_whole(path) as file:
        file.write(msgspec.json.encode(chat) + b"\n")


def load_chat(path: Path, vocabulary: Vocabulary, context: int) -> Conversation:
    try:
        text = path.read_text("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Header).version) > VERSION:
            raise InputError(f"{path} is a chat of version {version}, newer than {VERSION}. Upgrade gabctl.")
        chat = msgspec.json.decode(text, type=_Chat)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not a saved chat, which is one JSON object with "messages": {str(error).rstrip(".")}. '
            "Correct it, or name a file that /save wrote."
        ) from None
    conversation = Conversation(vocabulary, context, (Message(m.role, m.content) for m in chat.messages))
    replies = [turn for turn in conversation.turns if turn.message.role == "assistant"]
    if chat.vocabulary == vocabulary.fingerprint:
        for turn, ids in zip(replies, chat.reply_ids, strict=False):
            # A reply that was edited in the file no longer matches its ids, and is encoded afresh.
            spelt = f"{ASSISTANT}{_written(turn.message)}{END}"
            if ids and 0 <= min(ids) <= max(ids) < vocabulary.size:
                turn.ids = ids if vocabulary.decode(ids).decode(errors="replace") == spelt else None
    return conversation
