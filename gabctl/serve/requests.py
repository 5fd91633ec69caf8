"""Reading a request's body, and the fields that both kinds of completion take.

A field that no request names is a hint or bookkeeping, and is ignored. One that makes a demand is met or refused.
"""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gabctl.infer.constraints import Constraint
from gabctl.infer.settings import Settings
from gabctl.serve.refusals import Refusal, blaming
from gabctl.serve.service import Service

MOST_REPLIES = 128  # in one request

Alternatives = Annotated[int, Meta(ge=0, le=20)]

_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(?P<half>\\ud[89a-f]..)|\\.", re.IGNORECASE)


def parse[Body](data: bytes, kind: type[Body]) -> Body:
    text = ""
    try:
        text = data.decode("utf-8-sig")
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)", str(error))
        raise Refusal(f"{error}.", param=field[1] if field else None) from None
    except (ValueError, RecursionError) as error:
        if lone := next((escape for escape in _ESCAPE.finditer(text) if escape["half"]), None):
            raise Refusal(
                f"the body has a lone surrogate, {lone[0]}, at character {lone.start() + 1:,}. It is half of a "
                "character, as when a text is cut inside an emoji. Remove it, or send both halves."
            ) from None
        raise Refusal(f"the body is not valid JSON in UTF-8: {error}.") from None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it


class Sampled(Struct, kw_only=True):
    temperature: Annotated[float, Meta(le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name for it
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
    user: str | None = None
    safety_identifier: str | None = None  # OpenAI's successor to `user`
    prompt_cache_key: str | None = None

    @property
    def caller(self) -> tuple[str | None, ...] | None:
        """The owner of the cached prefixes that this request may reuse, if it names one."""
        names = self.user, self.safety_identifier, self.prompt_cache_key
        return names if any(names) else None

    @property
    def schema(self) -> dict[str, Any] | None:
        """What `response_format` holds the answer to."""
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if schema is None and wanted.type == "json_schema":
            raise Refusal("response_format needs its schema, in json_schema.schema.", param="response_format")
        return {"type": "object"} if schema is None else schema

    def constraint(self, service: Service) -> Constraint | None:
        if (schema := self.schema) is None:
            return None
        self.refuse_stops("response_format")
        with blaming("response_format"):
            return Constraint.json(service.vocabulary, schema)

    def refuse_stops(self, param: str) -> None:
        if any(self.stop or ()):
            raise Refusal(f"a stop string could break the JSON that {param} asks for. Leave stop out.", param="stop")

    def settings(self, defaults: Settings, limit: int | None, constraint: Constraint | None, **more: Any) -> Settings:
        same = "temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "logit_bias", "seed"
        given: dict[str, Any] = {name: getattr(self, name) for name in same} | more | {"constraint": constraint}
        given["repetition_penalty"] = (
            self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty
        )
        # Apps that grew up with llama.cpp and vLLM say -1 for no limit.
        given["top_k"] = 0 if self.top_k == -1 else self.top_k
        given["max_tokens"] = None if limit == -1 else limit
        given["stop"] = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})


class TokenizeRequest(Struct):
    prompt: str


class DetokenizeRequest(Struct):
    tokens: list[int]
