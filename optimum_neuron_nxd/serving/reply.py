"""One generation request, from its first byte to its last. Written on ASGI, so that a token costs one `send`."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from optimum_neuron_nxd.errors import BackendError, InputError, OverloadedError
from optimum_neuron_nxd.report import log_failure
from optimum_neuron_nxd.serving import limits, openai, tgi
from optimum_neuron_nxd.serving.exchange import Exchange, Json, Piece
from optimum_neuron_nxd.serving.fields import Fields, Refusal, parse
from optimum_neuron_nxd.serving.metrics import RequestMetrics
from optimum_neuron_nxd.serving.served import Served
from optimum_neuron_nxd.serving.service import Generation, Service

_LEFT = 499  # nginx's status for a client that did not wait
_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
# ASCII only: some clients split a stream at Unicode's line separators too.
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Dialect:
    """How a protocol reports errors."""

    invalid: int
    error_body: Callable[[int, Exception], Json]

    def describe(self, error: Exception) -> tuple[int, Json]:
        if isinstance(error, InputError):
            status = getattr(error, "status", None) or self.invalid
        elif isinstance(error, OverloadedError | BackendError):
            status = 429 if isinstance(error, OverloadedError) else 503
        else:
            log_failure("A request has failed", error)
            status, error = 500, RuntimeError("The server has failed on this request. Its log says why.")
        return status, self.error_body(status, error)

    def response(self, error: Exception) -> Response:
        status, body = self.describe(error)
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
        return Response(_encode(body), status, headers, "application/json")


OPENAI, TGI = Dialect(400, openai.error_body), Dialect(422, tgi.error_body)
Reader = Callable[[Fields, Served], Exchange]


class Answer(Response):
    """Reads the body, notices a client that leaves, and counts the request."""

    def __init__(self, metrics: RequestMetrics, dialect: Dialect) -> None:
        super().__init__()
        self._metrics, self._dialect = metrics, dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), _LEFT
        try:
            if (body := await _read_body(scope, receive)) is not None:
                answering = asyncio.ensure_future(self._answer(body, scope, receive, send))
                leaving = asyncio.ensure_future(receive())  # after the body, the only message is a disconnection
                del body
                try:
                    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                    if answering.done():
                        status = answering.result()
                finally:
                    answering.cancel()
                    leaving.cancel()
        except Refusal as error:
            status = await self._refuse(error, scope, receive, send)
        self._metrics.requests.labels(scope["path"], status).inc()
        if status == 200:
            self._metrics.duration.observe(time.perf_counter() - started)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> int:
        raise NotImplementedError

    async def _refuse(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> int:
        response = self._dialect.response(error)
        error.__traceback__ = None  # its frames hold the body, in a cycle that would wait for the collector
        await response(scope, receive, send)
        return response.status_code


class Reply(Answer):
    def __init__(self, service: Service, dialect: Dialect, choose: Callable[[Json], tuple[Dialect, Reader]]) -> None:
        """`dialect` holds until the body is parsed, and `choose` can tell from it."""
        super().__init__(service.metrics, dialect)
        self._service, self._choose = service, choose

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            exchange = await self._service.prepare(self._read, body)
            del body
            with self._service.generate(exchange.task) as generation:
                if exchange.stream:
                    return await self._stream(exchange, generation, send)
                choices: list[list[Piece]] = [[] for _ in exchange.task.requests]
                async for pieces in generation:
                    for piece in pieces:
                        choices[piece.choice].append(piece)
            content = await self._service.aside(lambda: _encode(exchange.whole(choices)))
        except Exception as error:
            return await self._refuse(error, scope, receive, send)
        await Response(content, media_type="application/json")(scope, receive, send)
        return 200

    def _read(self, body: bytes) -> Exchange:
        content = parse(body)
        self._dialect, reader = self._choose(content)
        exchange = reader(Fields(content), self._service.served)
        for request in exchange.task.requests:
            self._service.served.engine.check(request)
        return exchange

    async def _stream(self, exchange: Exchange, generation: Generation, send: Send) -> int:
        def events(pieces: list[Piece]) -> bytes:
            return _events(event for piece in pieces for event in exchange.events(piece))

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
        try:
            async for pieces in generation:
                heavy = len(pieces) > limits.SEQUENCES or any(piece.prompt for piece in pieces)
                if data := await self._service.aside(events, pieces) if heavy else events(pieces):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            status, data = 200, _events(exchange.closing())
        except Exception as error:  # the status has gone out, so an event has to say it
            status, described = self._dialect.describe(error)
            data = _events([described])
        await send({"type": "http.response.body", "body": data})
        return status


def _events(events: Iterable[Any]) -> bytes:
    return "".join(f"data: {event if isinstance(event, str) else _encode(event)}\n\n" for event in events).encode()


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client leaves first."""
    declared = int(dict(scope["headers"]).get(b"content-length", 0))
    parts, size = [], 0
    while max(size, declared) <= limits.BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if not message.get("more_body") and size <= limits.BODY_BYTES:
            return b"".join(parts)
    raise Refusal(f"The body is larger than {limits.BODY_BYTES} bytes.", status=413)
