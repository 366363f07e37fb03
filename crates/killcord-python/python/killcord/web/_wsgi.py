import contextlib
import contextvars
import http.client
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from killcord._context import PATIENCE
from killcord._errors import Held, Stopped, refusal_in
from killcord._native import Action
from killcord.web._gate import Gate, Request, Response, _Headers, abandoned, cut_short, with_length

Environ = dict[str, Any]
StartResponse = Callable[..., Callable[[bytes], object]]


class WSGIMiddleware(Gate):
    """Makes each request an action, until its body is closed. Make it the outermost.

    `scope` is a function of a `Request`, which gives the scopes to add to the guard's own. A held
    request waits for `wait` seconds at most. `refuse` makes the reply to a stop or a hold. The
    paths in `exempt` are not guarded.
    """

    def __call__(self, environ: Environ, start_response: StartResponse) -> Iterable[bytes]:
        return _Body(_Exchange(self, environ, start_response))


def _request(environ: Environ) -> Request:
    sent = (it for it in environ.items() if it[0].startswith(("HTTP_", "CONTENT_")))
    headers = _Headers(
        (name.removeprefix("HTTP_").replace("_", "-"), value) for name, value in sent
    )
    path = environ.get("PATH_INFO", "").encode("latin-1").decode(errors="replace")
    return Request(environ["REQUEST_METHOD"], path, headers, environ)


def _caller_has_left(environ: Environ) -> bool:
    """WSGI has no way to ask, but gunicorn and Werkzeug show their socket."""
    connection = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if connection is None:
        return False
    established = 1
    with contextlib.suppress(OSError):
        if connection.family == socket.AF_UNIX:
            return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        return bool(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != established)
    return False


class _Body:
    """Ends its request when it is dropped, since some servers forget `close` after a reset.

    The exchange cannot do that itself: its own context and application keep it alive.
    """

    def __init__(self, exchange: "_Exchange") -> None:
        self._exchange = exchange

    def __iter__(self) -> "_Body":
        return self

    def __next__(self) -> bytes:
        return self._exchange.next_chunk()

    def close(self) -> None:
        self._exchange.close()

    __del__ = close


class _Exchange:
    """One request. It runs in a context of its own, so no grant stays on the server's thread."""

    def __init__(self, gate: Gate, environ: Environ, start_response: StartResponse) -> None:
        self._gate, self._start_response = gate, start_response
        self._context = contextvars.copy_context()
        self._action: Action | None = None
        self._body: Iterable[bytes] = ()
        self._chunks: Iterator[bytes] = iter(())
        # It is kept back until the first chunk, so that a refusal can still take its place.
        self._head: tuple[Any, ...] = ()
        self._write: Callable[[bytes], object] | None = None
        self._error: BaseException | None = None
        self._is_closed = self._is_over = False
        try:
            self._context.run(self._converting, self._call, environ)
        except BaseException:
            self.close()
            raise

    def _call(self, environ: Environ) -> None:
        request = _request(environ)
        PATIENCE.set(
            lambda held: None if self._write or self._is_closed else self._gate._patience(held)
        )
        if request.path not in self._gate._exempt:
            if isinstance(grant := self._gate._grant(request), Response):
                return self._reply(grant)
            try:
                grant.check()
                hold = None
            except Held as held:
                hold = held
            self._action = grant.action(f"{request.method} {request.path}").__enter__()
            self._gate._admitted()
            if hold and _caller_has_left(environ):
                raise hold
        self._body = self._gate.app(environ, self._start)
        self._chunks = iter(self._body)

    def _converting(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            return step(*args)
        except BaseException as error:
            self._error = error
            # Let through, it would end the server's worker.
            if (refused := refusal_in(error)) is None:
                raise
            if self._write:
                raise cut_short(refused) from None
            return self._reply(self._gate._refuse(refused))

    def _reply(self, response: Response) -> None:
        reason = http.client.responses.get(response.status, "Refused")
        self._write = self._start_response(f"{response.status} {reason}", with_length(response))
        self._chunks = iter([response.body])

    def _start(self, *head: Any, exc_info: Any = None) -> Callable[[bytes], object]:
        self._head = (*head, exc_info) if exc_info else head
        if self._write:
            # Too late for other headers, so the server raises the application's error.
            self._start_response(*self._head)
        return lambda data: self._begin()(data)

    def _begin(self) -> Callable[[bytes], object]:
        self._write = self._write or self._start_response(*self._head[:2])
        return self._write

    def _step(self) -> bytes | None:
        self._raise_if_stopped()
        chunk = next(self._chunks, None)
        if chunk is not None or not self._write:
            self._raise_if_stopped()
        if chunk != b"" or self._head:
            self._begin()
        return chunk

    def _raise_if_stopped(self) -> None:
        if self._action and (stop := self._action.grant._ended()):
            raise stop

    def next_chunk(self) -> bytes:
        chunk = None if self._error else self._context.run(self._converting, self._step)
        if self._error:
            # All that is left to send is the refusal.
            chunk = next(self._chunks, None)
        if chunk is None:
            self._is_over = True
            raise StopIteration
        return bytes(chunk)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._context.run(self._close)

    def _close(self) -> None:
        try:
            getattr(self._body, "close", tuple)()
        except BaseException as error:
            self._error = error
            if refusal_in(error) is None:
                raise
        finally:
            error_seen, self._error = self._error, None
            with contextlib.suppress(Stopped):
                if self._action:
                    if not self._is_over:
                        abandoned(self._action)
                    self._action.__exit__(None, error_seen, None)
