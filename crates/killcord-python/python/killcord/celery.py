"""For Celery: `killcord.celery.install(app, scope)`, in publishers and consumers alike."""

import contextlib
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from celery import bootsteps, signals, states
from celery._state import get_current_worker_task
from celery.exceptions import Ignore, TaskRevokedError

from killcord import Client, Error, Grant, Guard, Held, Invalid, Stopped, _native
from killcord._connect import as_list
from killcord._context import CURRENT
from killcord._errors import refusal_in

__all__ = ["HEADER", "install"]

HEADER = "killcord_ticket"

_LOG = logging.getLogger("killcord")
_BETWEEN_LOOKS = 0.1
# A ticket newer than the consumer's view needs one renewal.
_RENEWAL_PATIENCE = 2.0
_TRY_AGAIN_AFTER = 1.0


def install(
    app: Any,
    scope: str | Iterable[str],
    *,
    watch: str | Iterable[str] | None = None,
    require_tickets: bool = False,
    wait: float = 0.0,
    lease: float = 5.0,
) -> None:
    """Stamps each task with the current grant's ticket, and makes this app's workers honour it.

    `scope` is the consumer's own. It watches all that its token allows, unless `watch` says less.
    A held task waits `wait` seconds in its worker, and then goes back on the queue.
    """
    signals.before_task_publish.connect(_stamp, weak=False, dispatch_uid="killcord")
    signals.task_postrun.connect(_leave, weak=False, dispatch_uid="killcord")

    # Unlike a signal's handler, a step that fails keeps the worker from starting unguarded.
    class Join(bootsteps.Step):  # type: ignore[misc]
        def __init__(self, worker: Any, **_options: Any) -> None:
            roots = (
                Client()._get("/v1/whoami")["token"]["scopes"] or None
                if watch is None
                else as_list(watch)
            )
            guard = _native.connect(
                as_list(scope), roots, worker.hostname, lease, 10.0, None, None, None
            )
            worker.killcord_guard = guard
            gate = _Gate(guard, require_tickets, wait)
            for task in app.tasks.values():
                task.__class__ = type(
                    type(task).__name__,
                    (_Guarded, type(task)),
                    {"_killcord": gate, "__module__": task.__module__},
                )

    app.steps["worker"].add(Join)
    app.steps["consumer"].add(_Intake)


def _stamp(headers: dict[str, Any], **_details: Any) -> None:
    grant, task = CURRENT.get(), get_current_worker_task()
    running: _Running | None = task and getattr(task.request, "killcord_running", None)
    if running and grant in (None, running.grant):
        ticket: str | None = running.ticket
    else:
        ticket = grant.ticket if grant else os.environ.get("KILLCORD_TICKET")
    # A retry has its own already. Never replace one: that would launder the work.
    if ticket:
        own = headers.get(HEADER)
        headers[HEADER] = ticket if own in (None, ticket) else _native.join_tickets(own, ticket)


@dataclass
class _Running:
    grant: Grant
    # What its children inherit. It leaves out the consumer's scopes, as they may run elsewhere.
    ticket: str
    action: contextlib.ExitStack


def _leave(task: Any, **_details: Any) -> None:
    if running := vars(task.request).pop("killcord_running", None):
        running.action.close()


@dataclass
class _Gate:
    guard: Guard
    require_tickets: bool
    wait: float

    def admit(self, task: Any) -> _Running:
        ticket = (task.request.headers or {}).get(HEADER)
        if ticket is None and self.require_tickets:
            _revoke(task, "it has no ticket, and this consumer requires one")
        try:
            grant = self.guard.grant() if ticket is None else self._redeem(task, ticket)
            action = contextlib.ExitStack()
            action.enter_context(grant.action(f"{task.name}[{task.request.id}]", wait=self.wait))
        except Held:
            _put_back(task, _TRY_AGAIN_AFTER if _is_free(self.guard) else None)
        except Stopped as stop:
            void = ticket and self.guard._ticket_refusal(ticket)
            # Without an epoch it may only be ahead of the view, unless redeeming found the same.
            if void and (void.epoch or str(void) == str(stop)):
                _revoke(task, str(void))
            _put_back(task, None)
        if ticket is None:
            _LOG.warning(
                "%s[%s] has no ticket, and runs under a fresh grant", task.name, task.request.id
            )
        return _Running(grant, ticket or grant.ticket, action)

    def _redeem(self, task: Any, ticket: object) -> Grant:
        try:
            _native.join_tickets(str(ticket), str(ticket))
        except Invalid as error:
            _revoke(task, str(error))
        try:
            try:
                return self.guard.redeem(str(ticket), wait=self.wait)
            except Held as held:
                return self.guard.redeem(str(ticket), wait=0 if held.epoch else _RENEWAL_PATIENCE)
        except Invalid as error:
            _LOG.error(
                "%s[%s] stays queued: %s. Allow that scope in the token, and in any `watch`",
                task.name,
                task.request.id,
                error,
            )
            _put_back(task, _TRY_AGAIN_AFTER)


def _revoke(task: Any, why: str) -> NoReturn:
    _LOG.warning("%s[%s] is revoked: %s", task.name, task.request.id, why)
    # `Ignore` alone would leave the result pending for ever, and so the rest of its chain.
    error = TaskRevokedError(f"killcord: {why}")
    task.backend.mark_as_failure(
        task.request.id, error, request=task.request, call_errbacks=False, state=states.REVOKED
    )
    raise Ignore


def _put_back(task: Any, countdown: float | None) -> NoReturn:
    """By now the message is usually acknowledged, so it is published again, with the same id."""
    task.signature_from_request(countdown=countdown).apply_async()
    raise Ignore


def _is_free(guard: Guard) -> bool:
    try:
        guard.grant().check()
    except (Held, Stopped):
        return False
    return True


class _Guarded:
    _killcord: _Gate
    request: Any

    def before_start(self, *args: Any, **kwargs: Any) -> None:
        self.request.killcord_running = self._killcord.admit(self)
        self._converting(super().before_start, *args, **kwargs)  # type: ignore[misc]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        running = vars(self.request).get("killcord_running")
        call = super().__call__  # type: ignore[misc]
        return self._converting(call, *args, **kwargs) if running else call(*args, **kwargs)

    def _converting(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            # Let through, it would end the pool's process.
            if (refusal := refusal_in(error)) is None:
                raise
            if isinstance(refusal, Stopped):
                _revoke(self, str(refusal))
            raise Error(f"the task gave up while it was held: {refusal}") from None


class _Intake(bootsteps.StartStopStep):  # type: ignore[misc]
    """Takes no messages while the consumer is stopped or held, which leaves them to others."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None

    def start(self, consumer: Any) -> None:
        was_free = True

        def look() -> None:
            nonlocal was_free
            if (free := _is_free(consumer.controller.killcord_guard)) != was_free:
                was_free = free
                _LOG.warning(
                    "this consumer %s",
                    "takes tasks again" if free else "is stopped or held, and takes no tasks",
                )
                consumer.call_soon(
                    consumer.task_consumer.consume if free else consumer.task_consumer.cancel
                )

        self._timer = consumer.timer.call_repeatedly(_BETWEEN_LOOKS, look)

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()

    shutdown = stop
