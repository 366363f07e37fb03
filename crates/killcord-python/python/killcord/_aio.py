"""Waiting and cancelling on an asyncio loop, which hears of a guard's news through a descriptor."""

import asyncio
import contextlib
import contextvars
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from killcord import _streams
from killcord._context import generator_opening, patience
from killcord._errors import Fetching, Held, Stopped
from killcord._native import Action, Grant, Guard
from killcord._work import is_final

T = TypeVar("T")

_BETWEEN_LOOKS_FOR_A_READER = 0.02


class _Listeners:
    """One for each loop and guard. The loop keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop, guard: Guard) -> None:
        self.owners = loop, guard
        self.bell = guard._bell()
        # In the order of their coming, so that an action is before those inside it.
        self.callbacks: dict[Callable[[], object], None] = {}
        # Stopped actions in generators, whose readers have yet to be told.
        self.streams: list[Cancelling] = []
        # The task that is ending each stopped block. Cancelling it again would cut its clean-up.
        self.ending: dict[Cancelling, asyncio.Task[Any]] = {}
        # In an empty context, or the loop would keep the first action's grant alive.
        contextvars.Context().run(loop.add_reader, self.bell.fileno(), self.ring)

    def ring(self) -> None:
        self.bell.clear()
        for callback in list(self.callbacks):
            callback()
        self.stop_streams()

    def stop_streams(self) -> None:
        streams, self.streams = [stream for stream in self.streams if stream.is_open], []
        readers = _streams.readers() if streams else {}
        unread: dict[FrameType, Cancelling] = {}
        ending = set(self.ending.values())
        for stream in streams:
            assert stream.generator is not None
            reader = readers.get(stream.generator)
            if reader and reader not in ending:
                stream.cancel_task(reader)
            elif not reader and stream.can_wait_for_its_reader:
                unread.setdefault(stream.generator, stream)
            else:
                self.look_again(stream)
        generators = _streams.generators(unread) if unread else {}
        for frame, stream in unread.items():
            if frame in generators:
                stream.unwinding = asyncio.create_task(stream.unwind(generators[frame]))
                self.ending[stream] = stream.unwinding

    def look_again(self, stream: "Cancelling") -> None:
        if not self.streams:
            self.owners[0].call_later(
                _BETWEEN_LOOKS_FOR_A_READER, self.stop_streams, context=contextvars.Context()
            )
        self.streams.append(stream)


_LISTENERS: weakref.WeakValueDictionary[tuple[int, int, int], _Listeners] = (
    weakref.WeakValueDictionary()
)


@contextlib.contextmanager
def _listening(guard: Guard, callback: Callable[[], object]) -> Iterator[_Listeners]:
    loop = asyncio.get_running_loop()
    key = os.getpid(), id(loop), id(guard)
    listeners = _LISTENERS.get(key) or _LISTENERS.setdefault(key, _Listeners(loop, guard))
    listeners.callbacks[callback] = None
    try:
        yield listeners
    finally:
        del listeners.callbacks[callback]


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
            except Fetching:
                pass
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
        return await wait_out(guard, attempt, patience(None) if wait is None else wait)
    except Held:
        pass
    # Raises the refusal that was waited on.
    return guard.redeem(ticket, wait=0)


async def begin(action: Action) -> None:
    try:
        try:
            return action._begin(0)
        except Fetching:
            return await wait_out(action.grant._guard, lambda: action._begin(0), 0)
    except Held as held:
        wait = patience(held) if action._wait is None else action._wait
    await wait_out(action.grant._guard, lambda: action._begin(0), wait)


class Cancelling:
    """Cancels the task when a stop ends one of `grants`, and turns that into `Stopped`."""

    def __init__(self, grant: Grant, cancel: Callable[[], object] | None = None) -> None:
        self.grants = [grant]
        self.stop: Stopped | None = None
        self.is_open = False
        # Set if the block is in an async generator, which has no task of its own.
        self.generator: FrameType | None = None
        self.can_wait_for_its_reader = False
        self.unwinding: asyncio.Task[None] | None = None
        self._task = asyncio.current_task()
        self._cancelled: asyncio.Task[Any] | None = None
        self._cancel = cancel
        self._listening = _listening(grant._guard, self._look)

    def _ended(self) -> Stopped | None:
        return next(filter(None, (grant._ended() for grant in self.grants)), None)

    def _look(self) -> None:
        # Only once, so that the task can await its own clean-up.
        if self.stop is not None:
            return
        self.stop = self._ended()
        if self.stop is None:
            return
        if self._cancel:
            self._cancel()
        elif self.generator:
            self._listeners.streams.append(self)
        elif self._task:
            self.cancel_task(self._task)

    def cancel_task(self, task: "asyncio.Task[Any]") -> None:
        self._cancelled = self._listeners.ending[self] = task
        task.cancel()

    async def unwind(self, generator: Any) -> None:
        """Ends the block of a generator that is between items. `leave` then keeps the `Stopped`
        for its reader, who would otherwise see the stream end as if it were whole."""
        if self.is_open and not generator.ag_running:
            # One that is dropped meanwhile raises.
            with contextlib.suppress(Stopped, Exception):
                await generator.athrow(self.stop)
        self.unwinding = None
        self._listeners.ending.pop(self, None)
        if self.is_open:
            self._listeners.look_again(self)

    def __enter__(self) -> "Cancelling":
        self._listeners, self.is_open = self._listening.__enter__(), True
        # A stop may have come just before the bell was hung.
        if self.grants[0]._ended():
            self._listeners.bell.ring()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._listening.__exit__(None, None, None)
        self._listeners.ending.pop(self, None)
        self.is_open = False
        # The thread that ends an action's tasks may hear of the stop before this loop does.
        if self.stop is None and isinstance(error, asyncio.CancelledError):
            self.stop = self._ended()
        if self.stop is None:
            return
        if self._cancelled and hasattr(self._cancelled, "uncancel"):
            self._cancelled.uncancel()
        if not is_final(error):
            raise self.stop from (None if isinstance(error, asyncio.CancelledError) else error)


_ENTERED: dict[Action, tuple[contextlib.ExitStack, Cancelling]] = {}


async def enter(action: Action) -> Action:
    await begin(action)
    enter_begun(action)
    return action


def enter_begun(action: Action, on_exit: Callable[..., None] | None = None) -> None:
    cancelling = Cancelling(action.grant)
    generator, directly = generator_opening(sys._getframe())
    cancelling.generator, cancelling.can_wait_for_its_reader = generator, directly
    with contextlib.ExitStack() as stack:
        if on_exit:
            stack.push(on_exit)
        stack.push(action)
        action._enter()
        stack.enter_context(cancelling)
        _ENTERED[action] = stack.pop_all(), cancelling


def unwinding(action: Action) -> "asyncio.Task[None] | None":
    """The task that is ending the action's block inside a generator, if one is."""
    return _ENTERED[action][1].unwinding if action in _ENTERED else None


async def leave(action: Action, error: BaseException | None) -> None:
    stack, cancelling = _ENTERED.pop(action)
    try:
        stack.__exit__(type(error) if error else None, error, None)
    finally:
        if cancelling.unwinding and cancelling.unwinding is asyncio.current_task():
            await _streams.until_read_again()
