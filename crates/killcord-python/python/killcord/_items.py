"""The tasks, jobs, threads and greenlets that an action may start, and how a stop ends each."""

import contextlib
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures
    import threading

# A task that is started after the stop is most often a framework closing its connections.
_LATE_TASK_PATIENCE = 1.0


class Task:
    lasting = False

    def __init__(self, task: "asyncio.Task[Any]", is_first: bool, is_late: bool) -> None:
        # The first task on a loop has no other to be cancelled by.
        self._task, self._is_first, self._cancelled = task, is_first, False
        self._spared_until = time.monotonic() + _LATE_TASK_PATIENCE if is_late else 0.0

    def is_over(self) -> bool:
        return self._task.done() or self._task.get_loop().is_closed()

    def end(self, hurry: bool) -> bool:
        was_running = not self._task.done()
        is_due = (hurry or self._is_first) and time.monotonic() >= self._spared_until
        if is_due and not self._cancelled:
            # The loop may have closed since.
            with contextlib.suppress(RuntimeError):
                self._task.get_loop().call_soon_threadsafe(self._cancel)
        return was_running

    def _cancel(self) -> None:
        from killcord._streams import is_being_cancelled

        # Only once, so that the task can await its own clean-up.
        if not (self._cancelled or is_being_cancelled(self._task)):
            self._cancelled = self._task.cancel()

    def __str__(self) -> str:
        return f"the task {getattr(self._task.get_coro(), '__qualname__', self._task.get_name())}"


class Job:
    """One that has yet to start is cancelled. One that has cannot be."""

    lasting = True

    def __init__(self, future: "concurrent.futures.Future[Any]") -> None:
        self._future = future

    def is_over(self) -> bool:
        # It says so itself, once its callbacks have run too.
        return False

    def end(self, hurry: bool) -> bool:
        return not self._future.done() and self._future.cancel()

    def __str__(self) -> str:
        return "an executor's job"


class PoolJob:
    """A call or a map that was given to a `multiprocessing.Pool`, which can cancel none."""

    lasting = True

    def __init__(self, result: Any, pool: Any) -> None:
        self._result, self._pool = result, pool

    def is_over(self) -> bool:
        if self._pool._state == "TERMINATE":
            return not any(map(_is_alive, self._pool._pool))
        is_ready = getattr(self._result, "ready", bool)()
        return is_ready or self._result._job not in self._pool._cache

    def end(self, hurry: bool) -> bool:
        return False

    def __str__(self) -> str:
        return "a pool's job"


class GeventJob:
    """A call that was given to one of gevent's pools of real threads, which can cancel none."""

    lasting = True

    def __init__(self, result: Any) -> None:
        self._result = result

    def is_over(self) -> bool:
        return bool(self._result.ready())

    def end(self, hurry: bool) -> bool:
        return False

    def __str__(self) -> str:
        return "a job on gevent's threads"


class Greenlet:
    lasting = False

    def __init__(self, greenlet: Any) -> None:
        self._greenlet = greenlet

    def is_over(self) -> bool:
        return bool(self._greenlet.dead)

    def end(self, hurry: bool) -> bool:
        return False

    def __str__(self) -> str:
        return "a greenlet"


def _is_alive(worker: Any) -> bool:
    return worker.exitcode is None


class Thread:
    lasting = False

    def __init__(self, thread: "threading.Thread") -> None:
        self._thread = thread

    def is_over(self) -> bool:
        # It says so itself.
        return False

    def end(self, hurry: bool) -> bool:
        return False

    def __str__(self) -> str:
        return f"the thread {self._thread.name}"
