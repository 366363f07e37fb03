"""What each process needs once it has a guard: a way to its log, and a goodbye after SIGTERM."""

import atexit
import contextlib
import functools
import importlib.metadata
import logging
import os
import selectors
import signal
import sys
import threading
from typing import Any

from killcord import _native

_LOG = logging.getLogger("killcord")


class _Warnings:
    """Those of this process's guards, which come a line at a time."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._partial, self._lock = descriptor, b"", threading.Lock()

    def log(self) -> bool:
        """Logs those that have come. Returns whether more may."""
        with self._lock, contextlib.suppress(BlockingIOError):
            while self in _OPEN and (read := os.read(self._descriptor, 65536)):
                *lines, self._partial = (self._partial + read).split(b"\n")
                for line in lines:
                    _LOG.warning("killcord: %s", line.decode(errors="replace"))
            _OPEN.discard(self)
        return self in _OPEN

    def follow(self) -> None:
        # A program that makes itself a daemon closes every descriptor.
        with contextlib.suppress(OSError), selectors.PollSelector() as news:
            news.register(self._descriptor, selectors.EVENT_READ)
            while self.log():
                news.select()


_OPEN: set[_Warnings] = set()
os.register_at_fork(after_in_child=_OPEN.clear)


def log_from(descriptor: int) -> None:
    _OPEN.add(warnings := _Warnings(descriptor))
    # No thread can start while the interpreter exits.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=warnings.follow, name="killcord-log", daemon=True).start()


def flush_log() -> None:
    for warnings in list(_OPEN):
        with contextlib.suppress(OSError):
            warnings.log()


@atexit.register
def _stop_logging() -> None:
    """A daemon thread that was writing to standard error would abort the interpreter's exit."""
    flush_log()
    _OPEN.clear()


def log_totals(guard: _native.Guard) -> None:
    if any(guard.observed.values()):
        totals = "refused %(refused)d actions, held %(held)d and cancelled %(cancelled)d"
        _LOG.warning(f"killcord: observing: in all it would have {totals}", guard.observed)


@functools.cache
def executable() -> str | None:
    """The `killcord` command that was installed with this package."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("killcord") or []:
            if file.name == "killcord":
                return os.path.abspath(file.locate())
    return None


@functools.cache
def keep_catching_sigterm() -> None:
    """A server that has drained, as uvicorn does, puts the default back and raises the signal."""
    module: Any = sys.modules["_signal"]
    original = module.signal

    @functools.wraps(original)
    def set_handler(number: int, handler: Any, /) -> Any:
        former = original(number, handler)
        if number == signal.SIGTERM:
            _native.catch_default_sigterm()
        return former

    module.signal = set_handler
