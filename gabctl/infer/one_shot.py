"""Replies that stand alone, with no conversation to keep: to a text, or to a list of messages."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gabctl.errors import InputError
from gabctl.infer.conversation import Conversation
from gabctl.infer.engine import Engine
from gabctl.infer.prompts import encode_prompt
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Chat

log = logging.getLogger(__name__)


def continuations(engine: Engine, texts: Sequence[str], settings: Settings, *, plain: bool = False) -> Iterator[Reply]:
    """A text longer than the context loses its beginning, though not the ids that a document starts with."""
    start = len(engine.vocabulary.start_ids)
    for number, (text, variant) in enumerate(zip(texts, _repeats(texts), strict=True), 1):
        ids = encode_prompt(engine.vocabulary, text, plain=plain)
        if (excess := len(ids) - engine.context) > 0:
            which = f"prompt {number:,}" if len(texts) > 1 else "the prompt"
            log.warning(f"{which} has {len(ids):,} tokens, and the model sees only the last {engine.context:,}.")
            del ids[start : start + excess]
        yield Reply(engine.vocabulary, ids, settings, variant=variant)


def replies_to(engine: Engine, chats: Sequence[Chat], settings: Settings, *, think: bool | None) -> Iterator[Reply]:
    """A question that cannot be asked is refused before any is answered."""
    engine.vocabulary.template.check_think(think)
    for number, chat in enumerate(chats, 1):
        try:
            reply_to(engine, chat, settings, think=think)
        except InputError as error:
            raise InputError(f"question {number:,}: {error}") from None
    variants = _repeats(repr(chat.messages) for chat in chats)
    return (reply_to(engine, chat, settings, think=think, variant=n) for chat, n in zip(chats, variants, strict=True))


def reply_to(engine: Engine, chat: Chat, settings: Settings, *, think: bool | None = None, variant: int = 0) -> Reply:
    """The oldest messages give way if the context is too short for all."""
    engine.vocabulary.template.check_think(think)
    conversation = Conversation(engine.vocabulary, engine.context, chat.messages, chat.tools, chat.date)
    prompt = conversation.prompt(settings.max_tokens, think=settings.thinks(think))
    return Reply(engine.vocabulary, prompt.ids, settings, room=prompt.room, chat=True, think=think, variant=variant)


class UnfinishedError(InputError):
    """An answer ran out of tokens under a constraint. It may be valid, but its end is not the model's."""

    def __init__(self, message: str, texts: list[str | None]) -> None:
        super().__init__(message)
        self.texts = texts  # of all the replies, with None for each that is unfinished


def checked(replies: Iterable[Reply], *, bare: bool = False) -> Iterator[Reply]:
    """Pass on finished replies. One that broke its constraint is an error, and those cut short in one are counted.

    They are an error too if their texts go out `bare`, with no finish reason to tell them from the model's own.
    """
    cut_off, texts = 0, list[str | None]()
    for reply in replies:
        if reply.error:
            raise InputError(reply.error)
        cut_off += (unfinished := reply.finish == "length" and reply.settings.constraint is not None)
        if bare:
            texts.append(None if unfinished else reply.text)
        yield reply
    if cut_off:
        which = "an answer" if cut_off == 1 else f"{cut_off:,} answers"
        message = f"{which} ran out of tokens, and had to be closed early or cut off. Raise --max-tokens."
        if bare:
            raise UnfinishedError(message, texts)
        log.warning(message)


def _repeats(prompts: Iterable[str]) -> Iterator[int]:
    """How often each prompt came before. As its variant, that gives a repeated prompt a new sample."""
    seen: Counter[str] = Counter()
    for prompt in prompts:
        yield seen[prompt]
        seen[prompt] += 1


def last_question(chat: Chat) -> str:
    return next((message.content for message in reversed(chat.messages) if message.role == "user"), "")
