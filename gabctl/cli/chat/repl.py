"""A chat in progress: its conversation, its settings, and taking a turn."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from gabctl.cli import output
from gabctl.cli.streaming import ReplyPrinter
from gabctl.formats import LoadedModel
from gabctl.infer.conversation import Conversation
from gabctl.infer.engine import Engine
from gabctl.infer.one_shot import checked
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Message


class Exchange(NamedTuple):
    reply: Reply
    tokens_per_second: float  # after the first token; NaN if there was no other


class Repl:
    def __init__(
        self,
        model: LoadedModel,
        name: str,
        settings: Settings,
        system: str,
        *,
        think: bool | None,
        as_json: bool,
        traces: bool,
    ) -> None:
        self.model, self.name, self.settings = model, name, settings
        self.engine = Engine(model.transformer, model.vocabulary)
        self.conversation = Conversation(model.vocabulary, self.engine.context, [Message("system", system)])
        self._as_json, self._traces = as_json, traces
        self._replies = self._dropped = 0
        self.set_think(think)

    def set_think(self, think: bool | None) -> None:
        self.model.vocabulary.template.check_think(think)
        self.think = think

    def answer(self, question: str, interrupted: Callable[[], bool] = lambda: False) -> Exchange:
        """Take a turn and show its reply."""
        self.conversation.ask(question)
        think = self.settings.thinks(self.think)
        prompt = self.conversation.prompt(self.settings.max_tokens, think=think)
        if prompt.dropped > self._dropped:
            output.warn(
                f"the chat has outgrown the context, so the model no longer sees its oldest {prompt.dropped} messages."
            )
        self._dropped = prompt.dropped
        vocabulary, variant = self.model.vocabulary, self._replies
        reply = Reply(vocabulary, prompt.ids, self.settings, room=prompt.room, chat=True, think=think, variant=variant)
        self._replies += 1
        rate = self._generate(reply, interrupted)
        self.conversation.record(*checked([reply], bare=not self._as_json))
        return Exchange(reply, rate)

    def _generate(self, reply: Reply, interrupted: Callable[[], bool]) -> float:
        printer = None if self._as_json else ReplyPrinter(reply, traces=self._traces)
        first = math.nan
        with closing(self.engine.stream(reply)) as steps:
            for _ in steps:
                if math.isnan(first) and reply.tokens:
                    first = time.perf_counter()
                if printer:
                    printer.update()
                if interrupted():
                    break
        seconds = time.perf_counter() - first
        if printer:
            printer.close()
        else:
            result = {"text": reply.text, "thinking": reply.thinking, "token_ids": reply.token_ids}
            output.print_json(result | {"finish_reason": reply.finish})
        return (len(reply.tokens) - 1) / seconds if len(reply.tokens) > 1 else math.nan
