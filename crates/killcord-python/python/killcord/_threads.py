"""Keeps an action counted while a thread that it started is running.

Cancelling `await asyncio.to_thread(...)` does not end the thread. Without this, the worker would
answer `stopped` while a blocking tool was still at work.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from killcord._native import Action

_INSIDE: ContextVar[tuple[list[Action], ...]] = ContextVar("killcord.actions", default=())


class _RunInExecutor:
    """Takes the place of one loop's `run_in_executor`, and changes nothing outside an action."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.original = loop, loop.run_in_executor

    def __call__(
        self, executor: Executor | None, func: Callable[..., Any], *args: Any
    ) -> "asyncio.Future[Any]":
        counts = [action._count() for actions in _INSIDE.get() for action in actions]
        if not counts:
            return self.original(executor, func, *args)
        if executor is not None and not isinstance(executor, ThreadPoolExecutor):
            submitted = executor.submit(func, *args)
            submitted.add_done_callback(lambda _: counts.clear())
            return asyncio.wrap_future(submitted, loop=self.loop)

        # If it is cancelled before it starts, dropping this function drops the counts.
        def counted() -> Any:
            try:
                return func(*args)
            finally:
                counts.clear()

        return self.original(executor, counted)


@contextlib.contextmanager
def counted_in(actions: list[Action]) -> Iterator[None]:
    """Threads started in this context count toward whatever `actions` holds at the time."""
    loop = asyncio.get_running_loop()
    if not isinstance(loop.run_in_executor, _RunInExecutor):
        loop.run_in_executor = _RunInExecutor(loop)  # type: ignore[method-assign,assignment]
    outer = _INSIDE.get()
    _INSIDE.set((*outer, actions))
    try:
        yield
    finally:
        _INSIDE.set(outer)
