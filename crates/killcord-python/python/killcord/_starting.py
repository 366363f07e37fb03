"""Decides which actions a new task, job, thread or process belongs to."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

from killcord._context import (
    BLOCK,
    IN_FRAMES,
    Among,
    Background,
    Block,
    CleanUp,
    innermost,
    module_of,
    outward,
)
from killcord._errors import Stopped
from killcord._native import Action, _Doubt, note_child
from killcord._work import Item, Work, is_cleaning_up

T = TypeVar("T")


def _packages(names: str) -> tuple[str, ...]:
    return tuple(f"{name}." for name in names.split())


# What these start serves all their callers, so it must outlive a stop on the first. A module that
# runs its user's code in a task or a thread must not be here, or that code would go uncounted.
_SHARED = _packages("""
    aiohttp.connector aiosqlite asyncpg httpcore httpcore2 httpx httpx2 psycopg_pool pymongo redis
    mcp.client mcp.os mcp.shared agents.mcp.manager playwright websockets.asyncio.connection
    langsmith.client billiard concurrent.futures multiprocessing.managers multiprocessing.pool
    anyio.to_process joblib.externals.loky killcord._elsewhere killcord._work
""")
# These start things for whoever called them.
_PLUMBING = _packages("""
    anyio asyncio contextlib gevent multiprocessing os subprocess threading uvloop
    killcord._gevent killcord._hooks killcord._wrapping
""")
_LOOPS = _packages("asyncio.events asyncio.runners")


def _is_shared(frame: FrameType | None) -> bool:
    """Only the nearest caller that is no plumbing counts, since a library may call its user."""
    while frame is not None:
        module = module_of(frame) + "."
        if module.startswith(_SHARED):
            return True
        if module.startswith(_LOOPS) or not module.startswith(_PLUMBING):
            return False
        frame = frame.f_back
    return False


def _open_actions(block: Action | Block | None) -> dict[Action, bool]:
    """The actions around the running code, each with whether this is its clean-up."""
    actions: dict[Action, bool] = {}
    # A generator's blocks do not lead to one that its reader has opened since.
    for first in block, BLOCK.get():
        is_clean_up = False
        for around in outward(first):
            if isinstance(around, Background):
                return actions
            if isinstance(around, CleanUp):
                is_clean_up = True
            for action in list(around.actions) if isinstance(around, Among) else [around]:
                if isinstance(action, Action) and not action._finished:
                    actions.setdefault(action, is_clean_up)
    return actions


def raise_if_cut() -> None:
    """For code that has just waited for a process, whose output a stop may have cut short."""
    for action, is_clean_up in _open_actions(innermost()).items():
        work = action._work
        if work and work.stop and work.cut and not (is_clean_up or is_cleaning_up(_handling())):
            raise work.stop


def _handling() -> BaseException | None:
    return sys.exc_info()[1]


class Start:
    """One thing that is about to be started. A job is never `shareable`, though its worker is."""

    def __init__(self, *, shareable: bool) -> None:
        # What the new thing runs inside.
        self.block = innermost()
        self.in_generator = self.block is not BLOCK.get()
        # Each with whether the new thing is its clean-up.
        self.works: dict[Work, bool] = {}
        self.is_shared = False
        self.stop: Stopped | None = None
        if self.block is None or not (actions := _open_actions(self.block)):
            return
        if shareable and _is_shared(sys._getframe(1)):
            self.block, self.is_shared = Background(self.block.grant), True
            return
        stops = (
            action.grant._ended() for action, is_clean_up in actions.items() if not is_clean_up
        )
        self.stop = next(filter(None, stops), None)
        if self.stop and is_cleaning_up(_handling()):
            self.block, self.stop = CleanUp(self.block.grant, self.block), None
            actions = dict.fromkeys(actions, True)
        for action, is_clean_up in actions.items():
            if work := Work.of(action):
                self.works[work] = is_clean_up

    def refuse_if_stopped(self) -> None:
        if self.stop:
            raise self.stop

    def count(self, item: Item) -> Callable[..., None]:
        """Returns a function that says when it is over."""
        works = self.works
        for work, is_clean_up in works.items():
            work.add(item, is_clean_up)

        def over(*_: object) -> None:
            for work in works:
                work.discard(item)

        return over

    def marks(self) -> list[str]:
        return [work.family(is_clean_up).mark for work, is_clean_up in self.works.items()]

    def count_process(self, pid: int) -> None:
        for work, is_clean_up in self.works.items():
            work.family(is_clean_up).add(pid)
        if self.works:
            note_child(pid)

    def note_pool(self, processes: Iterable[Any]) -> None:
        """A pool's processes would go on with a job if this one were killed."""
        for process in list(processes) if self.works else ():
            # A pool of threads has none.
            if (pid := getattr(process, "pid", None)) and not hasattr(process, "_killcord_noted"):
                note_child(pid)
                process._killcord_noted = True

    @contextlib.contextmanager
    def unmarked(self) -> Iterator[None]:
        """For starting and counting a child that `/proc` will show no mark on."""
        doubt = _Doubt() if self.works else None
        try:
            yield
        finally:
            if doubt:
                doubt.end()

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """For the call that starts it, so that a copy of the context has the right block."""
        token, frame = BLOCK.set(self.block), sys._getframe(2)
        if self.in_generator and self.block:
            IN_FRAMES[frame] = [self.block]
        try:
            yield
        finally:
            IN_FRAMES.pop(frame, None)
            BLOCK.reset(token)

    def carry(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wraps a function that another thread will call."""

        def carried(*args: Any, **kwargs: Any) -> T:
            with self.inside():
                return function(*args, **kwargs)

        return carried
