"""Errors as OpenAI's API words them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from fastapi import Response

from gabctl.errors import InputError
from gabctl.infer.conversation import TooLongError
from gabctl.infer.settings import SettingError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


class Refusal(InputError):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: InputError) -> Refusal:
        if isinstance(error, Refusal):
            return error
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return cls(str(error), param=error.name if isinstance(error, SettingError) else None, code=code)

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def refuse_if(demanded: object, param: str, what: str) -> None:
    if demanded:
        raise Refusal(f"this model cannot {what}. Leave that out of {param}.", param=param, code="unsupported_value")


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name the field of the request that any `InputError` comes from."""
    try:
        yield
    except InputError as error:
        raise Refusal(f"{param}: {error}", param=param) from None
