"""The open blocks around the running code, which say whose work it is.

A block is an action, `with grant:` or `with background():`. The innermost one is kept in a context
variable, which tasks inherit. A generator has no context of its own: what it sets there leaks to
its reader, and is lost if the next item is read in another. So a block that a generator opens is
kept under the generator's frame instead, and is found by walking the stack.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from types import FrameType
from typing import Any

from killcord._errors import Error, Held, Stopped, refusal_in
from killcord._native import Action, Grant, segment
from killcord._work import Work

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTER_FOR_THEIR_CALLER = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}
_RUN_FIXTURES = ("_pytest.", "pytest_asyncio", "anyio.pytest_plugin")


class Block:
    """A block that is no action. It has the attributes by which an `Action` is one."""

    __slots__ = ("_finished", "_outer", "grant", "place")

    def __init__(self, grant: Grant | None, outer: "Action | Block | None" = None) -> None:
        self.grant, self._outer, self._finished = grant, outer, False
        self.place: Token[Any] | FrameType | None = None


class Background(Block):
    """What is started in it belongs to no action outside it."""

    __slots__ = ()


class CleanUp(Block):
    """What is started in it is counted by the actions outside it, and left to finish."""

    __slots__ = ()


class Among(Block):
    """Stands for actions that a framework's hooks begin and end, and that so have no block."""

    __slots__ = ("actions",)
    actions: list[Action]


BLOCK: ContextVar[Action | Block | None] = ContextVar("killcord.block", default=None)
# How long a hold is waited out where the caller has not said. A web request sets it.
PATIENCE: ContextVar[Callable[[Held | None], float | None] | None] = ContextVar(
    "killcord.patience", default=None
)
# A framework's hooks can begin an action for a call, but open no block around it. This is given
# the innermost action that has a block, and finds the one within it for the running call.
WITHIN: ContextVar[Callable[[Action], Action] | None] = ContextVar("killcord.within", default=None)
IN_FRAMES: dict[FrameType, list[Action | Block]] = {}


def patience(held: Held | None) -> float | None:
    limit = PATIENCE.get()
    return None if limit is None else limit(held)


def outward(block: Action | Block | None) -> Iterator[Action | Block]:
    while block is not None:
        yield block
        block = block._outer


def innermost() -> Action | Block | None:
    block = BLOCK.get()
    frame: FrameType | None = sys._getframe(1) if IN_FRAMES else None
    # The frames above an event loop are not those of its tasks.
    while frame is not None and frame.f_code.co_name != "run_forever":
        if blocks := IN_FRAMES.get(frame):
            return block if blocks[-1] in outward(block) else blocks[-1]
        frame = frame.f_back
    return block


def enclosing_action() -> Action | None:
    """The action that may be another layer around the call that is about to begin."""
    for block in outward(innermost()):
        if isinstance(block, Background):
            break
        if isinstance(block, Action):
            return within(block) if (within := WITHIN.get()) else block
    return None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def generator_opening(frame: FrameType | None) -> tuple[FrameType | None, bool]:
    """The generator, if any, for which `frame` is opening a block, and whether no other generator
    lies between. One that is a context manager or a fixture opens its block for somebody else."""
    directly = True
    while frame is not None:
        if frame.f_code.co_flags & _YIELDS:
            reader = frame.f_back
            if reader and module_of(reader).startswith(_RUN_FIXTURES):
                break
            if reader is None or reader.f_code.co_name not in _ENTER_FOR_THEIR_CALLER:
                return frame, directly
            directly = False
        elif (
            frame.f_code.co_name not in _ENTER_FOR_THEIR_CALLER
            and module_of(frame) != "killcord._aio"
        ):
            break
        frame = frame.f_back
    return None, directly


def open_block(
    block: Action | Block, opener: FrameType | None = None
) -> tuple[Action | Block | None, Token[Any] | FrameType]:
    """Returns the block that it is inside, and the place to give `close_block`."""
    outer = innermost()
    generator, _ = generator_opening(opener or sys._getframe(1))
    if generator is None:
        return outer, BLOCK.set(block)
    IN_FRAMES.setdefault(generator, []).append(block)
    is_plain = generator.f_code.co_flags & inspect.CO_GENERATOR
    if is_plain and isinstance(block, Action) and (work := Work.of(block)):
        work.is_in_generator = True
    return outer, generator


def close_block(block: Action | Block, place: Token[Any] | FrameType) -> bool:
    """Returns false in another context than the block was opened in, which has nothing to undo."""
    if isinstance(place, FrameType):
        IN_FRAMES[place].remove(block)
        if not IN_FRAMES[place]:
            del IN_FRAMES[place]
        return True
    try:
        BLOCK.reset(place)
    except ValueError:
        return False
    return True


def push(grant: Grant) -> None:
    block = Block(grant)
    block._outer, block.place = open_block(block, sys._getframe(1))


def pop(grant: Grant) -> None:
    for block in outward(innermost()):
        if type(block) is Block and block.grant is grant and block.place is not None:
            if close_block(block, block.place):
                block.place, block._finished = None, True
                while block._outer is not None and block._outer._finished:
                    block._outer = block._outer._outer
            return


def current_grant() -> Grant | None:
    block = innermost()
    return None if block is None else block.grant


def current() -> Grant:
    """The grant of the innermost action or `with grant:` block."""
    grant = current_grant()
    if grant is None:
        raise Error(
            "there is no current grant; run this inside `with guard.grant():`, "
            "and give a new thread `contextvars.copy_context().run`"
        )
    return grant


@contextlib.contextmanager
def among(grant: Grant, actions: list[Action]) -> Iterator[None]:
    block = Among(grant)
    block.actions = actions
    block._outer, place = open_block(block)
    try:
        yield
    finally:
        close_block(block, place)


@contextlib.contextmanager
def background() -> Iterator[None]:
    """No action outside this block counts or cancels what is started inside it.

    It is for a client, a pool or a server that many runs share, and that one happens to start.
    """
    block = Background(current_grant())
    block._outer, place = open_block(block)
    try:
        yield
    finally:
        close_block(block, place)
        block._outer = None


def tool_action(grant: Grant, name: str, wait: float | None) -> Action:
    action = grant.derive(f"tools/{segment(name)}").action(name, wait=wait)
    return action._of_layer(id(sys._getframe(1).f_code))


def unavailable(name: str, error: BaseException) -> str | None:
    """What the model is told, if `error` comes of a stop on a tool."""
    stop = refusal_in(error)
    if not (isinstance(stop, Stopped) and f"{stop.scope}/".startswith("tools/")):
        return None
    return (
        f"The tool {name} is unavailable: an operator has stopped it. This call did not finish, "
        "though part of it may have taken effect. Do not call it again."
    )
