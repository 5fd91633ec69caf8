"""The bodies of requests, and the replies that they ask for.

A field that is not named here is a hint or bookkeeping, and is ignored. One that makes a demand is met or refused.
"""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gabctl.infer.conversation import Conversation, TooLongError, require_chat
from gabctl.infer.prompts import encode_prompt
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.serve.refusals import Refusal
from gabctl.serve.service import Service
from gabctl.tokenizer import Message

MOST_REPLIES = 128  # in one request
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

Alternatives = Annotated[int, Meta(ge=0, le=20)]


def parse[Body](data: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)", str(error))
        raise Refusal(f"{error}.", param=field[1] if field else None) from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not valid JSON in UTF-8: {error}.") from None


class Plan(NamedTuple):
    replies: list[Reply]
    dropped: int = 0  # the oldest messages, which did not fit the context


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Format(Struct):
    type: str = "text"


class Sampled(Struct, kw_only=True):
    """What both kinds of completion take."""

    temperature: Annotated[float, Meta(le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_REPLIES)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None

    def settings(self, defaults: Settings, max_tokens: int | None, **more: Any) -> Settings:
        _refuse_if(self.response_format and self.response_format.type != "text", "response_format", "promise a format")
        same = "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"
        given = {name: getattr(self, name) for name in (*same, "logit_bias", "seed")} | more
        # Apps that grew up with llama.cpp and vLLM say -1 for no limit.
        given["top_k"] = 0 if self.top_k == -1 else self.top_k
        given["max_tokens"] = None if max_tokens == -1 else max_tokens
        given["stop"] = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def _refuse_if(demanded: object, param: str, what: str) -> None:
    if demanded:
        raise Refusal(f"this model cannot {what}. Leave that out of {param}.", param=param, code="unsupported_value")


class _ContentPart(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_ContentPart] | None = None
    reasoning_content: str | None = None

    def to_message(self) -> Message:
        _refuse_if(self.role in ("tool", "function"), "messages", "read a tool's result")
        content = self.content
        if content is None and self.role != "assistant":
            raise Refusal(f"a {self.role} message needs its content.", param="messages")
        if isinstance(content, list):
            _refuse_if(any(part.type != "text" for part in content), "messages", "read anything but text")
            content = "".join(part.text for part in content)
        thinking = (self.reasoning_content or None) if self.role == "assistant" else None
        return Message("system" if self.role == "developer" else self.role, content or "", thinking)


class _TemplateArguments(Struct):
    enable_thinking: bool | None = None


class ChatRequest(Sampled, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateArguments | None = None
    think_budget: int | None = None
    tool_choice: str | dict[str, Any] | None = None
    function_call: str | dict[str, Any] | None = None
    modalities: list[str] | None = None
    web_search_options: dict[str, Any] | None = None

    def plan(self, service: Service) -> Plan:
        require_chat(service.vocabulary, service.name, "Use /v1/completions.")
        for param, choice in ("tool_choice", self.tool_choice), ("function_call", self.function_call):
            optional = choice.get("allowed_tools") if isinstance(choice, dict) else None
            mode = optional.get("mode") if isinstance(optional, dict) else choice
            _refuse_if(choice is not None and mode not in ("auto", "none"), param, "be made to call a tool")
        _refuse_if(set(self.modalities or ()) - {"text"}, "modalities", "write anything but text")
        _refuse_if(self.web_search_options is not None, "web_search_options", "search the web")
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if limit == 0:
            raise Refusal("max_tokens must be at least 1.", param="max_tokens")
        settings = self.settings(service.defaults(service.context), limit, think_budget=self.think_budget)

        conversation = Conversation(service.vocabulary, service.context, map(_Message.to_message, self.messages))
        prompt = conversation.prompt(settings.max_tokens, think=self._thinks(service.think))
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        replies = [
            Reply(service.vocabulary, prompt.ids, settings, room=prompt.room, chat=True, variant=n, logprobs=logprobs)
            for n in range(self.n or 1)
        ]
        return Plan(replies, prompt.dropped)

    def _thinks(self, default: bool | None) -> bool | None:
        if self.chat_template_kwargs and self.chat_template_kwargs.enable_thinking is not None:
            return self.chat_template_kwargs.enable_thinking
        return default if self.reasoning_effort is None else self.reasoning_effort != "none"


class CompletionRequest(Sampled, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: Alternatives | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def plan(self, service: Service) -> Plan:
        count = self.n or 1
        _refuse_if(self.suffix, "suffix", "write towards a suffix")
        _refuse_if(self.best_of not in (None, 1, count), "best_of", "choose among its own samples")
        settings = self.settings(service.defaults(COMPLETION_TOKENS), self.max_tokens)
        prompts = self._prompts()
        if len(prompts) * count > MOST_REPLIES:
            raise Refusal(f"one request may ask for {MOST_REPLIES} completions at most. Split it.", param="prompt")
        replies = []
        for prompt in prompts:
            ids = encode_prompt(service.vocabulary, prompt) if isinstance(prompt, str) else prompt
            room = service.context - len(ids)
            if room < min(settings.max_tokens, 1):
                raise TooLongError("the prompt", len(ids), service.context)
            service.vocabulary.decode(ids)  # refuses an id that it lacks
            scored = bool(self.echo) and self.logprobs is not None
            replies += [
                Reply(
                    service.vocabulary, ids, settings, room=room, variant=n, logprobs=self.logprobs, score_prompt=scored
                )
                for n in range(count)
            ]
        return Plan(replies)

    def _prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [item for item in self.prompt if isinstance(item, int)]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if (ids and prompts) or [] in prompts:
            raise Refusal("a prompt is a string or a list of one or more ids.", param="prompt")
        return prompts or [ids]


class TokenizeRequest(Struct):
    prompt: str


class DetokenizeRequest(Struct):
    tokens: list[int]
