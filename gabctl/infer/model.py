"""What `gabctl.load` returns: chatting, generating and scoring, a call each."""

import datetime
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import msgspec

from gabctl.data import Document
from gabctl.errors import InputError
from gabctl.formats import load_model
from gabctl.infer.conversation import require_chat
from gabctl.infer.engine import Engine
from gabctl.infer.one_shot import checked, continuations, reply_to
from gabctl.infer.reply import Reply
from gabctl.infer.scoring import perplexity, score_documents, token_sizes, with_start
from gabctl.infer.settings import PARALLEL, settings_for
from gabctl.ops import Device, Dtype, use_device
from gabctl.tokenizer import ROLES, Chat, Message


class TextScore(NamedTuple):
    loss: float  # in nats a token
    perplexity: float
    bits_per_byte: float
    tokens: int


class Model:
    """Further keyword arguments are `schema`, `choices` and the fields of `Settings`. Use it from one thread."""

    def __init__(self, name: str | Path | None, dtype: Dtype | None, device: Device) -> None:
        use_device(device)
        self.loaded = load_model(name, dtype)
        self._engine = Engine(self.loaded.transformer, self.loaded.vocabulary, PARALLEL)

    def chat(
        self,
        messages: str | Sequence[Mapping[str, str]],
        *,
        system: str = "",
        think: bool | None = None,
        **settings: Any,
    ) -> str:
        """The answer to a question, or to a list of messages that each have a `role` and a `content`."""
        require_chat(self.loaded.vocabulary, self.loaded.path, "Use generate.")
        listed = [Message("user", messages)] if isinstance(messages, str) else _messages(messages)
        chat = Chat([Message("system", system), *listed], date=datetime.date.today())
        chosen = settings_for(self.loaded, settings, chat=True)
        return self._finish([reply_to(self._engine, chat, chosen, think=think)])[0]

    @overload
    def generate(self, prompt: str, **settings: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], **settings: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str], **settings: Any) -> str | list[str]:
        """The continuation of a text, or those of many texts, which run in batches."""
        texts = [prompt] if isinstance(prompt, str) else prompt
        found = self._finish(continuations(self._engine, texts, settings_for(self.loaded, settings)))
        return found[0] if isinstance(prompt, str) else found

    def score(self, text: str | Iterable[str]) -> TextScore:
        """How well the model predicts a text, or many as separate documents, as `gabctl eval` measures it."""
        vocabulary, texts = self.loaded.vocabulary, [text] if isinstance(text, str) else list(text)
        documents = (with_start(vocabulary, Document(vocabulary.encode(one), None)) for one in texts)
        score = score_documents(self.loaded.transformer, documents, token_sizes(vocabulary, markers=True))
        lacking = sum((vocabulary.lacking(one.encode()) for one in texts), Counter[str]())
        loss, bits = score.charged(lacking)
        if not loss.counts.any():
            raise InputError("there is nothing to score. Give a text of two tokens at least.")
        return TextScore(loss.value, perplexity(loss.value), bits.value, int(loss.counts.sum()))

    def _finish(self, replies: Iterable[Reply]) -> list[str]:
        try:
            finished = list(self._engine.finish_all(replies))
        except BaseException:  # Ctrl-C in a notebook, say, which may leave a step half done
            self._engine = Engine(self.loaded.transformer, self.loaded.vocabulary, PARALLEL)
            raise
        return [reply.text for reply in checked(finished, bare=True)]


def _messages(given: Sequence[Mapping[str, str]]) -> list[Message]:
    try:
        messages = msgspec.convert(given, list[Message])
    except msgspec.ValidationError as error:
        raise InputError(f'{error}. Write each message as {{"role": "user", "content": "…"}}.') from None
    if not messages or not {message.role for message in messages} <= set(ROLES):
        raise InputError(f"give one or more messages, each with one of the roles {', '.join(ROLES)}.")
    return messages
