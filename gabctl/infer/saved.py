"""A saved chat: one line of JSON that is also a training conversation."""

from pathlib import Path
from typing import Literal

import msgspec

from gabctl.errors import InputError, check_version
from gabctl.files import write_whole
from gabctl.infer.conversation import Conversation
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.messages import Message, Traced, write_trace

VERSION = 1


class _Message(Traced):
    role: Literal["system", "user", "assistant"]
    content: str
    weight: float | None = None

    def to_message(self) -> Message:
        return Message(self.role, self.content, self.trace if self.role == "assistant" else None, self.weight != 0)


class _Header(msgspec.Struct):
    version: int = VERSION


class _Chat(_Header, kw_only=True):
    messages: list[_Message]
    # The text of a reply can encode to other ids than those generated, so they are kept too.
    vocabulary: str | None = None
    reply_ids: list[list[int] | None] = []


def save_chat(path: Path, conversation: Conversation) -> None:
    chat = {
        "version": VERSION,
        "messages": [
            {"role": message.role, "content": write_trace(message)} | ({} if message.scored else {"weight": 0})
            for message in conversation.messages
        ],
        "vocabulary": conversation.vocabulary.fingerprint,
        "reply_ids": [turn.ids for turn in conversation.turns if turn.role == "assistant"],
    }
    with write_whole(path) as file:
        file.write(msgspec.json.encode(chat) + b"\n")


def load_chat(path: Path, vocabulary: Vocabulary, context: int) -> Conversation:
    try:
        text = path.read_text("utf-8-sig")
        check_version(path, msgspec.json.decode(text, type=_Header).version, VERSION)
        chat = msgspec.json.decode(text, type=_Chat)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not a saved chat, which is one JSON object with "messages": {str(error).rstrip(".")}. '
            "Correct it, or name a file that /save wrote."
        ) from None
    conversation = Conversation(vocabulary, context, map(_Message.to_message, chat.messages))
    if chat.vocabulary == vocabulary.fingerprint:
        turns = conversation.turns
        replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        for index, ids in zip(replies, chat.reply_ids, strict=False):
            if ids and 0 <= min(ids) <= max(ids) < vocabulary.size:
                turns[index] = vocabulary.template.restored(turns[index], ids)
    return conversation
