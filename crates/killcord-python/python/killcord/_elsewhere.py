"""Actions whose work lives in another system, and ends only when a hook has cancelled it."""

import asyncio
import inspect
import logging
import os
import selectors
import threading
import time
from collections.abc import Awaitable, Callable

from killcord import _aio
from killcord._errors import Held, Invalid
from killcord._native import Action, Guard, _Mark

_LOG = logging.getLogger("killcord")
_LONGEST_RETRY = 5.0


class RemoteAction:
    """An `Action` with a cancel hook."""

    def __init__(self, action: Action, cancel: Callable[[], object]) -> None:
        if not callable(cancel):
            raise Invalid("`cancel` takes the function that cancels the work, not its result")
        self.grant, self.check, self.wait = action.grant, action.check, action.wait
        self._action, self._cancel = action, cancel
        self._changed = threading.Condition()
        self._inside = self._detached = self._ended = self._cancelling = False
        self._pid = os.getpid()

    def detach(self) -> None:
        self._detached = True

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
            if not self._inside:
                self._finish()

    def __enter__(self) -> "RemoteAction":
        mark, bell, wait = self.grant._mark(), self.grant._guard._bell(), self._action._wait
        deadline = None if wait is None else time.monotonic() + wait
        try:
            with selectors.PollSelector() as news:
                news.register(bell, selectors.EVENT_READ)
                while True:
                    try:
                        self._begin_if_marked(mark)
                        break
                    except Held:
                        left = None if deadline is None else deadline - time.monotonic()
                        if left is not None and left <= 0:
                            raise
                    news.select(None if left is None else min(left, 60))
                    bell.clear()
        except BaseException:
            mark.release()
            raise
        self._action._enter()
        return self._opened(mark)

    async def __aenter__(self) -> "RemoteAction":
        mark = self.grant._mark()
        try:
            await _aio.wait_out(
                self.grant._guard, lambda: self._begin_if_marked(mark), self._action._wait
            )
        except BaseException:
            mark.release()
            raise
        _aio.enter_begun(self._action)
        return self._opened(mark)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._action.__exit__(None, None, None)
        self._left(error)

    async def __aexit__(
        self, _kind: object, error: BaseException | None, _traceback: object
    ) -> None:
        try:
            await _aio.leave(self._action, error)
        finally:
            self._left(error)

    def _begin_if_marked(self, mark: _Mark) -> None:
        if not mark.is_stored():
            raise self.grant._ended() or Held("waiting for a controller to mark this worker")
        self._action._begin(0)

    def _opened(self, mark: _Mark) -> "RemoteAction":
        self._action.detach()
        self._mark, self._inside = mark, True
        _WATCH.add(self)
        return self

    def _left(self, error: BaseException | None) -> None:
        if self._pid != os.getpid():
            return
        with self._changed:
            self._inside = False
            self._changed.notify_all()
            if self._ended or not (error or self._detached or self.grant._ended()):
                self._finish()
            elif error or self.grant._ended():
                # Whatever was handed over before the error may be running.
                self.start_cancelling()

    def _finish(self) -> None:
        self._ended = True
        if _WATCH.discard(self):
            self._action.end()
            self._mark.release()

    def start_cancelling(self) -> None:
        with self._changed:
            if not (self._cancelling or self._ended):
                self._cancelling = True
                threading.Thread(
                    target=self._keep_cancelling, name="killcord-cancel", daemon=True
                ).start()

    def _keep_cancelling(self) -> None:
        pause = 0.1
        while not self._ended:
            # A call made while the block is running may come before the work is handed over.
            conclusive = not self._inside
            try:
                if inspect.isawaitable(outcome := self._cancel()):
                    asyncio.run(_awaited(outcome))
            except BaseException as error:
                _LOG.warning("a cancel hook failed, and will be tried again", exc_info=True)
                self._action._relabel(f"its cancel hook raised {type(error).__name__}")
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY)
                continue
            if conclusive:
                return self.end()
            with self._changed:
                self._changed.wait_for(lambda: not self._inside)


async def _awaited(outcome: Awaitable[object]) -> None:
    await outcome


class _Watch:
    """Starts the hooks of stopped actions. It has a thread for each guard with any open."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Guard, set[RemoteAction]] = {}

    def add(self, action: RemoteAction) -> None:
        guard = action.grant._guard
        with self._lock:
            if guard not in self._open:
                threading.Thread(
                    target=self._watch, args=(guard,), name="killcord-watch", daemon=True
                ).start()
            self._open.setdefault(guard, set()).add(action)
        if action.grant._ended():
            action.start_cancelling()

    def discard(self, action: RemoteAction) -> bool:
        with self._lock:
            actions = self._open.get(action.grant._guard, set())
            was_open = action in actions
            actions.discard(action)
        return was_open

    def _watch(self, guard: Guard) -> None:
        with selectors.PollSelector() as news:
            news.register(bell := guard._bell(), selectors.EVENT_READ)
            while True:
                with self._lock:
                    if not (actions := list(self._open[guard])):
                        del self._open[guard]
                        return
                for action in actions:
                    if action.grant._ended():
                        action.start_cancelling()
                news.select()
                bell.clear()


_WATCH = _Watch()
# The work stays the parent's to cancel.
os.register_at_fork(after_in_child=_WATCH.forget)
