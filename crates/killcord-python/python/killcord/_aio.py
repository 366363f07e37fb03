"""Waiting and cancelling on an asyncio loop, which hears of a guard's news through a descriptor."""

import asyncio
import contextlib
import contextvars
import os
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from killcord import _threads
from killcord._errors import Held, Stopped
from killcord._native import Action, Grant, Guard

T = TypeVar("T")


class _Listeners:
    """One for each loop and guard. The loop keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop, guard: Guard) -> None:
        self.owners = loop, guard
        self.bell = guard._bell()
        self.callbacks: set[Callable[[], object]] = set()
        # In an empty context, or the loop would keep the first action's grant alive.
        contextvars.Context().run(loop.add_reader, self.bell.fileno(), self.ring)

    def ring(self) -> None:
        self.bell.clear()
        for callback in list(self.callbacks):
            callback()


_LISTENERS: weakref.WeakValueDictionary[tuple[int, int, int], _Listeners] = (
    weakref.WeakValueDictionary()
)


@contextlib.contextmanager
def _listening(guard: Guard, callback: Callable[[], object]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    key = os.getpid(), id(loop), id(guard)
    listeners = _LISTENERS.get(key) or _LISTENERS.setdefault(key, _Listeners(loop, guard))
    listeners.callbacks.add(callback)
    try:
        yield
    finally:
        listeners.callbacks.discard(callback)


async def wait_out(guard: Guard, attempt: Callable[[], T], wait: float | None) -> T:
    """Repeats `attempt` while it raises `Held`, for at most `wait` seconds."""
    loop, news = asyncio.get_running_loop(), asyncio.Event()
    expired = False

    def expire() -> None:
        nonlocal expired
        expired = True
        news.set()

    with contextlib.ExitStack() as stack:
        stack.enter_context(_listening(guard, news.set))
        if wait is not None:
            stack.callback(loop.call_later(wait, expire).cancel)
        while True:
            try:
                return attempt()
            except Held:
                if expired:
                    raise
            await news.wait()
            news.clear()


async def redeem(guard: Guard, ticket: str, wait: float | None) -> Grant:
    redemption = guard._redemption(ticket)

    def attempt() -> Grant:
        grant = redemption.poll()
        if grant is None:
            raise Held("")
        return grant

    try:
        return await wait_out(guard, attempt, wait)
    except Held:
        pass
    # Raises the refusal that was waited on.
    return guard.redeem(ticket, wait=0)


async def begin(action: Action) -> None:
    try:
        return action._begin(0)
    except Held:
        pass
    await wait_out(action.grant._guard, lambda: action._begin(0), action._wait)


class Cancelling:
    """Cancels the task when a stop ends one of `grants`, and turns that into `Stopped`."""

    def __init__(self, grant: Grant, cancel: Callable[[], object] | None = None) -> None:
        self.grants = [grant]
        self._stop: Stopped | None = None
        self._task = None if cancel else asyncio.current_task()
        self._cancel = cancel
        self._listening = _listening(grant._guard, self._look)

    def _look(self) -> None:
        # Only once, so that the task can await its own clean-up.
        if self._stop is None:
            self._stop = next(filter(None, (grant._ended() for grant in self.grants)), None)
            if self._stop and self._task:
                self._task.cancel()
            elif self._stop and self._cancel:
                self._cancel()

    def __enter__(self) -> "Cancelling":
        self._listening.__enter__()
        # A stop may have come just before the bell was hung.
        self._first_look = asyncio.get_running_loop().call_soon(self._look)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._first_look.cancel()
        self._listening.__exit__(None, None, None)
        if self._stop is None:
            return
        if self._task and hasattr(self._task, "uncancel"):
            self._task.uncancel()
        if not isinstance(error, Stopped | KeyboardInterrupt | SystemExit | GeneratorExit):
            raise self._stop from (None if isinstance(error, asyncio.CancelledError) else error)


_ENTERED: dict[Action, contextlib.ExitStack] = {}


async def enter(action: Action) -> Action:
    await begin(action)
    enter_begun(action)
    return action


def enter_begun(action: Action) -> None:
    with contextlib.ExitStack() as stack:
        stack.push(action)
        action._enter()
        stack.enter_context(_threads.counted_in([action]))
        stack.enter_context(Cancelling(action.grant))
        _ENTERED[action] = stack.pop_all()


async def leave(action: Action, error: BaseException | None) -> None:
    _ENTERED.pop(action).__exit__(type(error) if error else None, error, None)
