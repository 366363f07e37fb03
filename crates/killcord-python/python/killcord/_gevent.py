"""Tells an action of the greenlets that it spawns, and of its jobs on gevent's real threads."""

import contextvars
import sys
from typing import Any

from killcord import _items
from killcord._context import BLOCK, Block, module_of
from killcord._starting import Start
from killcord._wrapping import Original

_LOOK_UP_HOSTS = {"_socket", "socket"}


def _job(original: Original, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    start = Start(shareable=False)
    # Elsewhere no stop refuses a look-up, and clean-up may need one.
    if getattr(func, "__module__", None) not in _LOOK_UP_HOSTS:
        start.refuse_if_stopped()
    result = original(pool, start.carry(func) if start.works else func, *args, **kwargs)
    start.count(_items.GeventJob(result))
    return result


def _later_jobs(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A greenlet hands these to the pool, perhaps after the action has ended."""
    start = Start(shareable=False)
    start.refuse_if_stopped()
    greenlet = original(*args, **kwargs)
    start.count(_items.GeventJob(greenlet))
    return greenlet


POOL = {
    "ThreadPool.spawn": _job,
    "ThreadPool.apply_async": _later_jobs,
    "ThreadPool.imap": _later_jobs,
    "ThreadPool.imap_unordered": _later_jobs,
    "ThreadPool.map_async": _later_jobs,
}


def _stands_for_a_thread() -> bool:
    frame = sys._getframe(2)
    while module_of(frame) == "gevent.greenlet" and frame.f_back:
        frame = frame.f_back
    return module_of(frame) == "gevent.thread"


def _spawned(greenlet: Any) -> None:
    start = Start(shareable=True)
    # `Thread.start` has decided for those, and leaves daemons out.
    if not start.works or _stands_for_a_thread():
        return
    # Like a thread, it has no current grant unless it is given a copy of the context.
    given = greenlet.gr_context or contextvars.Context()
    if given.get(BLOCK) is None:
        greenlet.gr_context = given.copy()
        greenlet.gr_context.run(BLOCK.set, Block(None, start.block))
    greenlet.rawlink(start.count(_items.Greenlet(greenlet)))


def watch_greenlets(module: Any) -> None:
    module.Greenlet.add_spawn_callback(_spawned)
