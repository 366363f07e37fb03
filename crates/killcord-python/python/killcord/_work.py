"""What an action has started. A stop ends it where it can, and waits for it either way."""

import atexit
import contextlib
import gc
import logging
import os
import selectors
import threading
import time
from collections.abc import Callable
from typing import Protocol

from killcord import _processes
from killcord._errors import Stopped, refusal_in
from killcord._native import Action, Guard, _Bell, _Count
from killcord._processes import Children

_LOG = logging.getLogger("killcord")
# Time for a cancelled task to cancel its own tasks, whose clean-up a second cancellation would cut.
_HEAD_START = 0.05
_NAME_SURVIVORS_AFTER = 1.0
_BETWEEN_COLLECTIONS = 5.0


class Item(Protocol):
    """A task, a job or a thread. Its `str` names it in a verdict."""

    # Whether it is counted even after its action has ended normally.
    lasting: bool

    def is_over(self) -> bool: ...

    def end(self, hurry: bool) -> bool:
        """Called until it is over. Returns whether it is being cut short."""
        ...


class Work:
    """Keeps its action counted until the action and all that it started are over."""

    def __init__(self, action: Action) -> None:
        self.action = action
        self.count: _Count | None = None
        # Each with whether it is clean-up, which is waited for and not ended.
        self.items: dict[Item, bool] = {}
        self.children: dict[bool, Children] = {}
        self.stop: Stopped | None = None
        # Whether the stop has ended something, which leaves the action's results unfit for use.
        self.cut = False
        self.on_stop: Callable[[], object] | None = None
        # Other actions whose work may be among this, and which so end with it.
        self.companions: list[Action] = []
        # Whether a plain generator holds the action, which ends only when that is read or freed.
        self.is_in_generator = False
        self._stopped_at = 0.0
        self._left = self._failed = self._released = False
        self._label = ""

    @staticmethod
    def of(action: Action) -> "Work | None":
        """`None` once the action is over."""
        if action._work is None:
            work = Work(action)
            with _WATCH.lock:
                if count := action._attach(work):
                    work.count = count
                    _WATCH.add(work)
        return action._work

    def add(self, item: Item, is_clean_up: bool = False) -> None:
        self.items[item] = is_clean_up

    def discard(self, item: Item) -> None:
        self.items.pop(item, None)
        if self._released:
            self._finish_if_over()

    def family(self, is_clean_up: bool) -> Children:
        return self.children.get(is_clean_up) or self.children.setdefault(
            is_clean_up, Children(self.action.grant._guard._family())
        )

    def fail(self) -> None:
        """The action has been cut short, although its block will see no error."""
        self._failed = True

    def leave(self, error: BaseException | None, detached: bool) -> None:
        """The action's block has been left."""
        self._left = True
        self._failed |= error is not None
        if self.action.grant._ended():
            # Not left to the thread, since the process may be about to exit.
            with _WATCH.looking:
                if self.stop is None:
                    _WATCH.look(self.action.grant._guard)
        if not detached:
            self.release()
        if self.stop and self.cut and not is_final(error):
            raise self.stop from error

    def release(self) -> None:
        """The action itself has ended. If all went well, what it leaves running is background."""
        if not (self._failed or self.action.grant._ended()):
            self.children.clear()
            for item in list(self.items):
                if not item.lasting:
                    self.items.pop(item, None)
        self._released = True
        self._drop_what_is_over()
        self._finish_if_over()

    def is_busy(self) -> bool:
        return bool(self.children or self.items)

    def _drop_what_is_over(self) -> None:
        for item in list(self.items):
            if item.is_over():
                self.items.pop(item, None)

    def _finish_if_over(self) -> None:
        if self._released and not self.is_busy():
            _WATCH.discard(self)
            self.action._forget_work()
            self.on_stop = None
            if self.count:
                self.count.end()
            for action in self.companions:
                action.end()

    def _end_items(self) -> None:
        if self.on_stop:
            self.on_stop()
        waited = time.monotonic() - self._stopped_at
        for item, is_clean_up in list(self.items.items()):
            if not is_clean_up and item.end(self._left or waited > _HEAD_START):
                self.cut = True

    def _name_survivors(self) -> None:
        named = [*map(str, list(self.items)[:5]), *map(str, list(self.children.values()))]
        if (names := ", ".join(filter(None, named))) and (count := self.count):
            label = f"{self.action._label or 'action'}, which waits for {names}"
            if label != self._label:
                self._label = label
                count.relabel(label)


def is_final(error: BaseException | None) -> bool:
    """Whether it must reach the caller as it is, and not be turned into `Stopped`."""
    return isinstance(error, Stopped | KeyboardInterrupt | SystemExit | GeneratorExit)


