"""For Celery: `killcord.celery.install(app, scope)`, in publishers and consumers alike."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import celery.app.trace
import celery.worker.consumer.consumer
from celery import bootsteps, signals, states
from celery._state import get_current_worker_task
from celery.exceptions import Ignore, TaskRevokedError

from killcord import Action, Client, Grant, Guard, _dead_letters, _native
from killcord._client import BY_NAME
from killcord._connect import as_list, join
from killcord._context import current_grant, innermost, outward
from killcord._dead_letters import HEADER, replay
from killcord._errors import Denied, Error, Held, Invalid, Stopped, Unreachable, refusal_in
from killcord._starting import raise_if_cut
from killcord._wrapping import Original, wrap

__all__ = ["HEADER", "install", "replay"]

_SETTING = "killcord_gate"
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
    mode: str | None = None,
    dead_letter: str | None = None,
) -> None:
    """Stamps each task with the current grant's ticket, and makes this app's workers honour it.

    `scope` is the consumer's own. It watches all that its token allows, unless `watch` says less.
    A held task waits `wait` seconds in its worker, and then goes back on the queue. A revoked task
    is copied to the queue `dead_letter`, for `replay`.
    """
    _hook_celery()

    # Unlike a signal's handler, a step that fails keeps the worker from starting unguarded.
    class Join(bootsteps.Step):  # type: ignore[misc]
        def __init__(self, worker: Any, **_options: Any) -> None:
            roots = _allowed_roots(mode) if watch is None else as_list(watch)
            gate = _Gate(
                as_list(scope),
                roots,
                worker.hostname,
                lease,
                require_tickets,
                wait,
                mode,
                dead_letter,
            )
            worker.killcord_guard = gate.guard
            # The settings are all of the app that reaches a pool's spawned process.
            worker.app.conf[_SETTING] = gate

    app.steps["worker"].add(Join)
    app.steps["consumer"].add(_Intake)


def _allowed_roots(mode: str | None) -> list[str] | None:
    mode = (mode or os.environ.get("KILLCORD_MODE", "")).strip().lower()
    try:
        return None if mode == "off" else Client()._get("/v1/whoami")["token"]["scopes"] or None
    except Error as error:
        if mode != "observe":
            raise
        _LOG.warning(
            "killcord: watching everything; if the token has scopes, give `watch`: %s", error
        )
        return None


def _hook_celery() -> None:
    signals.before_task_publish.connect(_stamp, weak=False, dispatch_uid="killcord")
    signals.task_postrun.connect(_leave, weak=False, dispatch_uid="killcord")
    # No task runs without a tracer, however late and in whichever process it was registered.
    for module in celery.app.trace, celery.worker.consumer.consumer:
        wrap(module, "build_tracer", _build_tracer)


def _build_tracer(original: Original, name: str, task: Any, *args: Any, **options: Any) -> Any:
    gate = (options.get("app") or task.app).conf.get(_SETTING)
    # A registry may hold a proxy for the task.
    real = getattr(task, "_get_current_object", lambda: task)()
    if gate and not isinstance(real, _Guarded):
        members = {"_killcord": gate, "__module__": real.__module__}
        real.__class__ = type(type(real).__name__, (_Guarded, type(real)), members)
    return original(name, task, *args, **options)


def _stamp(headers: dict[str, Any], **_details: Any) -> None:
    # A retry has its own already. Never replace one: that would launder the work.
    if ticket := _joined(headers.get(HEADER), _ticket_to_pass_on()):
        headers[HEADER] = ticket


def _joined(first: str | None, second: str | None) -> str | None:
    if first and second and first != second:
        return _native.join_tickets(first, second)
    return first or second


def _ticket_to_pass_on() -> str | None:
    """A consumer passes on none of its own scopes, since the work may run on another."""
    grant, task = current_grant(), get_current_worker_task()
    if not isinstance(task, _Guarded):
        return grant.ticket if grant else os.environ.get("KILLCORD_TICKET")
    running: _Running | None = getattr(task.request, "killcord_running", None)
    return running.ticket_for(grant) if running else None


@dataclass
class _Running:
    action: Action
    # The task's own, without the consumer's scopes.
    ticket: str

    def ticket_for(self, grant: Grant | None) -> str:
        if grant in (None, self.action.grant):
            return self.ticket
        return _native.rebase_ticket(grant.ticket, self.action.grant.ticket, self.ticket)


# The task that each running action is.
_RUNNING: dict[Action, _Running] = {}


def _leave(task: Any, state: str | None, **_details: Any) -> None:
    if running := vars(task.request).pop("killcord_running", None):
        del _RUNNING[running.action]
        error = Error(state) if state in (None, states.FAILURE) else None
        # Let through, it would end the pool's process.
        with contextlib.suppress(Stopped):
            running.action.__exit__(None, error, None)


def _start(grant: Grant, task: Any, ticket: str, wait: float | None) -> _Running:
    action = grant.action(f"{task.name}[{task.request.id}]", wait=wait).__enter__()
    return _RUNNING.setdefault(action, _Running(action, ticket))


def _gate_in_a_spawned_process(*options: Any) -> "_Gate":
    _hook_celery()
    return _Gate(*options)


@dataclass
class _Gate:
    scopes: list[str]
    roots: list[str] | None
    name: str
    lease: float
    require_tickets: bool
    wait: float
    mode: str | None
    dead_letter: str | None

    @functools.cached_property
    def guard(self) -> Guard:
        return join(self.scopes, self.roots, self.name, self.lease, mode=self.mode)

    def __reduce__(self) -> tuple[Any, ...]:
        name = f"{self.name[:150]}:spawned"
        options = self.scopes, self.roots, name, self.lease, self.require_tickets, self.wait
        return _gate_in_a_spawned_process, (*options, self.mode, self.dead_letter)

    def admit_eagerly(self, task: Any) -> _Running:
        """`task.apply()` is part of its caller's work, so a refusal is the caller's to handle."""
        grant, given = current_grant(), (task.request.headers or {}).get(HEADER)
        callers = (_RUNNING.get(block) for block in outward(innermost()))  # type: ignore[arg-type]
        caller = next(filter(None, callers), None)
        inherited = caller.ticket_for(grant) if caller else grant and grant.ticket
        ticket = _joined(given, inherited)
        grant = self.guard.redeem(ticket) if ticket else self.guard.grant()
        return _start(grant, task, ticket or grant.ticket, None)

    def admit(self, task: Any) -> _Running:
        ticket = (task.request.headers or {}).get(HEADER)
        if flaw := self._flaw_in(ticket):
            if self.guard.mode in ("enforce", "fail-open"):
                _revoke(task, flaw)
            _LOG.warning("%s[%s] would have been revoked: %s", task.name, task.request.id, flaw)
            ticket = None
        try:
            grant = self.guard.grant() if ticket is None else self._redeem(task, ticket)
            running = _start(grant, task, ticket or grant.ticket, self.wait)
        except Held:
            _put_back(task, _TRY_AGAIN_AFTER if _is_free(self.guard) else None)
        except Stopped as stop:
            void = ticket and self.guard._ticket_refusal(ticket)
            # Without an epoch it may only be ahead of the view, unless redeeming found the same.
            if void and (void.epoch or str(void) == str(stop)):
                _revoke(task, str(void))
            _put_back(task, None)
        except (Denied, Unreachable) as error:
            _LOG.error("%s[%s] stays queued: %s", task.name, task.request.id, error)
            _put_back(task, _TRY_AGAIN_AFTER)
        if ticket is None:
            _LOG.warning(
                "%s[%s] has no ticket, and runs under a fresh grant", task.name, task.request.id
            )
        return running

    def _flaw_in(self, ticket: object) -> str | None:
        if ticket is None:
            return (
                "it has no ticket, and this consumer requires one" if self.require_tickets else None
            )
        try:
            _native.ticket_scopes(str(ticket))
        except Invalid as error:
            return str(error)
        return None

    def _redeem(self, task: Any, ticket: object) -> Grant:
        if scope := self.guard._unheard_scope(str(ticket)):
            leaves = "would leave" if self.guard.mode == "observe" else "leaves"
            self.guard._report_trouble(
                f"it {leaves} tasks queued, such as {task.name}, since it would not hear of a stop "
                f"on {scope}. Allow that scope in its token, and in any `watch`"
            )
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
    if queue := task._killcord.dead_letter:
        _dead_letters.keep(task, queue, why)
    # `Ignore` alone would leave the result pending for ever, and so the rest of its chain.
    error = TaskRevokedError(f"killcord: {why}")
    if task.name == "celery.chord_unlock":
        # On a backend with no chords of its own, this is the task that would have sent the body.
        task.request.chain = list(_signatures_in(task.request.args[1]))
    task.backend.mark_as_failure(
        task.request.id, error, request=task.request, call_errbacks=False, state=states.REVOKED
    )
    raise Ignore


def _signatures_in(signature: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield signature
    parts = list(signature["options"].get("chain") or ())
    if signature.get("subtask_type") in ("chain", "group"):
        parts += signature["kwargs"]["tasks"]
    for part in parts:
        yield from _signatures_in(part)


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
        gate = self._killcord
        admit = gate.admit_eagerly if self.request.is_eager else gate.admit
        self.request.killcord_running = admit(self)
        self._converting(super().before_start, *args, **kwargs)  # type: ignore[misc]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        running = vars(self.request).get("killcord_running")
        call = super().__call__  # type: ignore[misc]
        return self._converting(call, *args, **kwargs) if running else call(*args, **kwargs)

    def _converting(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = call(*args, **kwargs)
            raise_if_cut()
            return result
        except BaseException as error:
            # Let through, it would end the pool's process.
            if (refusal := refusal_in(error)) is None or self.request.is_eager:
                raise
            # If a stop covers its ticket too, the next consumer revokes it.
            if isinstance(refusal, Stopped) and (refusal.scope or "").startswith(BY_NAME):
                _put_back(self, None)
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
