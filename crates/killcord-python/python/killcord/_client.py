"""The operator's commands, for scripts and monitors."""

import difflib
import json
import logging
import secrets
import time
from collections.abc import Iterable
from typing import Any

from killcord._errors import Invalid, Unreachable
from killcord._native import _Api, segment

Json = dict[str, Any]

_LOG = logging.getLogger("killcord")
# Time, after the last lease ends, for the verdict to be stored and fetched.
_SLACK = 2.0
_MOST_PER_REQUEST = 1000
# How the scope of a stop on a worker's name begins.
BY_NAME = "@worker/"


class Client:
    """Calls a controller. Results are the JSON of the HTTP API, as dictionaries."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._api = _Api(url, token)

    def stop(
        self,
        scope: str | None = None,
        *,
        all: bool = False,
        worker: str | None = None,
        reason: str | None = None,
        id: str | None = None,
        now: bool = False,
        timeout: float | None = None,
    ) -> Json:
        """Commits a stop, and returns its verdict once that is settled or `timeout` has passed.

        The verdict is that one stop's history, and stays `stopped` after a resume. To learn whether
        the work is stopped now, call `is_stopped`.
        """
        return self._hold(
            "stop", _target(scope, all, worker) | {"reason": reason, "now": now}, id, timeout
        )

    def pause(
        self,
        scope: str | None = None,
        *,
        all: bool = False,
        worker: str | None = None,
        reason: str | None = None,
        id: str | None = None,
        timeout: float | None = None,
    ) -> Json:
        """Like `stop`, but the work goes on after the resume."""
        return self._hold("pause", _target(scope, all, worker) | {"reason": reason}, id, timeout)

    def is_stopped(
        self, scope: str | None = None, *, all: bool = False, allow_unmatched: bool = False
    ) -> bool:
        """Whether it is proved, as of now, that no work under `scope` is running or can start.

        That takes a stop that covers the scope, is in force, is `stopped`, and matched something,
        and that no observer has joined there since.
        """
        stops = self._in_force(covering=_one_of(scope, all))
        return any(
            (stop["kind"], stop["state"]) == ("stop", "stopped")
            and (stop["matched"] or allow_unmatched)
            and not stop.get("observers_since")
            for stop in stops
        )

    def resume(
        self,
        scope: str | int | None = None,
        *,
        all: bool = False,
        worker: str | None = None,
        epoch: int | Iterable[int] | None = None,
        reason: str | None = None,
    ) -> list[int]:
        """Lifts what was placed on exactly `scope`, on everything, on `worker`, or at `epoch`.

        A number in place of the scope is an epoch. Returns the epochs that were lifted.
        """
        if all + sum(it is not None for it in (scope, worker, epoch)) != 1 or scope == "*":
            raise Invalid("give one of a scope, `all=True`, `worker` or `epoch`")
        if worker is not None:
            scope = BY_NAME + segment(worker.strip())
        if isinstance(scope, bool) or not isinstance(scope, str | int | None):
            raise Invalid(f"{scope!r} is neither a scope nor an epoch; several go in `epoch=`")
        if isinstance(scope, int):
            epochs = [scope]
        elif epoch is None:
            epochs = [stop["epoch"] for stop in self._in_force(on=_one_of(scope, all))]
            if not epochs:
                self._warn_of_nearest(_one_of(scope, all))
        else:
            epochs = [epoch] if isinstance(epoch, int) else list(epoch)
        lifted: list[int] = []
        for start in range(0, len(epochs), _MOST_PER_REQUEST):
            batch = epochs[start : start + _MOST_PER_REQUEST]
            resumed = self._post("/v1/resumes", {"epochs": batch, "reason": reason})
            lifted += resumed["lifted"]
            for warning in resumed.get("warnings", ()):
                _LOG.warning("%s", warning)
        return lifted

    def status(
        self,
        about: str | None = None,
        *,
        limit: int | None = None,
        stops_cursor: int | None = None,
        workers_cursor: int | None = None,
    ) -> Json:
        """A page of the stops in force and of the workers, for a scope or a worker's name."""
        return self._get(
            "/v1/status",
            about=about,
            limit=limit,
            stops_cursor=stops_cursor,
            workers_cursor=workers_cursor,
        )

    def verdict(self, epoch: int, *, wait: float = 0.0) -> Json:
        """The verdict of a stop or a pause, after waiting up to `wait` seconds for it to settle."""
        return self._get(f"/v1/stops/{epoch:d}", wait, wait=f"{wait * 1000:.0f}ms")

    def _hold(self, kind: str, request: Json, id: str | None, timeout: float | None) -> Json:
        began, id = time.monotonic(), secrets.token_hex(8) if id is None else id
        try:
            verdict = self._post(f"/v1/{kind}s", {**request, "id": id})
        except Unreachable as error:
            raise Unreachable(
                f"the {kind} is not known to be committed; repeat it with id={id!r}: {error}"
            ) from None
        until = began + (verdict["leases_end_ms"] / 1000 + _SLACK if timeout is None else timeout)
        while not verdict["lifted"] and _awaited(verdict):
            if (left := until - time.monotonic()) <= 0:
                break
            try:
                newer = self.verdict(verdict["epoch"], wait=min(left, 1.0))
            except Unreachable:
                # The last verdict is still true.
                time.sleep(0.1)
                continue
            # After a recovery the same epoch could name another record.
            if newer["id"] != verdict["id"]:
                break
            verdict = {key: verdict[key] for key in verdict.keys() & {"warnings", "near"}} | newer
        title = f"{kind} {verdict['epoch']} on {verdict['scope']}"
        if verdict["lifted"]:
            _LOG.warning(
                "%s has been lifted, so nothing is in force from it; use another id", title
            )
        elif observers := verdict.get("observers"):
            _LOG.warning("%s does not bind the %d workers that only observe", title, observers)
        elif not (verdict["matched"] or verdict["counts"]["waiting"]):
            _LOG.warning("%s matched nothing; check the scope", title)
        return verdict

    def _warn_of_nearest(self, typed: str) -> None:
        in_force = {stop["scope"] for stop in self.status(limit=_MOST_PER_REQUEST)["stops"]}
        if nearest := difflib.get_close_matches(typed.lower(), in_force, cutoff=0):
            _LOG.warning("nothing to lift on %r; in force nearby: %s", typed, ", ".join(nearest))

    def _in_force(self, **query: str) -> list[Json]:
        stops: list[Json] = []
        cursor = None
        while True:
            page = self._get("/v1/status", limit=_MOST_PER_REQUEST, stops_cursor=cursor, **query)
            if page["trouble"]:
                raise Unreachable(page["trouble"]["message"])
            stops += page["stops"]
            if (cursor := page["stops_cursor"]) is None:
                return stops

    def _get(self, route: str, patience: float = 0.0, /, **query: object) -> Json:
        given = {key: str(value) for key, value in query.items() if value is not None}
        return dict(json.loads(self._api.get(route, given, patience)))

    def _post(self, route: str, body: Json) -> Json:
        return dict(json.loads(self._api.post(route, json.dumps(body), 0.0)))


def _target(scope: str | None, all: bool, worker: str | None) -> Json:
    # An older controller refuses a field that it does not know, even an empty one.
    return {"scope": scope, "all": all} | ({} if worker is None else {"worker": worker})


def _awaited(verdict: Json) -> int:
    counts = verdict["counts"]
    return int(counts["waiting"] + counts["draining"] - verdict.get("observers", 0))


def _one_of(scope: str | None, all: bool) -> str:
    if (scope is not None) == all or scope == "*":
        raise Invalid("give either a scope or `all=True`")
    return "*" if scope is None else scope
