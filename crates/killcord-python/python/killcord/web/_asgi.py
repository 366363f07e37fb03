import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from killcord import _aio
from killcord._context import PATIENCE, background
from killcord._errors import Held, Refused, refusal_in
from killcord._native import Grant
from killcord.web._gate import Gate, Request, Response, _Headers, abandoned, cut_short, with_length

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# How much of a held request's body is read, to see whether its caller is still there.
_READ_AHEAD_BYTES = 64 * 1024
_LAST_MESSAGES = {"http.response.pathsend", "websocket.close"}


class _Exchange:
    """One request's messages, and how far its response has got."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._read_ahead: deque[Message] = deque()
        self.grant: Grant | None = None
        self.has_begun = self.is_over = self.caller_has_left = False

    async def receive(self) -> Message:
        if self._read_ahead:
            return self._read_ahead.popleft()
        with background():
            message = await self._receive()
        # A server also says this of every response that is complete.
        self.caller_has_left |= message["type"].endswith(".disconnect") and not self.is_over
        return message

    async def send(self, message: Message) -> None:
        # An application that swallowed its cancellation must not seem to have finished.
        if self.grant and not self.is_over and (stop := self.grant._ended()):
            raise stop
        is_last_body = message["type"].endswith(".body") and not message.get("more_body")
        self.has_begun = True
        self.is_over |= is_last_body or message["type"] in _LAST_MESSAGES
        # The server may start this connection's next request from here, and that is not our work.
        with background():
            await self._send(message)

    async def watch_the_caller(self) -> None:
        room = _READ_AHEAD_BYTES
        while room > 0 and not self.caller_has_left:
            self._read_ahead.append(message := await self._receive())
            self.caller_has_left = message["type"] == "http.disconnect"
            room -= len(message.get("body", b"")) + 64

    async def reply(self, kind: str, response: Response) -> None:
        if kind == "websocket":
            # Before the handshake's end, the server makes a 403 of it.
            code = 1013 if response.status == 503 else 1008
            return await self._send({"type": "websocket.close", "code": code})
        headers = [
            (n.lower().encode("latin-1"), v.encode("latin-1")) for n, v in with_length(response)
        ]
        await self._send(
            {"type": "http.response.start", "status": response.status, "headers": headers}
        )
        await self._send({"type": "http.response.body", "body": response.body})


class ASGIMiddleware(Gate):
    """Makes each request an action, until the application returns. Make it the outermost.

    `scope` is a function of a `Request`, which gives the scopes to add to the guard's own. A held
    request waits for `wait` seconds at most. `refuse` makes the reply to a stop or a hold. The
    paths in `exempt` are not guarded.
    """

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            await self.app(scope, receive, send)
            return
        exchange = _Exchange(receive, send)
        token = PATIENCE.set(lambda held: None if exchange.has_begun else self._patience(held))
        try:
            await self._serve(scope, exchange)
        except BaseException as error:
            if (refused := refusal_in(error)) is None:
                raise
            await self._end(scope["type"], exchange, refused)
        finally:
            exchange.has_begun = True
            PATIENCE.reset(token)

    async def _serve(self, scope: Message, exchange: _Exchange) -> None:
        if scope["path"] in self._exempt:
            await self.app(scope, exchange.receive, exchange.send)
            return
        headers = _Headers((n.decode("latin-1"), v.decode("latin-1")) for n, v in scope["headers"])
        request = Request(scope.get("method", "GET"), scope["path"], headers, scope)
        if isinstance(grant := self._grant(request), Response):
            return await exchange.reply(scope["type"], grant)
        try:
            grant.check()
        except Held as held:
            await self._wait_out(held, grant, exchange, watch=scope["type"] == "http")
        if exchange.caller_has_left:
            return
        async with grant.action(f"{request.method} {request.path}", wait=0) as action:
            self._admitted()
            exchange.grant = grant
            await self.app(scope, exchange.receive, exchange.send)
            if exchange.caller_has_left or not exchange.is_over:
                abandoned(action)

    async def _wait_out(self, held: Held, grant: Grant, exchange: _Exchange, watch: bool) -> None:
        if not (patience := self._patience(held)):
            raise held
        watching = asyncio.ensure_future(exchange.watch_the_caller() if watch else asyncio.sleep(0))
        try:
            await _aio.wait_out(self._guard, grant.check, patience)
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def _end(self, kind: str, exchange: _Exchange, refused: Refused) -> None:
        if exchange.is_over:
            return
        if exchange.has_begun and kind == "http":
            raise cut_short(refused) from None
        await exchange.reply(kind, self._refuse(refused))
