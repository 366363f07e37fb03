"""What the two kinds of middleware share: a request's grant, its wait, and its refusal."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from killcord._connect import as_list
from killcord._errors import Error, Held, Invalid, Refused
from killcord._native import Action, Grant, Guard

_LOG = logging.getLogger("killcord")
_REMEMBERED_HOLDS = 1000


class _Headers(Mapping[str, str]):
    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._values: dict[str, str] = {}
        for name, value in pairs:
            earlier = self._values.get(name := name.lower())
            self._values[name] = value if earlier is None else f"{earlier},{value}"

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Request:
    """What the `scope` function is given."""

    method: str
    path: str
    headers: Mapping[str, str]
    """Their names are in any letter case."""
    raw: Mapping[str, Any]
    """The ASGI scope, or the WSGI environment."""


@dataclass(frozen=True)
class Response:
    """What the `refuse` function returns."""

    status: int
    headers: Mapping[str, str]
    body: bytes


def _json(status: int, code: str, message: str, epoch: int | None = None) -> Response:
    error = {"code": code, "message": message, "epoch": epoch}
    retry = {"retry-after": "2"} if status == 503 else {}
    headers = {"content-type": "application/json", **retry}
    return Response(status, headers, json.dumps({"error": error}).encode())


def refusal(refused: Refused) -> Response:
    """The default reply. It leaves out the scope and the reason, which are not for every caller."""
    if isinstance(refused, Held):
        return _json(503, "killcord_held", "this work is on hold; try again", refused.epoch)
    return _json(403, "killcord_stopped", "this work has been stopped", refused.epoch)


class Gate:
    def __init__(
        self,
        app: Any,
        guard: Guard,
        *,
        scope: Callable[[Request], str | Iterable[str] | None] | None = None,
        wait: float = 1.0,
        refuse: Callable[[Refused], Response] = refusal,
        exempt: str | Iterable[str] = ("/health", "/healthz"),
    ) -> None:
        if not (scope is None or callable(scope)):
            raise Invalid("`scope` takes a function of the request")
        if not wait >= 0:
            raise Invalid(f"wait must be a number of seconds, not {wait}")
        self.app, self._guard, self._scope, self._wait = app, guard, scope, wait
        self._refuse, self._exempt = refuse, frozenset(as_list(exempt))
        # When each pause, or the lapse, first held a request.
        self._held_since: dict[int | None, float] = {}

    def _grant(self, request: Request) -> Grant | Response:
        scopes = self._scope(request) if self._scope else None
        try:
            grant = self._guard._grant_now()
            for scope in () if scopes is None else as_list(scopes):
                grant = grant.derive(scope)
        except Invalid as error:
            _LOG.error("killcord: a request was refused, since its scope cannot be used: %s", error)
            return _json(400, "killcord_invalid", "this request has no usable scope")
        return grant

    def _patience(self, held: Held | None) -> float:
        """Counted from the hold's first request. If each waited in its turn, they would fill the
        server, and the queue behind them would run long after its callers had left."""
        if held is None:
            return self._wait
        if len(self._held_since) > _REMEMBERED_HOLDS:
            self._held_since.clear()
        now = time.monotonic()
        return max(0.0, self._held_since.setdefault(held.epoch, now) + self._wait - now)

    def _admitted(self) -> None:
        self._held_since.pop(None, None)


def abandoned(action: Action) -> None:
    """What a request leaves running when its caller goes was never meant to outlive it."""
    if work := action._work:
        work.fail()


def cut_short(refused: Refused) -> Error:
    """Makes the server drop the connection, so that half a response is not taken for the whole."""
    return Error(f"a response was cut short: {refused}")


def with_length(response: Response) -> list[tuple[str, str]]:
    given = [it for it in response.headers.items() if it[0].lower() != "content-length"]
    return [*given, ("content-length", str(len(response.body)))]