def is_cleaning_up(error: BaseException | None) -> bool:
    """Whether `error`, which is being handled, comes of a stop."""
    for _ in range(20):
        if error is None:
            break
        cancelled = type(error).__name__ == "CancelledError"
        if cancelled or is_final(error) or isinstance(refusal_in(error), Stopped):
            return True
        error = error.__context__
    return False


class _Watch:
    """Looks over the open work at each reply, on a thread for each guard that has any."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # Re-entrant, since the collector may close a generator, and so its action, at any point.
        self.lock, self.looking = threading.RLock(), threading.RLock()
        self._open: dict[Guard, set[Work]] = {}
        self._bells: dict[Guard, _Bell] = {}
        self._collected_at = float("-inf")

    def add(self, work: Work) -> None:
        guard = work.action.grant._guard
        with self.lock:
            self._open.setdefault(guard, set()).add(work)
            if guard not in self._bells:
                self._bells[guard] = guard._bell()
                # No thread can start while the interpreter exits.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(
                        target=self._watch, args=(guard,), name="killcord-watch", daemon=True
                    ).start()
            elif work.action.grant._ended():
                self._bells[guard].ring()

    def discard(self, work: Work) -> None:
        with self.lock:
            self._open.get(work.action.grant._guard, set()).discard(work)

    def _watch(self, guard: Guard) -> None:
        with selectors.PollSelector() as news:
            news.register(bell := self._bells[guard], selectors.EVENT_READ)
            while True:
                with self.lock:
                    if not self._open[guard]:
                        del self._open[guard], self._bells[guard]
                        return
                try:
                    pause = self.look(guard)
                except Exception:
                    # The work stays counted, which is true for all that anybody knows.
                    _LOG.exception("cannot look over the running work")
                    pause = 1.0
                news.select(pause)
                bell.clear()

    def look(self, guard: Guard) -> float | None:
        """Takes one step toward ending stopped work. Returns when to look again, short of news."""
        with self.looking:
            with self.lock:
                works = list(self._open.get(guard, ()))
            now = time.monotonic()
            for work in works:
                if work.stop is None and (stop := work.action.grant._ended()):
                    work.stop, work._stopped_at = stop, now
                work._drop_what_is_over()
            stopped = [work for work in works if work.stop]
            self._look_for_processes([w for w in works if w.children and (w.stop or w._failed)])
            for work in stopped:
                work._end_items()
                if now - work._stopped_at > _NAME_SURVIVORS_AFTER:
                    work._name_survivors()
            for work in works:
                work._finish_if_over()
        self._free_dropped_generators(stopped, now)
        waited = min((now - work._stopped_at for work in stopped), default=None)
        return None if waited is None else min(max(waited / 4, 0.002), 0.25)

    def _free_dropped_generators(self, stopped: list[Work], now: float) -> None:
        """A server whose client has hung up drops the stream into a cycle, and never closes it."""
        is_awaited = any(
            work.is_in_generator and not work._left and now - work._stopped_at > _HEAD_START
            for work in stopped
        )
        if is_awaited and now - self._collected_at > _BETWEEN_COLLECTIONS:
            self._collected_at = now
            gc.collect()

    def _look_for_processes(self, works: list[Work]) -> None:
        # Whatever else is running may start a process just after the search.
        quiet = [w for w in works if w._left and not w.items]
        families = [family for work in works for family in list(work.children.values())]
        _processes.search_twice(families)
        doomed = []
        for work in works:
            if work.stop and (family := work.children.get(False)) and family.alive:
                work.cut = True
                doomed.append(family)
        _processes.kill(doomed)
        for work in quiet:
            if not any(family.alive for family in list(work.children.values())):
                work.children.clear()

    def at_exit(self) -> None:
        """The goodbye that follows would call a stop `stopped`, whatever the children are doing."""
        deadline = time.monotonic() + 2
        for guard in list(self._open):
            while self.look(guard) is not None and (survived := self._survived(guard)):
                if time.monotonic() > deadline:
                    # A marked worker says no goodbye.
                    survived.action.grant._mark()
                    break
                time.sleep(0.005)
            works = list(self._open.get(guard, ()))
            families = [family for work in works for family in list(work.children.values())]
            _processes.search_twice(families)
            for process in (process for family in families for process in family.alive):
                guard._count_at_exit(process.pid)

    def _survived(self, guard: Guard) -> Work | None:
        for work in list(self._open.get(guard, ())):
            if work.stop and any(family.alive for family in list(work.children.values())):
                return work
        return None


_WATCH = _Watch()
# The work stays the parent's to end.
os.register_at_fork(after_in_child=_WATCH.forget)
atexit.register(_WATCH.at_exit)
