"""`/v1/chat/completions`: replying to messages."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct

from gabctl.infer.conversation import Conversation, require_chat
from gabctl.infer.reply import Piece, Reply
from gabctl.serve.messages import RequestMessage, without_tools
from gabctl.serve.refusals import Refusal, refuse_if
from gabctl.serve.requests import Alternatives, Sampled
from gabctl.serve.responses import Completion, Json, spell
from gabctl.serve.service import Service
from gabctl.serve.tools import ToolChoice, choose_tools
from gabctl.tokenizer import Message, ToolCall
from gabctl.tokenizer.calls import CallPiece, CallReader


class _TemplateArguments(Struct):
    enable_thinking: bool | None = None


class ChatRequest(Sampled, kw_only=True):
    messages: Annotated[list[RequestMessage], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateArguments | None = None
    think_budget: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    function_call: str | dict[str, Any] | None = None
    modalities: list[str] | None = None
    web_search_options: dict[str, Any] | None = None

    def plan(self, service: Service) -> ChatCompletion:
        vocabulary = service.vocabulary
        require_chat(vocabulary, service.name, "Use /v1/completions.")
        self._check()
        form, schema = vocabulary.template.call_format, self.schema
        tools = choose_tools(self.tools or (), self.tool_choice, form, parallel=self.parallel_tool_calls is not False)
        continues = self.messages[-1].role == "assistant"
        if demand := "tool_choice" if tools and tools.forced else "response_format" if schema is not None else None:
            self.refuse_stops(demand)
            if continues:
                raise Refusal(f"{demand} binds a whole reply. End the messages with a question.", param="messages")
        constraint = tools.constraint(vocabulary, schema) if tools and not continues else self.constraint(service)
        settings = self.settings(
            service.defaults(service.context), self._limit, constraint, think_budget=self.think_budget
        )
        think = settings.thinks(self._thinks(service.think))

        sent = [message.to_message() for message in self.messages]
        messages = sent if form else without_tools(tools.introduced(sent) if tools else sent)
        conversation = Conversation(vocabulary, service.context, messages, tools.definitions if tools else ())
        prompt = conversation.prompt(settings.max_tokens, think=think)
        owner, remember = (self.caller, lambda _: None) if self.caller else service.continuations.join(sent)
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        reply = partial(Reply, vocabulary, prompt.ids, settings, room=prompt.room, chat=True, think=think, owner=owner)
        replies = [reply(variant=n, logprobs=logprobs) for n in range(self.n or 1)]
        readers = {one: tools.reader(after_text=schema is None) for one in replies} if tools else {}
        return ChatCompletion(replies, service.name, prompt.dropped, readers, remember)

    @property
    def _limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _check(self) -> None:
        if self.function_call not in (None, "auto", "none"):
            raise Refusal("function_call is retired. Use tools and tool_choice.", param="function_call")
        refuse_if(set(self.modalities or ()) - {"text"}, "modalities", "write anything but text")
        refuse_if(self.web_search_options is not None, "web_search_options", "search the web")
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self._limit == 0:
            raise Refusal("max_tokens must be at least 1.", param="max_tokens")

    def _thinks(self, default: bool | None) -> bool | None:
        if self.chat_template_kwargs and self.chat_template_kwargs.enable_thinking is not None:
            return self.chat_template_kwargs.enable_thinking
        return default if self.reasoning_effort is None else self.reasoning_effort != "none"


class _Answer:
    """A reply's answer as content and calls, gathered while it is sent."""

    def __init__(self, reader: CallReader | None) -> None:
        self.reader = reader
        self.content: list[str] = []
        self.calls: list[tuple[str, str, list[str]]] = []  # id, name and arguments

    def deltas(self, text: str, *, last: bool = False) -> list[Json]:
        return [self._delta(part) for part in (self.reader.add(text, last=last) if self.reader else [text]) if part]

    def _delta(self, part: str | CallPiece) -> Json:
        if isinstance(part, str):
            self.content.append(part)
            return {"content": part}
        if part.name:
            self.calls.append((secrets.token_hex(5)[:9], part.name, []))  # some templates insist on nine characters
            return {"tool_calls": [{"index": part.number, **_call(*self.calls[-1])}]}
        self.calls[-1][2].append(part.arguments)
        return {"tool_calls": [{"index": part.number, "function": {"arguments": part.arguments}}]}


def _call(identifier: str, name: str, arguments: list[str]) -> Json:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": "".join(arguments)}}


class ChatCompletion(Completion):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        replies: list[Reply],
        model: str,
        dropped: int,
        readers: dict[Reply, CallReader],
        remember: Callable[[Message], None],
    ) -> None:
        """`dropped` counts the oldest messages, which did not fit. `remember` is given each reply once it is sent."""
        super().__init__(replies, model, len(replies))
        self._head |= {"dropped_messages": dropped} if dropped else {}
        self._answers, self._remember = {reply: _Answer(readers.get(reply)) for reply in replies}, remember

    def _choice(self, reply: Reply) -> Json:
        answer = self._answers[reply]
        answer.deltas(reply.text)
        finish, content = self._closing(reply)[-1]["finish_reason"], "".join(answer.content)
        message: Json = {"role": "assistant", "content": content, "reasoning_content": reply.thinking, "refusal": None}
        if answer.calls:
            message |= {"content": content or None, "tool_calls": [_call(*call) for call in answer.calls]}
        return {"message": message, "logprobs": _logprobs(reply, reply.pieces), "finish_reason": finish}

    def _opening(self, reply: Reply) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _deltas(self, reply: Reply, piece: Piece) -> list[Json]:
        if piece.thinking:
            return [{"delta": {"reasoning_content": piece.text}}]
        first, *others = self._answers[reply].deltas(piece.text) or [{"content": ""}]
        return [{"delta": first, "logprobs": _logprobs(reply, [piece])}, *({"delta": delta} for delta in others)]

    def _closing(self, reply: Reply) -> list[Json]:
        answer, finish = self._answers[reply], str(reply.finish)
        rest = answer.deltas("", last=True)
        if answer.reader and answer.calls and finish == "stop":  # a stop string may have cut a call short
            finish = "length" if answer.reader.unfinished else "tool_calls"
        calls = [ToolCall(name, {}, identifier) for identifier, name, _ in answer.calls]
        self._remember(Message("assistant", "".join(answer.content), tool_calls=calls))
        return [*({"delta": delta} for delta in rest), {"delta": {}, "finish_reason": finish}]


def _logprobs(reply: Reply, pieces: Sequence[Piece]) -> Json | None:
    if reply.logprobs is None:
        return None

    def entry(token: int, logprob: float) -> Json:
        data = reply.vocabulary.tokens[token]
        return {"token": spell(data), "logprob": logprob, "bytes": list(data)}

    content = []
    for position in (position for piece in pieces for position in piece.tokens):
        logprob, top = reply.token_logprobs[position]
        content.append(entry(reply.tokens[position], logprob) | {"top_logprobs": [entry(*one) for one in top]})
    return {"content": content, "refusal": None}
