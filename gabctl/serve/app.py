"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gabctl.errors import InputError
from gabctl.serve.chat import ChatRequest
from gabctl.serve.completions import CompletionRequest
from gabctl.serve.guard import Guard
from gabctl.serve.refusals import Refusal, json_response
from gabctl.serve.requests import DetokenizeRequest, TokenizeRequest, parse
from gabctl.serve.service import Service

BODY_BYTES = 1 << 20
BODY_SECONDS = 30

_PAGE = {f"/{file.name}".replace("index.html", ""): file for file in files(__package__).joinpath("page").iterdir()}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_SHOWN_DEFAULTS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def _read[Body](request: Request, kind: type[Body]) -> Body:
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > BODY_BYTES:
                    raise Refusal(f"the body is larger than the limit of {BODY_BYTES:,} bytes. Send less.", 413)
    except TimeoutError, ClientDisconnect:
        raise Refusal(f"the body did not arrive within {BODY_SECONDS} seconds.", 408) from None
    return parse(bytes(data), kind)


async def _until_closed(request: Request) -> None:
    """The server says `disconnect` both when the client has left and when the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, InputError):
        return Refusal.of(error).response()
    if isinstance(error, HTTPException):
        instead = "Call POST /v1/chat/completions instead (client.chat.completions.create), or POST /v1/completions."
        return Refusal(
            f"this server has no {request.method} {request.url.path}. {instead}", error.status_code
        ).response()
    return Refusal("the server failed; its log has the cause.", 500).response()


def _page_file(file: Traversable) -> Callable[[], Awaitable[Response]]:
    content, media_type = file.read_bytes(), _MEDIA_TYPES.get(file.name.rpartition(".")[2])

    async def respond() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return respond


def build_app(service: Service, api_key: str | None) -> FastAPI:
    handlers: dict[Any, Any] = dict.fromkeys((InputError, HTTPException, Exception), _refuse)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.add_middleware(Guard, api_key=api_key, public={*_PAGE, "/health"})
    for path, file in _PAGE.items():
        app.get(path)(_page_file(file))
    vocabulary, defaults = service.vocabulary, service.defaults(service.context)
    model = {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "gabctl",
        "max_model_len": service.context,
        "chat": vocabulary.can_chat,
        "think": bool(service.think) if vocabulary.can_chat and vocabulary.template.trace else None,
        "defaults": {name: getattr(defaults, name) for name in _SHOWN_DEFAULTS} | {"think": service.think},
    }

    async def respond(request: Request, body: ChatRequest | CompletionRequest) -> Response:
        completion = await service.call(partial(body.plan, service))
        submission = service.submit(completion.replies, partial(_until_closed, request), streams=bool(body.stream))
        if not body.stream:
            return json_response(await completion.whole(submission))
        events = completion.events(submission, bool(body.stream_options and body.stream_options.include_usage))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, await _read(request, ChatRequest))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await respond(request, await _read(request, CompletionRequest))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        if name != service.name:
            raise Refusal(f"the only model here is {service.name}.", 404, param="model", code="model_not_found")
        return json_response(model)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok", "replies": service.outstanding})

    # These three are vLLM's, through which lm-evaluation-harness finds a server's tokenizer.
    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(
            {"eos_token": "\n" if (end := vocabulary.separator) is None else vocabulary.tokens[end].decode()}
        )

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await _read(request, TokenizeRequest)
        return json_response({"tokens": (await service.call(partial(vocabulary.encode, body.prompt))).tolist()})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await _read(request, DetokenizeRequest)
        return json_response({"prompt": vocabulary.decode(body.tokens).decode(errors="replace")})

    return app
